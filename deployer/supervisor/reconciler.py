"""Comparing the deployments that the database asks for with the engines that run, and closing the gap."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import select

from deployer.routing import is_drained, route_table
from deployer.supervisor import transitions
from deployer.supervisor.engine import Prepare, ServingEngine
from store.database import Database
from store.tables import Deployment

DRAIN_LIMIT_S = 600.0
FIRST_BACKOFF_S = 1.0
LONGEST_BACKOFF_S = 60.0
STABLE_AFTER_S = 300.0

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Drain:
    table_version: int
    deadline: float


@dataclass
class Slot:
    """What is known of a deployment beyond its row."""

    engine: ServingEngine | None = None
    drain: Drain | None = None
    backoff_s: float = 0.0
    restart_at: float = 0.0
    up_since: float | None = None

    def stop(self) -> None:
        if self.engine:
            self.engine.stop()
        self.engine = None

    def back_off(self, now: float) -> None:
        if self.up_since is not None and now - self.up_since > STABLE_AFTER_S:
            self.backoff_s = 0.0
        self.backoff_s = min(max(FIRST_BACKOFF_S, 2 * self.backoff_s), LONGEST_BACKOFF_S)
        self.restart_at, self.up_since = now + self.backoff_s, None


class Reconciler:
    """Each step is decided from the rows afresh, so one that the database fails is simply taken again."""

    def __init__(
        self,
        db: Database,
        prepare: Prepare,
        *,
        machine: str,
        logs: Path,
        wake: Callable[[], None] = lambda: None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._db = db
        self._prepare = prepare
        self._machine = machine
        self._logs = logs
        self._wake = wake
        self._clock = clock
        self._slots: dict[str, Slot] = {}
        self._steps = {"starting": self._bring_up, "live": self._keep_up, "draining": self._drain}

    def step(self) -> None:
        wanted = select(Deployment).where(
            Deployment.machine == self._machine, Deployment.state.in_(self._steps)
        )
        with self._db.read() as session:
            rows = session.scalars(wanted.order_by(Deployment.created_at)).all()
        for unwanted in self._slots.keys() - {row.id for row in rows}:
            self._slots.pop(unwanted).stop()
        for row in rows:
            self._steps[row.state](row, self._slots.setdefault(row.id, Slot()))

    def shut_down(self) -> None:
        """Stop every engine. The rows keep their states, from which the next start brings them back."""
        try:
            transitions.clear_urls(self._db, self._machine)
        finally:
            with ThreadPoolExecutor() as pool:
                list(pool.map(Slot.stop, self._slots.values()))
            self._slots.clear()

    def _bring_up(self, row: Deployment, slot: Slot) -> None:
        if slot.engine is None:
            slot.engine = self._start(row)
        elif failure := slot.engine.failure():
            logger.error("%s: deployment %s failed: %s", row.endpoint, row.id, failure)
            slot.engine.stop()
            transitions.fail(self._db, row, failure)
        elif slot.engine.url:
            logger.info("%s: deployment %s is ready", row.endpoint, row.id)
            transitions.go_live(self._db, row, slot.engine.url)
            slot.up_since = self._clock()

    def _keep_up(self, row: Deployment, slot: Slot) -> None:
        slot.drain = None
        if slot.engine is None:
            if row.url:
                transitions.mark_down(self._db, row, row.error)  # Left by a supervisor that was killed.
            if self._clock() >= slot.restart_at:
                slot.engine = self._start(row)
        elif failure := slot.engine.failure():
            logger.error("%s: deployment %s is down: %s", row.endpoint, row.id, failure)
            transitions.mark_down(self._db, row, failure)
            slot.stop()
            slot.back_off(self._clock())
        elif slot.engine.url and slot.engine.url != row.url:
            transitions.mark_up(self._db, row, slot.engine.url)
            slot.up_since = self._clock()

    def _drain(self, row: Deployment, slot: Slot) -> None:
        if slot.engine and slot.engine.url and not slot.engine.failure():
            slot.drain = slot.drain or Drain(route_table(self._db).version, self._clock() + DRAIN_LIMIT_S)
            drained = is_drained(self._db, row.id, since_version=slot.drain.table_version)
            if not drained and self._clock() < slot.drain.deadline:
                return
        logger.info("%s: retiring deployment %s", row.endpoint, row.id)
        slot.stop()
        transitions.retire(self._db, row)

    def _start(self, row: Deployment) -> ServingEngine:
        logger.info("%s: starting deployment %s", row.endpoint, row.id)
        return ServingEngine(
            row.recipe, self._prepare, log=self._logs / f"{row.id}.log", on_settled=self._wake
        )
