"""A deployment's changes of state. Each does nothing if the row has changed or gone meanwhile.

starting -> live -> draining -> retired
    '-> failed
"""

import time

from sqlalchemy import select, update

from deployer.history import Happening, record
from deployer.secrets import redact
from store.database import Database, lock
from store.tables import Deployment, Endpoint


def go_live(db: Database, deployment: Deployment, url: str) -> None:
    """Take over the endpoint from its live deployment, unless that one was asked for later."""
    with db.write() as session:
        # The lock orders supervisors that promote for one endpoint on different machines.
        lock(session, Endpoint, deployment.endpoint)
        row = lock(session, Deployment, deployment.id)
        if row is None or row.state != "starting":
            return
        incumbents = session.scalars(select(Deployment).filter_by(endpoint=row.endpoint, state="live")).all()
        if any(incumbent.created_at > row.created_at for incumbent in incumbents):
            row.state, row.retired_at = "retired", time.time()
            row.error = "a later deployment went live first"
            return
        for incumbent in incumbents:
            incumbent.state = "draining"
        row.state, row.url, row.error, row.live_at = "live", url, None, time.time()
        if row.cause:
            record(session, row.endpoint, Happening.model_validate(row.cause))


def fail(db: Database, deployment: Deployment, error: str) -> None:
    with db.write() as session:
        if (row := lock(session, Deployment, deployment.id)) and row.state == deployment.state:
            row.state, row.url, row.error = "failed", None, redact(error)
            failure = Happening(action="failed", actor="trimtab", reason=row.error, run_id=row.run_id)
            record(session, row.endpoint, failure)


def retire(db: Database, deployment: Deployment) -> None:
    _change(db, deployment, state="retired", url=None, retired_at=time.time())


def mark_down(db: Database, deployment: Deployment, error: str | None) -> None:
    _change(db, deployment, url=None, error=error)


def mark_up(db: Database, deployment: Deployment, url: str) -> None:
    _change(db, deployment, url=url, error=None)


def clear_urls(db: Database, machine: str) -> None:
    with db.write() as session:
        with_url = update(Deployment).where(Deployment.machine == machine, Deployment.url.is_not(None))
        session.execute(with_url.values(url=None))


def _change(db: Database, deployment: Deployment, **values: str | float | None) -> None:
    if error := values.get("error"):
        values["error"] = redact(str(error))
    with db.write() as session:
        session.execute(update(Deployment).filter_by(id=deployment.id, state=deployment.state).values(values))
