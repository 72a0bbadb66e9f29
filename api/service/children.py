"""Child processes that are started again when they die."""

import contextlib
import logging
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from api.errors import ServiceError
from deployer.processes import GuardedProcess

SETTLED_S = 30.0
"""A child that lived this long had started, and its earlier deaths are forgotten."""
FAILED_STARTS = 5
FIRST_DELAY_S, LONGEST_DELAY_S = 0.5, 10.0
GRACE_S = 10.0

logger = logging.getLogger(__name__)


def python_module(name: str, *arguments: str) -> list[str]:
    # -P keeps the user's folder, which may hold an `api/` of its own, off the import path.
    return [sys.executable, "-P", "-m", name, *arguments]


class Child:
    def __init__(
        self,
        name: str,
        command: Sequence[str],
        *,
        log: Path,
        env: Mapping[str, str] | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.name = name
        self.pid: int | None = None
        """The command's own, not its guard's; None until it has been seen to run."""
        self._command, self._log, self._env, self._clock = command, log, env, clock
        self._process: GuardedProcess | None = None
        self._starts_at = clock()
        self._delay_s = FIRST_DELAY_S
        self._failed_starts = 0

    def tend(self) -> None:
        """Start it if that is due, and notice its death. Raises ServiceError if it can never start."""
        if self._process is None:
            if self._clock() >= self._starts_at:
                self._start()
        elif (status := self._process.poll()) is not None:
            self._plan_restart(status, self._process.log_tail())
        elif self.pid is None:
            with contextlib.suppress(psutil.Error, ValueError):
                self.pid = min(
                    psutil.Process(self._process.pid).children(), key=psutil.Process.create_time
                ).pid

    def stop(self) -> None:
        if self._process:
            self._process.stop(GRACE_S)
        self._process = self.pid = None

    def _start(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._log.replace(self._log.with_suffix(".previous.log"))  # It says why the last one died.
        try:
            self._process = GuardedProcess(self._command, log=self._log, env=self._env)
            self._starts_at = self._clock()
        except OSError as error:  # A full disk may be cleared.
            logger.warning("the %s cannot start yet: %s", self.name, error)
            self._starts_at = self._clock() + LONGEST_DELAY_S

    def _plan_restart(self, status: int, log_tail: str) -> None:
        self._process = self.pid = None
        if self._clock() - self._starts_at >= SETTLED_S:
            self._delay_s, self._failed_starts = FIRST_DELAY_S, 0
        elif status not in (0, -signal.SIGKILL, -signal.SIGTERM):  # Being ended is no fault of its own.
            self._failed_starts += 1
        if self._failed_starts >= FAILED_STARTS:
            raise ServiceError(
                f"the {self.name} cannot start (status {status}). {self._log} ends:\n{log_tail}"
            )
        logger.warning(
            "the %s ended with status %d; it starts again in %g s", self.name, status, self._delay_s
        )
        self._starts_at = self._clock() + self._delay_s
        self._delay_s = min(2 * self._delay_s, LONGEST_DELAY_S)


def stop_all(children: Sequence[Child]) -> None:
    """Side by side, so that their graces do not add up."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(Child.stop, children))
