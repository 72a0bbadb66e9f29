"""An endpoint's latest traffic, and how it is served, against what the endpoint was tuned on."""

import time
from dataclasses import dataclass

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from profiler.traffic.drift import FEWEST_REQUESTS, Drift, compare, share_moved
from profiler.traffic.profile import Profile, profile_traffic
from search_space.errors import BadInputError
from store.database import Database
from store.settings import Settings
from store.tables import Deployment, Push, Served
from tuner.errors import NotFoundError
from tuner.live import harm
from tuner.live.records import Recent, outcomes, served_traffic
from tuner.records import Record, RunState
from tuner.rollout import current_deployment, latest_finished, slo_of
from tuner.scripts import assumed_profile
from tuner.spec import TuneSpec
from tuner.uploads import read_stream, stored_profile

_FEWEST_DRAFTED = 500
_ATTAINMENT_POINTS = 0.1


class Vitals(Record):
    """How live requests were served."""

    deployment: str | None = None
    acceptance: float | None = None
    attainment: dict[str, float] = {}
    """The share of the requests that met each term of the SLO."""


@dataclass(frozen=True)
class Look:
    drift: Drift
    recent: Recent | None = None
    vitals: Vitals | None = None


def recent_traffic(db: Database, settings: Settings, name: str, window_s: float) -> Recent | None:
    """What the gateway saw, else what was pushed to the stream of the endpoint's name."""
    if served := served_traffic(db, settings, name, window_s):
        return served
    try:
        pushed = read_stream(db, settings, name, window_s / 3600)
    except NotFoundError:
        return None
    return Recent(pushed, profile_traffic(pushed))


def look(db: Database, settings: Settings, spec: TuneSpec, usual: Vitals, upload: str | None = None) -> Look:
    """`usual` is from its last drift. `upload` is compared in place of live traffic."""
    uploaded = stored_profile(db, upload) if upload else None
    with db.read() as session:
        if (run := latest_finished(session, spec.name)) is None:
            return Look(Drift(drifted=False, reasons=[], notes=["It has not been tuned yet."]))
        tuned_on = Profile.model_validate(run.profile) if run.profile else assumed_profile()
    if uploaded:
        return Look(compare(tuned_on, uploaded))
    try:
        recent = recent_traffic(db, settings, spec.name, spec.drift_window)
    except BadInputError as error:
        return Look(Drift(drifted=False, reasons=[], notes=[str(error)]))
    if recent is None:
        return Look(Drift(drifted=False, reasons=[], notes=["No request was served or pushed lately."]))
    drift = compare(tuned_on, recent.profile, any_hour=True)
    with db.read() as session:
        vitals, reasons = _serving(session, spec, usual)
    reasons = [*drift.reasons, *reasons]
    return Look(Drift(drifted=bool(reasons), reasons=reasons, notes=drift.notes), recent, vitals)


def is_window_full(session: Session, spec: TuneSpec) -> bool:
    """An endpoint's first hours are only a part of the daily cycle."""
    firsts = (
        session.scalar(select(func.min(Served.first_at)).filter_by(endpoint=spec.name)),
        session.scalar(select(func.min(Push.created_at)).filter_by(stream=spec.name)),
    )
    return any(first and first <= time.time() - 0.9 * spec.drift_window for first in firsts)


def _serving(session: Session, spec: TuneSpec, usual: Vitals) -> tuple[Vitals, list[str]]:
    if (live := current_deployment(session, spec.name)) is None:
        return Vitals(), []
    since = max(time.time() - spec.drift_window, live.live_at or 0)
    seen = [own for own in outcomes(session, spec.name, since) if own.deployment in (live.id, "")]
    reasons, attainment, usual = [], {}, usual if usual.deployment == live.id else Vitals()
    for term in harm.live_terms(slo_of(live)):
        if len(missed := harm.misses(seen, term)) >= FEWEST_REQUESTS:
            attainment[term.name] = now = 1 - sum(missed) / len(missed)
            target = 1 - harm.allowed_misses(term)
            if now <= min(target, usual.attainment.get(term.name, 1)) - _ATTAINMENT_POINTS:
                reasons.append(f"{term} held for {now:.0%} of the requests, and should for {target:.0%}")
    acceptance = _acceptance(sum(own.accepted for own in seen), sum(own.drafted for own in seen))
    if acceptance is not None and len(seen) >= FEWEST_REQUESTS:
        before = _confirmed_acceptance(session, live) if usual.acceptance is None else usual.acceptance
        if before is not None and share_moved(before, acceptance, len(seen), len(seen)):
            reasons.append(f"draft acceptance went from {before:.0%} to {acceptance:.0%}")
    return Vitals(deployment=live.id, acceptance=acceptance, attainment=attainment), reasons


def _acceptance(accepted: float, drafted: float) -> float | None:
    return min(1.0, accepted / drafted) if drafted >= _FEWEST_DRAFTED else None


def _confirmed_acceptance(session: Session, live: Deployment) -> float | None:
    confirmation = RunState.load(session, live.run_id).confirmation
    rounds = confirmation.rounds if confirmation and live.cause.get("action") == "promoted" else []
    signals = [sample.readings.signals for own in rounds for sample in own.readings["finalist"].samples]
    return _acceptance(*(sum(own.get(name, 0) for own in signals) for name in ("accepted", "drafted")))
