"""Applying the retention limits, to the database and to this machine."""

import time
from collections.abc import Iterator
from pathlib import Path

from sqlalchemy import ColumnElement, delete, func, select
from sqlalchemy.orm import Session

from deployer.deployments import CONFIGURATION
from deployer.drafter_text import abandoned_corpus_files, uses_by
from deployer.history import action_of
from deployer.recipe import RECIPE, Models, Recipe
from deployer.retention import DAY_S, Removal, mark_used, remove, remove_logs, remove_models
from deployer.states import RUNNING, State
from store.blobs import delete_unused
from store.database import Database
from store.settings import Settings
from store.states import ENDED
from store.tables import (
    Blob,
    BlobUse,
    Chunk,
    Delivery,
    Deployment,
    Endpoint,
    Evidence,
    IdempotencyKey,
    Job,
    Run,
    StoredTraffic,
    Stretch,
    Summary,
    Worker,
)
from tuner.endpoints.rollout import current_deployment, rollback_target, served
from tuner.endpoints.winners import waiting_winner
from tuner.schemas.run_state import PINNED_MODELS, RUN_SPEC, SETUP
from tuner.schemas.stored import carrying_on


def tidy_database(db: Database, settings: Settings, *, dry_run: bool = False) -> list[Removal]:
    """Runs, trials and history stay. What goes is text, and what only a run in progress needs."""
    oldest = time.time() - settings.keep_traffic_days * DAY_S
    long_ended = select(Run.id).where(Run.finished_at < oldest)
    with db.write() as session:
        lasting = list(_lasting_uses(session))
        session.execute(delete(BlobUse).where(BlobUse.run_id.in_(long_ended), BlobUse.id.not_in(lasting)))
        for table in (Evidence, IdempotencyKey):
            session.execute(delete(table).where(table.run_id.in_(long_ended)))
        undeployed = long_ended.where(Run.id.not_in(select(Deployment.run_id)))
        session.execute(delete(Job).where(Job.run_id.in_(undeployed)))
        session.execute(delete(Delivery).where(Delivery.due_at.is_(None), Delivery.created_at < oldest))
        in_use = select(Deployment.machine).where(
            Deployment.state.in_(RUNNING), Deployment.machine.is_not(None)
        )
        session.execute(delete(Worker).where(Worker.online_until < oldest, Worker.machine.not_in(in_use)))
        removed = {
            "uploads, corpora and reference outputs": delete_unused(session, Blob.stored_at < oldest),
            "batches of live requests": session.scalars(
                delete(Chunk).where(Chunk.at < oldest).returning(func.length(Chunk.data))
            ).all(),
        }
        session.execute(delete(Stretch).where(Stretch.heard_at < oldest))
        session.execute(delete(Summary).where(Summary.last_at < oldest))
        if dry_run:
            session.rollback()
    removals = [
        Removal("traffic", f"{len(sizes)} {what}", sum(sizes)) for what, sizes in removed.items() if sizes
    ]
    if removals and not dry_run:
        db.scrub()
    return removals


def tidy_machine(
    db: Database, settings: Settings, *, deleted_only: bool = False, dry_run: bool = False
) -> list[Removal]:
    """An engine's log may quote a prompt, so the logs of what was deleted do not wait for their time."""
    with db.read() as session:
        stale = list(_stale_logs(session, settings))
    removals = [remove("corpus", path, dry_run) for path in abandoned_corpus_files(settings)]
    if deleted_only:
        return removals + [remove("log", path, dry_run) for path in stale]
    removals += remove_logs(settings, stale, dry_run=dry_run)
    with carrying_on("remove unused models"):  # If what is needed cannot be read, every model stays.
        in_use = _folders_in_use(db, settings)
        if not dry_run:
            mark_used(in_use)  # Another home that shares the cache knows nothing of this database.
        removals += remove_models(settings, in_use, dry_run=dry_run)
    return removals


def _lasting_uses(session: Session) -> Iterator[int]:
    """What a serving drafter was given stays while the endpoint's spec names the upload that it came from.

    Its run's use of that upload stays with it, so that the upload cannot be deleted first.
    """
    in_use = select(Deployment).where(Deployment.state.in_((*RUNNING, State.ADOPTED)))
    for row in session.scalars(in_use).all():
        named = set(session.scalars(select(BlobUse.digest).filter_by(endpoint=row.endpoint, run_id=None)))
        for use in uses_by(session, row.endpoint, CONFIGURATION.readable(row).servers):
            traffic_id = RUN_SPEC.readable(session.get_one(Run, use.run_id)).traffic
            source = session.get(StoredTraffic, traffic_id) if traffic_id else None
            if source and source.blob in named:
                yield use.id
                yield from session.scalars(
                    select(BlobUse.id).filter_by(run_id=use.run_id, digest=source.blob)
                )


def _folders_in_use(db: Database, settings: Settings) -> set[Path]:
    with db.read() as session:
        running = session.scalars(select(Deployment).where(Deployment.state.in_(RUNNING)))
        needed: list[Recipe | Models] = [RECIPE.readable(row) for row in running]
        needed += _of_runs(session, Run.phase.not_in(ENDED))
        for endpoint in session.scalars(select(Endpoint.name)).all():
            needed += _still_needed(session, endpoint)
    return {folder for weights in needed for folder in weights.folders(settings.cache)}


def _of_runs(session: Session, *conditions: ColumnElement[bool]) -> Iterator[Recipe | Models]:
    """A run that is prepared may have made weights of its own."""
    for run in session.scalars(select(Run).where(*conditions)).all():
        yield PINNED_MODELS.of(run)
        if setup := SETUP.get(run):
            yield setup.stock


def _still_needed(session: Session, endpoint: str) -> Iterator[Recipe | Models]:
    """The models of what the user may be running, may yet promote, or may go back to."""
    changes = served(session, endpoint)
    for row in (current_deployment(session, endpoint), rollback_target(session, endpoint)):
        if row:
            yield RECIPE.readable(row)
    adopted_at = max((row.created_at for row in changes if action_of(row) == "adopted"), default=0.0)
    yield from _of_runs(session, Run.endpoint == endpoint, Run.exported_at >= adopted_at)
    if winner := waiting_winner(session, endpoint):
        yield from _of_runs(session, Run.id == winner.row.id)


def _stale_logs(session: Session, settings: Settings) -> Iterator[Path]:
    oldest = time.time() - settings.keep_logs_days * DAY_S
    runs = {path.name: path for path in (settings.home / "logs" / "runs").glob("*")}
    kept = select(Run.id).where(Run.id.in_(runs), func.coalesce(Run.finished_at, oldest) >= oldest)
    yield from (runs[name] for name in runs.keys() - set(session.scalars(kept)))
    logs = {path: path.name.partition(".")[0] for path in (settings.home / "logs" / "deployments").glob("*")}
    recent = Deployment.state.in_(RUNNING) | (
        func.coalesce(Deployment.retired_at, Deployment.created_at) >= oldest
    )
    wanted = set(session.scalars(select(Deployment.id).where(Deployment.id.in_(logs.values()), recent)))
    yield from (path for path, name in logs.items() if name not in wanted)
