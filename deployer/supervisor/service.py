"""The supervisor as a process: its lock, its loop and its signals."""

import contextlib
import logging
import queue
import signal

from filelock import BaseFileLock, FileLock, Timeout
from sqlalchemy.exc import SQLAlchemyError

from deployer.supervisor.engine import Prepare
from deployer.supervisor.reconciler import Reconciler
from store.database import Database
from store.home import machine_name
from store.settings import Settings

POLL_S = 1.0

logger = logging.getLogger(__name__)


class Pacer:
    """A pause that a signal or another thread cuts short. Unlike Event, SimpleQueue is safe in a handler."""

    def __init__(self) -> None:
        self.stopping = False
        self._wakings: queue.SimpleQueue[None] = queue.SimpleQueue()

    def pause(self) -> None:
        with contextlib.suppress(queue.Empty):
            self._wakings.get(timeout=POLL_S)

    def wake(self) -> None:
        self._wakings.put(None)

    def stop(self, *_: object) -> None:
        self.stopping = True
        self.wake()


def serve(settings: Settings, prepare: Prepare) -> None:
    """Supervise this machine's deployments until SIGTERM or SIGINT."""
    pacer = Pacer()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, pacer.stop)
    machine = machine_name(settings)
    with contextlib.closing(Database(settings)) as db, contextlib.ExitStack() as cleanup:
        lock = FileLock(settings.home / "supervisor.lock")
        if not _wait_for_turn(lock, pacer):
            return
        cleanup.callback(lock.release)
        logs = settings.home / "logs" / "deployments"
        reconciler = Reconciler(db, prepare, machine=machine, logs=logs, wake=pacer.wake)
        cleanup.callback(reconciler.shut_down)
        while not pacer.stopping:
            try:
                reconciler.step()
            except SQLAlchemyError as error:
                logger.warning("the engines serve on while the database fails: %s", error)
            pacer.pause()


def _wait_for_turn(lock: BaseFileLock, pacer: Pacer) -> bool:
    """Stand by while another supervisor has this home. False if told to stop meanwhile."""
    if _acquired(lock):
        return True
    logger.info("standing by, since another supervisor runs on this home")
    while not pacer.stopping:
        if _acquired(lock):
            return True
        pacer.pause()
    return False


def _acquired(lock: BaseFileLock) -> bool:
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return False
    return True
