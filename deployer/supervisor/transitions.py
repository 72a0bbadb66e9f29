"""A deployment's changes of state. Each does nothing if the row has changed or gone meanwhile.

starting -> live -> draining -> retired
    '-> failed
"""

import time

from sqlalchemy import select, update

from store.database import Database
from store.tables import Deployment, Endpoint


def go_live(db: Database, deployment: Deployment, url: str) -> None:
    """Take over the endpoint from its live deployment, unless that one was asked for later."""
    with db.write() as session:
        # The lock orders supervisors that promote for one endpoint on different machines.
        session.get(Endpoint, deployment.endpoint, with_for_update=True)
        row = session.get(Deployment, deployment.id, with_for_update=True)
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


def fail(db: Database, deployment: Deployment, error: str) -> None:
    _change(db, deployment, state="failed", url=None, error=error)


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
        values["error"] = str(error).replace("\0", "")  # A log may hold NUL, which PostgreSQL refuses.
    with db.write() as session:
        session.execute(update(Deployment).filter_by(id=deployment.id, state=deployment.state).values(values))
