"""Firing each endpoint's schedule once, whoever else looks at it and however late."""

import time

from sqlalchemy import select
from sqlalchemy.orm import Session

from deployer.history import Happening, record
from search_space.errors import BadInputError, SetupError
from store.database import Database, lock
from store.settings import Settings
from store.tables import Endpoint
from tuner.cron import next_firing
from tuner.live.retune import prepared
from tuner.spec import TuneSpec


def fire_due(db: Database, settings: Settings, now: float | None = None) -> None:
    now = now or time.time()
    with db.read() as session:
        due = session.scalars(select(Endpoint).where(Endpoint.next_run_at <= now)).all()
    for seen in due:
        spec = TuneSpec.model_validate(seen.spec)
        try:
            with prepared(db, settings, spec) as retune, db.write() as session:
                if _take_firing(session, seen, spec, now):
                    retune.start(session, "schedule", f"Its schedule is {spec.schedule} ({spec.time_zone}).")
        except (BadInputError, SetupError) as error:
            with db.write() as session:
                if _take_firing(session, seen, spec, now):
                    reason = f"The scheduled run could not start: {error}"
                    record(session, spec.name, Happening(action="failed", actor="trimtab", reason=reason))


def _take_firing(session: Session, seen: Endpoint, spec: TuneSpec, now: float) -> bool:
    endpoint = lock(session, Endpoint, seen.name)
    if endpoint is None or (endpoint.next_run_at, endpoint.spec) != (seen.next_run_at, seen.spec):
        return False
    # From now and not from when it was due, so that missed firings merge into this one.
    endpoint.next_run_at = next_firing(spec.schedule, spec.time_zone, now)
    return True
