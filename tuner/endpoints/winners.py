"""Winners that wait for a person: finding, promoting, adopting and exporting them."""

import time
from typing import Literal

from pydantic import ValidationError
from sqlalchemy import select, update
from sqlalchemy.orm import Session

from deployer.history import CAUSE, action_of, record
from deployer.recipe import has_same_recipe
from deployer.states import PENDING
from search_space.common.errors import BadInputError, ConflictError
from store.database import Database
from store.states import Phase
from store.tables import Deployment, Run
from tuner.endpoints.proof import BASELINE_FIELDS, still_applies
from tuner.endpoints.rollout import (
    current_deployment,
    deployment_of,
    latest_finished,
    locked_endpoint,
    request,
)
from tuner.schemas.run_state import ENDPOINT_SPEC, RUN_SPEC, VERDICT, RunState

Exported = Literal["winner", "serving", "incumbent"]
_PROVED = ("recommended", "promoted")
_HAS_WINNER = (
    (Run.phase == Phase.FINISHED) & Run.upgrade.is_(None) & VERDICT.field("outcome").as_string().in_(_PROVED)
)
_MOST_OFFERED = 3
_WHAT_IS_TUNED = {"model", "adapters", "context", *BASELINE_FIELDS}


def waiting_winner(session: Session, endpoint: str) -> RunState | None:
    """The latest run that proved one. It stands until the incumbent changes or another winner is proved."""
    state = _latest_winner(session, endpoint)
    return state if state and not _was_rolled_back(session, state.row) else None


def promotable(session: Session, endpoint: str) -> RunState | None:
    """A winner that was rolled back is still offered, until the next run has finished."""
    state = _latest_winner(session, endpoint)
    if state and _was_rolled_back(session, state.row) and latest_finished(session, endpoint) is not state.row:
        return None
    return state


def offered(session: Session, endpoint: str, *, also_earlier: bool) -> list[Deployment]:
    """The winners that a team may have rolled out: the one that waits, and those exported of late."""
    serving = current_deployment(session, endpoint)
    exported = select(Run.id).where(Run.endpoint == endpoint, _HAS_WINNER, Run.exported_at.is_not(None))
    ids = session.scalars(exported.order_by(Run.exported_at.desc()).limit(_MOST_OFFERED))
    waiting = _latest_winner(session, endpoint)
    states = [RunState.load(session, run_id) for run_id in ids if not waiting or run_id != waiting.row.id]
    rows = (
        deployment_of(state, finalist=True)
        for state in filter(None, [waiting, *states])
        if also_earlier or not _was_rolled_back(session, state.row)
    )
    # One that is older than what a person adopted is what the cluster has yet to leave.
    newer = (row for row in rows if also_earlier or serving is None or row.run_id > serving.run_id)
    return [row for row in newer if not (serving and has_same_recipe(serving, row))]


def promote(
    db: Database, name: str, *, actor: str, reason: str, run_id: str | None, adopt: bool
) -> Deployment:
    with db.write() as session:
        if (ENDPOINT_SPEC.readable(locked_endpoint(session, name)).policy == "recommend") != adopt:
            raise ConflictError(
                f"Trimtab serves {name}, so promote it"
                if adopt
                else f"{name} is served elsewhere, so adopt it"
            )
        state = _finished(session, name, run_id) if run_id else promotable(session, name)
        if state is None or state.setup is None or state.verdict is None:
            raise ConflictError(f"{name} has no such recommendation: no proved winner waits")
        if adopt and not run_id:
            _check_exported(session, state.row)
        latest = current_deployment(session, name, *PENDING)
        new = deployment_of(state, finalist=_has_winner(state))
        if latest and has_same_recipe(latest, new):
            raise ConflictError(f"the result of run {state.row.id} is {latest.state} already")
        # Adopting records what the user runs, whatever it was measured against.
        if not adopt and not still_applies(session, state.setup, latest):
            raise ConflictError(f"what serves {name} has changed since run {state.row.id}; tune it again")
        gain = state.verdict.gain.estimate if state.verdict.gain and _has_winner(state) else None
        why = state.verdict.reason if _has_winner(state) else "It is the incumbent of a run without a winner."
        request(session, new, "adopted" if adopt else "promoted", actor, reason or why, gain)
        if not adopt:  # The promotion enters the history only once it is live, which it may never be.
            record(session, name, CAUSE.of(new).model_copy(update={"action": "approved", "reason": reason}))
        return new


def export(
    db: Database, name: str, run_id: str | None, *, serving: bool = False
) -> tuple[Deployment, Exported]:
    """The run is marked, so that its weights are kept and `adopt` knows what the user has."""
    with db.write() as session:
        locked_endpoint(session, name)
        row, kind = _serving(session, name) if serving else _to_export(session, name, run_id)
        session.execute(update(Run).filter_by(id=row.run_id).values(exported_at=time.time()))
        return row, kind


def _serving(session: Session, name: str) -> tuple[Deployment, Exported]:
    if (row := current_deployment(session, name)) is None:
        raise ConflictError(f"nothing serves {name}")
    return row, "serving"


def _to_export(session: Session, name: str, run_id: str | None) -> tuple[Deployment, Exported]:
    state = _finished(session, name, run_id) if run_id else waiting_winner(session, name)
    if state:
        has_winner = _has_winner(state)
        return deployment_of(state, finalist=has_winner), "winner" if has_winner else "incumbent"
    if serving := current_deployment(session, name):
        return serving, "serving"
    if run := latest_finished(session, name):
        return deployment_of(RunState.load(session, run.id), finalist=False), "incumbent"
    raise ConflictError(f"{name} has nothing to export until a run has finished")


def _latest_winner(session: Session, endpoint: str) -> RunState | None:
    run = session.scalar(
        select(Run).where(Run.endpoint == endpoint, _HAS_WINNER).order_by(Run.id.desc()).limit(1)
    )
    latest_run, latest = latest_finished(session, endpoint), current_deployment(session, endpoint, *PENDING)
    if run is None or latest_run is None:
        return None
    if latest and latest.run_id == run.id and action_of(latest) in ("promoted", "adopted"):
        return None  # The usual case, and known without reading the run's large documents.
    if _WHAT_IS_TUNED.intersection(RUN_SPEC.differences(run, RUN_SPEC.readable(latest_run))):
        return None
    try:
        state = RunState.load(session, run.id)
        return state if state.setup and still_applies(session, state.setup, latest) else None
    except (ValidationError, BadInputError):  # A damaged run can be neither served nor exported.
        return None


def _finished(session: Session, name: str, run_id: str) -> RunState:
    if session.scalar(select(Run.id).filter_by(id=run_id, endpoint=name, phase=Phase.FINISHED)) is None:
        raise ConflictError(f"{name} has no such recommendation: {run_id!r} is none of its finished runs")
    return RunState.load(session, run_id)


def _check_exported(session: Session, waiting: Run) -> None:
    """The winner that was rolled out may be an earlier one than waits now."""
    serving = current_deployment(session, waiting.endpoint)
    since = serving.created_at if serving else 0.0
    exported = select(Run.id).where(Run.endpoint == waiting.endpoint, _HAS_WINNER, Run.exported_at >= since)
    if serving:
        exported = exported.where(Run.id != serving.run_id)
    last = session.scalar(exported.order_by(Run.exported_at.desc()).limit(1))
    if last not in (None, waiting.id):
        raise ConflictError(
            f"the winner of run {last} was exported last, and run {waiting.id} has a later one; "
            "name the run that you serve, with --run"
        )


def _has_winner(state: RunState) -> bool:
    return state.verdict is not None and state.verdict.outcome in _PROVED


def _was_rolled_back(session: Session, run: Run) -> bool:
    undone = select(Deployment.id).where(Deployment.run_id == run.id, Deployment.rolled_back_at.is_not(None))
    return session.scalar(undone.limit(1)) is not None
