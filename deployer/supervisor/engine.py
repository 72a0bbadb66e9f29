"""One launch of a deployment's engine."""

import asyncio
import contextlib
import logging
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

from deployer.launch import Launch
from deployer.processes import GuardedProcess, StartupError
from deployer.processes.readiness import is_healthy
from store.tables import Document

HEALTH_EVERY_S = 10.0
MISSES_OF_A_HANG = 6

logger = logging.getLogger(__name__)


Prepare = Callable[[Document, int, Callable[[str], None]], Launch]
"""Given a recipe, a port and where to report progress, fetches what is missing. It may take an hour."""


class _Stopped(Exception):
    pass


class ServingEngine:
    """Starts in the background, so that a slow start holds up no other endpoint."""

    def __init__(
        self, recipe: Document, prepare: Prepare, *, log: Path, on_settled: Callable[[], None]
    ) -> None:
        self.url: str | None = None
        """Set once it is ready."""
        self._log = log
        self._failure: str | None = None
        self._process: GuardedProcess | None = None
        self._stopped = False
        self._spawning = threading.Lock()
        # A daemon, since a download cannot be interrupted and must not hold up the exit.
        threading.Thread(target=self._start, args=(recipe, prepare, on_settled), daemon=True).start()

    def failure(self) -> str | None:
        """Why it could not start or no longer runs, in the engine's own words."""
        if self.url and self._process and (status := self._process.poll()) is not None:
            return f"the engine ended with status {status}\n{self._process.log_tail()}"
        return self._failure

    def stop(self) -> None:
        with self._spawning:
            self._stopped = True
        if self._process:
            self._process.stop()

    def _start(self, recipe: Document, prepare: Prepare, on_settled: Callable[[], None]) -> None:
        try:
            self.url, health_url = self._launch(recipe, prepare)
            on_settled()
            self._watch(health_url)
        except _Stopped:
            return
        except StartupError as error:
            self._failure = f"{error}\n{error.log}"
        except Exception as error:
            logger.exception("cannot prepare %s", self._log.stem)
            self._failure = str(error) or type(error).__name__
        on_settled()

    def _launch(self, recipe: Document, prepare: Prepare) -> tuple[str, str]:
        # The port is held while preparing, or another engine could take it and answer in this one's place.
        with socket.socket() as reservation:
            reservation.bind(("127.0.0.1", 0))
            port = reservation.getsockname()[1]
            launch = prepare(recipe, port, self._report)
        with self._spawning:
            if self._stopped:
                raise _Stopped
            with contextlib.suppress(FileNotFoundError):
                self._log.replace(self._log.with_suffix(".previous.log"))
            self._process = launch.start(self._log)
        url = launch.url(port)
        asyncio.run(launch.ready(self._process, url))
        return url, url + launch.ready_path

    def _watch(self, health_url: str) -> None:
        misses = 0
        while misses < MISSES_OF_A_HANG:
            time.sleep(HEALTH_EVERY_S)
            if self._stopped:
                return
            answers = asyncio.run(is_healthy(health_url))
            misses = 0 if answers else misses + 1
        self._failure = f"the engine hangs: it failed {misses} health checks in a row"

    def _report(self, progress: str) -> None:
        if self._stopped:
            raise _Stopped
        logger.info("%s: %s", self._log.stem, progress)
