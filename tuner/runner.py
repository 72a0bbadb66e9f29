"""Running one job under its lease."""

import asyncio
import contextlib
import logging
import os
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Iterator

from sqlalchemy import select
from sqlalchemy.exc import OperationalError

from profiler.replay.fillers import OutOfTextError
from search_space.errors import BadInputError, SetupError
from search_space.hardware import detect_device
from store import tables
from store.database import Database
from store.jobs import LeaseLost, claim
from store.settings import Settings
from tuner.job import Job, add_event
from tuner.records import Setup, TrialResult, document
from tuner.report import Failure
from tuner.rig import EngineError
from tuner.steps import advance, baseline, confirm, deploy, prepare, trial

STEPS: dict[str, Callable[[Job], Awaitable[None]]] = {
    "advance": advance.advance,
    "prepare": prepare.prepare,
    "baseline": baseline.baseline,
    "trial": trial.trial,
    "confirm": confirm.confirm,
    "deploy": deploy.deploy,
}
_MEASURING = ("baseline", "trial", "confirm")
_MOST_DEATHS = 3

log = logging.getLogger(__name__)


def run_job(db: Database, settings: Settings, job_id: str) -> None:
    """Does nothing if the job is done, taken, or needs a device that is."""
    holder = f"{socket.gethostname()}:{os.getpid()}"
    lease = claim(db, job_id, holder=holder, device=_device_for(db, job_id), lease_s=settings.lease_s)
    if lease is None:
        return
    try:
        job = Job(lease, settings)
        try:
            asyncio.run(_work(job))
        except (LeaseLost, OperationalError):
            raise
        except Exception as error:
            _fail(job, error)
    except (LeaseLost, asyncio.CancelledError):
        log.info("gave up the %s job %s", lease.kind, job_id)
    finally:
        lease.release()


def _device_for(db: Database, job_id: str) -> str | None:
    with db.read() as session:
        measuring = select(tables.Run.setup).join(tables.Job).where(tables.Job.kind.in_(_MEASURING))
        setup = session.scalar(measuring.where(tables.Job.id == job_id))
    return detect_device(Setup.model_validate(setup).target.build.accelerator).id if setup else None


async def _work(job: Job) -> None:
    kind = job.lease.kind
    if job.lease.expiries >= _MOST_DEATHS:
        reason = f"its worker died {job.lease.expiries} times, perhaps for lack of memory"
        if kind == "trial":
            return trial.record(job, TrialResult(status="crashed", reason=reason))
        if kind in _MEASURING:
            raise SetupError(f"the {kind} step was given up: {reason}")
    with _heartbeat(job):
        job.clock_runs = False
        async with job.rig.holding_device() if kind in _MEASURING else contextlib.nullcontext():
            job.clock_runs = True
            return await STEPS[kind](job)


@contextlib.contextmanager
def _heartbeat(job: Job) -> Iterator[None]:
    """Renews the lease from a thread, since installs block the event loop. Losing it cancels the step."""
    loop, task, done = asyncio.get_running_loop(), asyncio.current_task(), threading.Event()
    assert task is not None

    def beat() -> None:
        while not done.wait(job.settings.lease_s / 5):
            try:
                with job.write():
                    pass
            except LeaseLost:
                loop.call_soon_threadsafe(task.cancel)
                return
            except OperationalError:
                log.exception("could not renew the lease")

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _fail(job: Job, error: Exception) -> None:
    message = str(error)
    if not isinstance(error, BadInputError | SetupError | EngineError | OutOfTextError):
        log.exception("the %s job %s failed", job.lease.kind, job.lease.job_id)
        message = f"internal error in the {job.lease.kind} step: {error!r}; the worker's log has the details"
    bad_flag = isinstance(error, EngineError) and error.kind == "bad_flag" and bool(job.spec.baseline)
    failure = Failure(
        message=message, bad_input=bad_flag or isinstance(error, BadInputError | OutOfTextError)
    )
    with job.finish() as (session, run):
        run.phase, run.activity, run.finished_at = "failed", "", time.time()
        run.failure = document(failure)
        add_event(session, run, "The run failed.")
