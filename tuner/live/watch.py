"""Looking at each endpoint now and then, and tuning it again once a change has lasted."""

import logging
import time
from contextlib import nullcontext
from dataclasses import replace

from pydantic import BaseModel
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from deployer.history import Happening, record
from profiler.traffic.drift import Drift
from store.database import UNAVAILABLE, Database, lock
from store.settings import Settings
from store.tables import Endpoint, Run
from tuner.live.drift import Vitals, is_window_full, look
from tuner.live.retune import Retune, prepared
from tuner.live.surroundings import Change, among_workers, in_the_model
from tuner.records import document
from tuner.report import ENDED
from tuner.rollout import latest_finished
from tuner.spec import TuneSpec

LOOKS_IN_A_WINDOW = 24
LOOKS_THAT_PERSIST = 3
_REVISION_EVERY_S = 3600.0

log = logging.getLogger(__name__)


class Watch(BaseModel):
    looked_at: float = 0.0
    drift: Drift | None = None
    streak: int = 0
    """Looks in a row that found drift."""
    tuned_by: str | None = None
    """The run that the streak is counted against."""
    usual: Vitals = Vitals()
    known: list[str] | None = None
    """The changes around it that have had their run, or were there when it was first tuned."""
    pinned_at: float = 0.0


def watch_endpoints(db: Database, settings: Settings, now: float | None = None) -> None:
    now = now or time.time()
    with db.read() as session:
        busy = select(Run.endpoint).where(Run.phase.not_in(ENDED))
        endpoints = session.scalars(select(Endpoint).where(Endpoint.name.not_in(busy))).all()
    for endpoint in endpoints:
        spec, watch = TuneSpec.model_validate(endpoint.spec), Watch.model_validate(endpoint.watch)
        if abs(now - watch.looked_at) >= spec.drift_window / LOOKS_IN_A_WINDOW:
            try:
                _look_at(db, settings, spec, watch, now)
            except UNAVAILABLE:
                raise
            except Exception:  # One endpoint's trouble must not leave the others unwatched.
                log.exception("cannot watch %s", spec.name)
                with db.write() as session:
                    if row := lock(session, Endpoint, spec.name):
                        row.watch = row.watch | {"looked_at": now}


def _look_at(db: Database, settings: Settings, spec: TuneSpec, before: Watch, now: float) -> None:
    with db.read() as session:
        if (tuned := latest_finished(session, spec.name)) is None:
            return
        ended_at = session.scalar(select(func.max(Run.finished_at)).filter_by(endpoint=spec.name)) or 0.0
        is_full, changes = is_window_full(session, spec), list(among_workers(session, spec, tuned))
    found, streak = (
        look(db, settings, spec, before.usual),
        before.streak if before.tuned_by == tuned.id else 0,
    )
    watch = before.model_copy(update={"looked_at": now, "tuned_by": tuned.id, "drift": found.drift})
    watch.streak = streak + 1 if found.drift.drifted and is_full else 0
    watch.known = known = [own.reason for own in changes] if before.known is None else [*before.known]
    moved, due = "; ".join(found.drift.reasons), None
    if spec.retune and now - ended_at >= spec.cool_down:
        due = next((own for own in changes if own.reason not in known), None)
        if watch.streak >= LOOKS_THAT_PERSIST:
            due = Change("drift", f"Its traffic drifted: {moved}.")
        elif due is None and abs(now - watch.pinned_at) >= _REVISION_EVERY_S:
            watch.pinned_at = now
            due = next((own for own in in_the_model(db, settings, spec) if own.reason not in known), None)
    with (
        prepared(db, settings, spec, found.recent) if due else nullcontext() as retune,
        db.write() as session,
    ):
        endpoint = lock(session, Endpoint, spec.name)
        if endpoint is None or Watch.model_validate(endpoint.watch) != before:
            return  # Another API has looked meanwhile.
        if watch.streak == LOOKS_THAT_PERSIST:
            record(session, spec.name, Happening(action="drifted", actor="trimtab", reason=moved))
        if due and retune and _start(session, retune, due):
            watch.known += [due.reason] * (due.cause != "drift")
            watch.usual = found.vitals if found.vitals and due.cause == "drift" else watch.usual
        endpoint.watch = document(watch)


def _start(session: Session, retune: Retune, change: Change) -> Run | None:
    """Other weights or hardware are never shown better than what serves, so they wait for a user."""
    options: dict[str, object] = {"policy": "recommend"} if change.models or change.hardware else {}
    options["hardware"] = change.hardware or retune.spec.hardware
    return replace(retune, models=change.models or retune.models).start(
        session, change.cause, change.reason, **options
    )
