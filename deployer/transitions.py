"""A deployment's changes of state. Each does nothing if the row has changed or gone meanwhile.

starting -> (canary ->) live -> draining -> retired
    |          '-> rolled back -----^
    '-> failed
"""

import time

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from deployer.history import Happening, record
from deployer.secrets import redact
from store.database import Database, lock
from store.tables import Deployment, Document, Endpoint


def become_ready(db: Database, deployment: Deployment, url: str) -> None:
    """It becomes a canary if it was asked to, and an incumbent runs to compare it with."""
    with db.write() as session:
        if row := locked(session, deployment):
            row.url, row.error = url, None
            if row.canary and any(own.url and own.id != row.id for own in _in_state(session, row, "live")):
                row.state = "canary"
            else:
                go_live(session, row)


def locked(session: Session, deployment: Deployment) -> Deployment | None:
    """The endpoint's lock orders supervisors and APIs on different machines."""
    lock(session, Endpoint, deployment.endpoint)
    row = lock(session, Deployment, deployment.id)
    return row if row and row.state == deployment.state else None


def go_live(session: Session, row: Deployment, evidence: str = "") -> None:
    """Take over the endpoint from its live deployment, unless that one was asked for later."""
    if any(own.created_at > row.created_at for own in _in_state(session, row, "live")):
        row.state = "draining" if row.state == "canary" else "retired"
        row.retired_at, row.error = time.time(), "a later deployment went live first"
        return
    for own in (*_in_state(session, row, "live"), *_in_state(session, row, "canary")):
        if own.id != row.id and own.created_at <= row.created_at:
            own.state = "draining"
    row.state, row.live_at = "live", time.time()
    if row.cause:
        cause = Happening.model_validate(row.cause)
        record(
            session, row.endpoint, cause.model_copy(update={"reason": f"{cause.reason} {evidence}".strip()})
        )


def withdraw(session: Session, row: Deployment, actor: str, reason: str) -> None:
    """Rolls back one that is not live yet. The incumbent never stopped, and gets its sessions back."""
    row.state, row.rolled_back_at, row.error = "draining", time.time(), redact(reason)
    asked = Happening.model_validate(row.cause or {"action": "deployed", "actor": actor})
    undone = Happening(
        action="rolled_back",
        actor=actor,
        reason=row.error,
        run_id=row.run_id,
        before=asked.after,
        after=asked.before,
    )
    record(session, row.endpoint, undone)


def fail(db: Database, deployment: Deployment, error: str) -> None:
    with db.write() as session:
        if (row := locked(session, deployment)) and row.state == "canary":
            withdraw(session, row, "trimtab", f"The canary's engine failed: {error}")
        elif row:
            row.state, row.url, row.error = "failed", None, redact(error)
            failure = Happening(action="failed", actor="trimtab", reason=row.error, run_id=row.run_id)
            record(session, row.endpoint, failure)


def retire(db: Database, deployment: Deployment) -> None:
    change(db, deployment, state="retired", url=None, retired_at=time.time())


def clear_urls(db: Database, machine: str) -> None:
    with db.write() as session:
        with_url = update(Deployment).where(Deployment.machine == machine, Deployment.url.is_not(None))
        session.execute(with_url.values(url=None))


def change(db: Database, deployment: Deployment, **values: str | float | Document | None) -> None:
    if error := values.get("error"):
        values["error"] = redact(str(error))
    with db.write() as session:
        session.execute(update(Deployment).filter_by(id=deployment.id, state=deployment.state).values(values))


def _in_state(session: Session, row: Deployment, state: str) -> list[Deployment]:
    return list(session.scalars(select(Deployment).filter_by(endpoint=row.endpoint, state=state)))
