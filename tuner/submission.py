"""Starting, resuming and cancelling runs."""

import time
from dataclasses import dataclass
from functools import partial

from sqlalchemy import select
from sqlalchemy.orm import Session

from deployer.models import pin_model
from deployer.recipe import Models
from search_space.errors import BadInputError
from store.blobs import Blobs
from store.database import Database
from store.jobs import cancel_jobs, enqueue
from store.settings import Settings
from store.tables import Endpoint, Event, Run, StoredTraffic
from tuner.own_flags import own_flags
from tuner.records import document
from tuner.report import ENDED
from tuner.spec import TuneSpec


class ConflictError(Exception):
    """The endpoint is in the middle of a run that was asked for differently."""


@dataclass(frozen=True)
class Submission:
    run_id: str
    resumed: bool


def check(spec: TuneSpec, settings: Settings) -> None:
    """Finds what is wrong with a request without installing anything."""
    own_flags(spec)
    _pin(spec, settings, allow_local=True)


def submit(
    db: Database, settings: Settings, spec: TuneSpec, *, trusted: bool, replace: bool = False
) -> Submission:
    """`trusted` callers have this machine's files anyway, so they may name paths and any flag."""
    fixed_flags = [word for flags in own_flags(spec).values() for word in flags.candidate.fixed_flags]
    if fixed_flags and not trusted:
        raise BadInputError(
            f"baseline: {fixed_flags[0]} is no knob, and only the service's own machine may pass it"
        )
    _check_uploads(db, settings, spec)
    models = _pin(spec, settings, allow_local=trusted)
    with db.write() as session:
        unfinished = select(Run).where(Run.endpoint == spec.name, Run.phase.not_in(ENDED))
        if run := session.scalars(unfinished).first():
            if TuneSpec.model_validate(run.spec) == spec:
                return Submission(run.id, resumed=True)
            if not replace:
                raise ConflictError(
                    f"{spec.name} is being tuned with other settings; cancel run {run.id} first"
                )
            _cancel(session, run)
        session.merge(Endpoint(name=spec.name, spec=document(spec)))
        session.flush()
        run = Run(endpoint=spec.name, spec=document(spec), pinned_model=document(models))
        session.add(run)
        session.flush()
        enqueue(session, run.id, "advance")
        return Submission(run.id, resumed=False)


def cancel(db: Database, run_id: str) -> None:
    with db.write() as session:
        if (run := session.get(Run, run_id)) is None:
            raise LookupError(f"there is no run {run_id!r}")
        if run.phase not in ENDED:
            _cancel(session, run)


def _cancel(session: Session, run: Run) -> None:
    cancel_jobs(session, run.id)
    run.phase, run.activity, run.finished_at = "cancelled", "", time.time()
    session.add(Event(run_id=run.id, message="The run was cancelled."))


def _pin(spec: TuneSpec, settings: Settings, *, allow_local: bool) -> Models:
    pin = partial(pin_model, settings=settings, allow_local=allow_local)
    return Models(
        model=pin(spec.model),
        draft=pin(spec.draft_model) if spec.draft_model else None,
        checkpoints=tuple(map(pin, spec.checkpoints)),
        adapters={name: pin(adapter, adapter=True) for name, adapter in spec.adapters.items()},
    )


def _check_uploads(db: Database, settings: Settings, spec: TuneSpec) -> None:
    with db.read() as session:
        if spec.traffic and session.get(StoredTraffic, spec.traffic) is None:
            raise BadInputError(f"no traffic has the id {spec.traffic!r}; upload it to /api/v1/traffic first")
    try:
        if spec.text and not Blobs(settings).path(spec.text).read_text(encoding="utf-8-sig").strip():
            raise BadInputError("the text is empty")
    except (OSError, ValueError) as error:
        raise BadInputError(
            f"{spec.text!r} is not the id of a text; upload one to /api/v1/texts first"
        ) from error
