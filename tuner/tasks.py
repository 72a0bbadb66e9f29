"""All of the Celery code. A message only wakes a worker; the job's lease decides who runs it."""

import os
import signal
import sqlite3
import sys
from contextlib import closing, suppress
from functools import cache

from celery import Celery, signals

from store.database import Database
from store.home import create_home
from store.jobs import due_for_waking
from store.settings import Settings

RUN_JOB = "trimtab.run_job"
_WAKE_AGAIN_S = 5.0


def wake_due(db: Database, settings: Settings) -> None:
    """Sends a message for every job that waits. It is sent again until someone claims the job."""
    for job_id in due_for_waking(db, again_after_s=_WAKE_AGAIN_S):
        _celery(_broker_url(settings)).send_task(RUN_JOB, args=[job_id], expires=4 * _WAKE_AGAIN_S)


def work(settings: Settings) -> None:
    """Runs jobs, one at a time, until the process is told to end."""
    from tuner.runner import run_job  # The API only sends, and is spared the import of Optuna.

    db, app = Database(settings), _celery(_broker_url(settings))

    def run_and_wake(job_id: str) -> None:
        try:
            run_job(db, settings, job_id)
        except SystemExit:  # The job is handed back by now. Celery would take this for a failed task.
            os._exit(0)
        _prune_delivered(settings)
        wake_due(db, settings)

    def end_at_once(**_: object) -> None:
        # Celery would let the task finish first, and a confirmation takes minutes.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: sys.exit(0))

    app.task(name=RUN_JOB)(run_and_wake)
    signals.worker_ready.connect(end_at_once, weak=False)
    # In the solo pool a trial's engine hangs on this very process, and dies with it.
    quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
    app.worker_main(["--quiet", "worker", "--pool=solo", "--loglevel=WARNING", *quiet])


def _broker_url(settings: Settings) -> str:
    if settings.broker_url:
        return settings.broker_url.get_secret_value()
    return f"sqla+sqlite:///{create_home(settings) / 'broker.db'}"


@cache
def _celery(broker_url: str) -> Celery:
    app = Celery("trimtab", broker=broker_url, set_as_current=False)
    app.conf.update(
        task_ignore_result=True,
        worker_prefetch_multiplier=1,
        worker_enable_remote_control=False,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
    )
    return app


def _prune_delivered(settings: Settings) -> None:
    """The SQLite broker never deletes a message. A busy file is left for the next time."""
    if not settings.broker_url:
        with (
            suppress(sqlite3.OperationalError),
            closing(sqlite3.connect(settings.home / "broker.db")) as broker,
            broker,
        ):
            broker.execute("DELETE FROM kombu_message WHERE NOT visible")
