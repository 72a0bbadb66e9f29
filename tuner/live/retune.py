"""Starting the runs that nobody asked for."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from sqlalchemy.orm import Session

from deployer.history import Happening, record
from deployer.recipe import Models
from deployer.retention import DAY_S
from profiler.traffic.drift import FEWEST_REQUESTS
from search_space.errors import BadInputError
from store.database import Database
from store.settings import Settings
from store.tables import Run
from tuner.ending import end_run
from tuner.errors import ConflictError, NotFoundError
from tuner.live.drift import recent_traffic
from tuner.live.records import Recent
from tuner.report import Cause
from tuner.rollout import current_deployment, latest_finished
from tuner.spec import TuneSpec
from tuner.submission import MODEL_FIELDS, check, new_run, unfinished_run
from tuner.uploads import delete_upload, store_traffic

_STALE_S = 23 * 3600


@dataclass(frozen=True)
class Retune:
    """It is prepared outside any transaction, since reading traffic and pinning models take their time."""

    spec: TuneSpec
    models: Models

    def start(self, session: Session, cause: Cause, reason: str, **changes: object) -> Run | None:
        """The endpoint's row must be locked. A run that is under way stands for this one."""
        if run := unfinished_run(session, self.spec.name):
            is_stale = time.time() - run.created_at > _STALE_S + self.spec.budget
            if run.cause == "request" or run.phase == "deploy" or not is_stale:
                return None
            end_run(session, run, "cancelled", "The run waited a day, and a new one has fresher traffic.")
        run = new_run(session, self.spec.model_copy(update=changes), self.models, cause)
        record(
            session,
            run.endpoint,
            Happening(action="run_started", actor="trimtab", reason=reason, run_id=run.id),
        )
        return run


@contextmanager
def prepared(
    db: Database, settings: Settings, spec: TuneSpec, recent: Recent | None = None
) -> Iterator[Retune]:
    models = models_in_use(db, spec) or check(spec, settings, trusted=True)
    with on_recent_traffic(db, settings, spec, recent) as own:
        yield Retune(own.model_copy(update={"budget": spec.retune_budget or spec.budget}), models)


@contextmanager
def on_recent_traffic(
    db: Database, settings: Settings, spec: TuneSpec, recent: Recent | None = None
) -> Iterator[TuneSpec]:
    """The drift window's, else all that is kept, else what was submitted. The copy is kept only by a run."""
    for window_s in (spec.drift_window, settings.keep_traffic_days * DAY_S):
        if not _is_enough(recent):
            with suppress(BadInputError):
                recent = recent_traffic(db, settings, spec.name, window_s)
    if not (recent and _is_enough(recent)):
        yield spec
        return
    traffic_id, _ = store_traffic(db, settings, recent.traffic, recent.profile)
    # What this endpoint has served needs no shrinking. What was pushed may be of a larger one.
    shrink = 1 if recent.traffic.format == "trimtab" else spec.shrink
    try:
        yield spec.model_copy(update={"traffic": traffic_id, "objective": spec.goal, "shrink": shrink})
    finally:
        with suppress(ConflictError, NotFoundError):
            delete_upload(db, traffic_id)


def _is_enough(recent: Recent | None) -> bool:
    return recent is not None and len(recent.traffic) >= FEWEST_REQUESTS


def models_in_use(db: Database, spec: TuneSpec) -> Models | None:
    """At the revisions that serve, unless the spec has since named other models."""
    with db.read() as session:
        serving = current_deployment(session, spec.name)
        run = session.get(Run, serving.run_id) if serving else latest_finished(session, spec.name)
    if run is None:
        return None
    ran = TuneSpec.model_validate(run.spec)
    is_same = all(getattr(ran, name) == getattr(spec, name) for name in MODEL_FIELDS)
    return Models.model_validate(run.pinned_model) if is_same else None
