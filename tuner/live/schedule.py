"""Firing each endpoint's schedule once, whoever else looks at it and however late."""

import time

from sqlalchemy import select

from deployer.history import Happening, record
from search_space.errors import BadInputError, SetupError
from store.database import Database, lock
from store.settings import Settings
from store.tables import Endpoint
from tuner.cron import next_firing
from tuner.live.retune import prepare_retune
from tuner.spec import TuneSpec


def fire_due(db: Database, settings: Settings, now: float | None = None) -> None:
    now = now or time.time()
    with db.read() as session:
        due = session.scalars(select(Endpoint).where(Endpoint.next_run_at <= now)).all()
    for seen in due:
        spec, retune, problem = TuneSpec.model_validate(seen.spec), None, ""
        try:
            retune = prepare_retune(db, settings, spec)
        except (BadInputError, SetupError) as error:
            problem = f"The scheduled run could not start: {error}"
        with db.write() as session:
            endpoint = lock(session, Endpoint, seen.name)
            if endpoint is None or (endpoint.next_run_at, endpoint.spec) != (seen.next_run_at, seen.spec):
                continue
            # From now and not from when it was due, so that missed firings merge into this one.
            endpoint.next_run_at = next_firing(spec.schedule, spec.time_zone, now)
            if retune:
                retune.start(session, "schedule", f"Its schedule is {spec.schedule} ({spec.time_zone}).")
            else:
                record(session, spec.name, Happening(action="failed", actor="trimtab", reason=problem))
