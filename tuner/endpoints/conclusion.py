"""What a run's verdict changes: nothing, unless it proved a winner, nothing serves yet, or a person asked."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from deployer import transitions
from deployer.deployments import CONFIGURATION
from deployer.history import action_of
from deployer.recipe import RECIPE
from deployer.states import PENDING, WANTED, State
from store.states import ENDED
from store.tables import Deployment, Endpoint, Run
from tuner.endpoints.proof import (
    ORDERING_FIELDS,
    fixed_knobs,
    mismatch,
    ordered_changes,
    spelled,
    still_applies,
)
from tuner.endpoints.rollout import asked_by, current_deployment, deployment_of, locked_run, request, served
from tuner.schemas.report import Outcome
from tuner.schemas.run_state import ENDPOINT_SPEC, RUN_SPEC, VERDICT, RunState
from tuner.schemas.spec import TuneSpec

_OVERTAKEN = "But what serves was changed meanwhile, so it was not promoted."


def conclude(session: Session, run_id: str) -> Deployment | None:
    """Returns the deployment that the run waits for, if any. It is asked again when that one has ended."""
    run = locked_run(session, run_id)
    if run.phase in ENDED:
        return None
    asked = asked_by(session, run)
    if asked and asked[-1].state in (*WANTED, State.FAILED):
        return asked[-1]
    if asked and asked[-1].rolled_back_at and not asked[-1].live_at:
        _amend(run, asked[-1].error or "", "kept")
    elif asked and not asked[-1].live_at and VERDICT.of(run).outcome == "promoted":
        _amend(run, _OVERTAKEN, "inconclusive")
    elif all(_was_only_held_back(run, row) for row in asked):
        spec = ENDPOINT_SPEC.of(session.get_one(Endpoint, run.endpoint))
        if new := _decide(session, RunState.load(session, run_id), spec):
            return new
    serving = current_deployment(session, run.endpoint)
    is_served = RUN_SPEC.readable(run).policy != "recommend"
    return serving if is_served and serving and serving.state == State.LIVE else None


def apply_spec(session: Session, run: Run, spec: TuneSpec, actor: str) -> None:
    """Calls off what an unfinished run has asked for, if the endpoint's new spec does not allow it."""
    for row in asked_by(session, run):
        if row.state not in PENDING:
            continue
        if spec.policy == "recommend" or (spec.policy == "approval" and action_of(row) == "promoted"):
            why = f"The policy was changed to {spec.policy}."
        elif _replaces_by_order(session, row) and _order(RUN_SPEC.readable(run)) != _order(spec):
            why = "What is to serve was changed in the spec."
        else:
            continue
        transitions.call_off(session, row, actor, why)
        _amend(run, why, "recommended")


def _decide(session: Session, state: RunState, spec: TuneSpec) -> Deployment | None:
    """`spec` is the endpoint's as it is now. Where it and the run's differ, the more cautious one holds."""
    run, setup = state.row, state.setup
    assert setup is not None
    policies = {state.spec.policy, spec.policy}
    serving = current_deployment(session, run.endpoint)
    if not still_applies(session, setup, serving):
        # A person who rolled back or promoted while this run measured has the last word.
        if VERDICT.of(run).outcome in ("promoted", "recommended"):
            _amend(run, _OVERTAKEN, "inconclusive")
        return None
    if policies != {"automatic"} and VERDICT.of(run).outcome == "promoted":
        _amend(run, f"The policy is now {spec.policy}.", "recommended")
    if VERDICT.of(run).outcome == "promoted" and _was_rolled_back_meanwhile(session, state):
        _amend(run, "But the same configuration was rolled back meanwhile.", "kept")
    if "recommend" in policies:
        return None
    if transitions.in_states(session, run.endpoint, *PENDING):
        _amend(run, "Another change was under way, so this run made none.", "recommended")
        return None
    if serving is None:
        return _ask(session, state, "")
    if ordered := _open_order(session, state, spec, serving):
        return _ask(session, state, f"It replaces what served, since the spec has another {ordered}.")
    how = f"`trimtab promote {run.endpoint} --run {run.id}` serves this run's result"
    if why := mismatch(session, setup, serving):
        _amend(run, f"What serves stays, since the run did not measure it: {why}. {how}.", "recommended")
        return None
    # An adopted configuration is Trimtab's to serve once the policy is no longer `recommend`.
    if VERDICT.of(run).outcome == "promoted" or serving.state == State.ADOPTED:
        return _ask(session, state, "")
    if not RECIPE.of(serving).features.launches_like(setup.stock.features):
        _amend(run, f"What serves is not set up for this traffic's tool calls or images. {how}.")
    return None


def _ask(session: Session, state: RunState, why: str) -> Deployment:
    assert state.setup is not None
    run = state.row
    has_won = VERDICT.of(run).outcome == "promoted"
    new = deployment_of(state, finalist=has_won)
    _amend(run, why)
    build = CONFIGURATION.of(new).serving.engine
    if fixed := fixed_knobs(next(target for target in state.setup.targets if target.build.name == build)):
        _amend(run, f"It is served with {spelled(fixed)}, which `space` fixes.")
    verdict = VERDICT.of(run)
    if has_won:
        gain = verdict.gain.estimate if verdict.gain else None
        return request(session, new, "promoted", "trimtab", verdict.reason, gain)
    # The verdict speaks of the finalist, which this is not.
    waits = " The winner waits for approval." if verdict.outcome == "recommended" else ""
    return request(
        session, new, "deployed", "trimtab", (why or "The run's incumbent starts to serve.") + waits
    )


def _open_order(session: Session, state: RunState, spec: TuneSpec, serving: Deployment) -> str:
    """The fields that a person changed, unless they have been changed again or the result was rolled back."""
    assert state.setup is not None
    order = _order(state.spec)
    if order != _order(spec):
        return ""
    since = max((row.created_at for row in served(session, serving.endpoint)), default=0.0)
    rolled_back = (
        select(Run)
        .join(Deployment, Deployment.run_id == Run.id)
        .where(Deployment.endpoint == serving.endpoint, Deployment.rolled_back_at >= since)
    )
    if order in (_order(RUN_SPEC.readable(run)) for run in session.scalars(rolled_back)):
        return ""
    return " and ".join(ordered_changes(session, state.spec, state.setup, serving))


def _was_rolled_back_meanwhile(session: Session, state: RunState) -> bool:
    """The search knows only of the rollbacks before the run."""
    finalist = state.finalist()
    rolled_back = select(Deployment).where(
        Deployment.endpoint == state.row.endpoint, Deployment.rolled_back_at >= state.row.created_at
    )
    candidates = [RECIPE.of(row).candidate for row in session.scalars(rolled_back)]
    return finalist is not None and finalist.candidate in candidates


def _replaces_by_order(session: Session, row: Deployment) -> bool:
    serving, state = current_deployment(session, row.endpoint), RunState.load(session, row.run_id)
    return bool(serving and state.setup and any(ordered_changes(session, state.spec, state.setup, serving)))


def _was_only_held_back(run: Run, row: Deployment) -> bool:
    """Its winner now waits for approval, and the endpoint may still need the incumbent."""
    is_winner = action_of(row) == "promoted"
    return is_winner and row.live_at is None and VERDICT.of(run).outcome == "recommended"


def _order(spec: TuneSpec) -> list[object]:
    return [getattr(spec, field) for field in ORDERING_FIELDS]


def _amend(run: Run, sentence: str, for_a_winner: Outcome | None = None) -> None:
    """Adds to the verdict's reason, once. A run that proved no winner keeps its outcome."""
    verdict = VERDICT.of(run)
    reason = verdict.reason if sentence in verdict.reason else f"{verdict.reason} {sentence}"
    has_winner = verdict.outcome in ("promoted", "recommended")
    outcome = for_a_winner if for_a_winner and has_winner else verdict.outcome
    VERDICT.set(run, verdict.model_copy(update={"outcome": outcome, "reason": reason}))
