"""Looking at each endpoint now and then, and tuning it again once a change has lasted."""

import contextlib
import logging
import time
from dataclasses import dataclass, replace

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from deployer.history import Happening, record
from deployer.recipe import Models
from profiler.traffic.drift import Drift
from search_space.errors import BadInputError, SetupError
from store.database import UNAVAILABLE, Database, lock
from store.settings import Settings
from store.tables import Endpoint, Run
from tuner.fleet import Needs, online_offers
from tuner.live.drift import Look, Vitals, is_window_full, look
from tuner.live.retune import models_in_use, prepare_retune
from tuner.records import Record, document
from tuner.report import ENDED, Cause
from tuner.rollout import current_deployment, latest_finished
from tuner.spec import TuneSpec
from tuner.submission import check

LOOKS_IN_A_WINDOW = 24
LOOKS_THAT_PERSIST = 3
_REVISION_EVERY_S = 3600.0

log = logging.getLogger(__name__)


class Watch(Record):
    looked_at: float = 0.0
    drift: Drift | None = None
    streak: int = 0
    """Looks in a row that found drift."""
    tuned_by: str | None = None
    """The run that the streak is counted against."""
    told: bool = False
    usual: Vitals = Vitals()
    known: list[str] | None = None
    """The engines, revisions and kinds of worker that have been seen."""
    pinned_at: float = 0.0


@dataclass(frozen=True)
class Change:
    cause: Cause
    reason: str
    hardware: str | None = None
    models: Models | None = None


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
        is_full, changes = is_window_full(session, spec), _surroundings(session, spec, tuned)
    watch = before.model_copy(update={"looked_at": now})
    if watch.tuned_by != tuned.id:
        watch = watch.model_copy(update={"tuned_by": tuned.id, "streak": 0, "told": False})
    found = look(db, settings, spec, watch.usual)
    streak = watch.streak + 1 if found.drift.drifted and is_full else 0
    watch = watch.model_copy(
        update={"drift": found.drift, "streak": streak, "told": watch.told and streak > 0}
    )
    if watch.known is None:
        watch = watch.model_copy(
            update={"known": [name for name, own in changes.items() if own.cause == "hardware"]}
        )
    if abs(now - watch.pinned_at) >= _REVISION_EVERY_S and spec.retune:
        changes |= _revision(db, settings, spec)
        is_waiting = any(
            own.cause == "revision" and name not in (watch.known or ()) for name, own in changes.items()
        )
        watch = watch.model_copy(update={"pinned_at": 0.0 if is_waiting else now})
    news = {name: own for name, own in changes.items() if name not in (watch.known or ())}
    if streak >= LOOKS_THAT_PERSIST:
        news = {"": Change("drift", f"Its traffic drifted: {'; '.join(found.drift.reasons)}.")} | news
    may_start = spec.retune and now - ended_at >= spec.cool_down
    _act(db, settings, spec, before, watch, found, dict(list(news.items())[:1]) if may_start else {})


def _act(
    db: Database,
    settings: Settings,
    spec: TuneSpec,
    before: Watch,
    watch: Watch,
    found: Look,
    due: dict[str, Change],
) -> None:
    retune = prepare_retune(db, settings, spec, found.recent) if due else None
    with db.write() as session:
        if (endpoint := lock(session, Endpoint, spec.name)) is None or Watch.model_validate(
            endpoint.watch
        ) != before:
            return  # Another API has looked meanwhile.
        if watch.streak >= LOOKS_THAT_PERSIST and not watch.told:
            told = Happening(action="drifted", actor="trimtab", reason="; ".join(found.drift.reasons))
            record(session, spec.name, told)
            watch = watch.model_copy(update={"told": True})
        for name, change in due.items():
            assert retune is not None
            # Other weights or hardware are never shown better than what serves, so they wait for a user.
            apart = {"policy": "recommend"} if change.models or change.hardware else {}
            hardware = {"hardware": change.hardware or spec.hardware}
            own = replace(retune, models=change.models or retune.models)
            if own.start(session, change.cause, change.reason, **apart, **hardware):
                known = [*(watch.known or ()), *filter(None, [name])]
                watch = watch.model_copy(update={"known": known, "usual": found.vitals or watch.usual})
        endpoint.watch = document(watch)


def _surroundings(session: Session, spec: TuneSpec, latest: Run) -> dict[str, Change]:
    """What the workers offer that its runs did not have."""
    serving = current_deployment(session, spec.name)
    needs = Needs.model_validate(session.get_one(Run, serving.run_id).needs if serving else latest.needs)
    tried = {**needs.builds, **latest.needs.get("builds", {})}
    changes = {}
    for offer in online_offers(session).values():
        if offer.hardware != needs.hardware:
            if not spec.hardware and not Needs(builds=dict.fromkeys(needs.builds), priced=needs.priced).unmet(
                offer
            ):
                reason = f"A new kind of worker is online: {offer.hardware}."
                changes[f"hardware {offer.hardware}"] = Change("hardware", reason, hardware=offer.hardware)
            continue
        for build, version in offer.builds.items():
            if tried.get(build) != version and (build in spec.engines or not spec.engines):
                changes[f"engine {build} {version}"] = Change(
                    "engine", f"A worker now has {build} {version}."
                )
    return changes


def _revision(db: Database, settings: Settings, spec: TuneSpec) -> dict[str, Change]:
    with contextlib.suppress(BadInputError, SetupError):
        in_use, latest = models_in_use(db, spec), check(spec, settings, trusted=True)
        for old, new in zip(in_use.all if in_use else (), latest.all, strict=False):
            if old.revision != new.revision:
                reason = f"{new.label} has a new revision, {new.revision[:12]}."
                return {f"revision {new.revision}": Change("revision", reason, models=latest)}
    return {}
