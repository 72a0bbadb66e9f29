"""What lists show of a run and its trials. It is worked out as they are stored, so that reading is quick."""

import time
from typing import Literal

from deployer.history import Serving
from search_space.candidate import Candidate
from store.json_columns import JsonColumn
from store.tables import Run, Trial
from tuner.measure.decision import gain_over, is_unmeasured
from tuner.measure.objectives import OBJECTIVES, Objective
from tuner.reporting.explanation import stock_replicas
from tuner.schemas.report import OverStock, Progress, TrialView, View
from tuner.schemas.run_state import (
    AIM,
    CANDIDATE,
    FAILURE,
    RESULT,
    RUN_SPEC,
    TRIAL_VIEW,
    UPGRADE,
    VERDICT,
    Arm,
    RunState,
    TrialRecord,
)


class Devices(View):
    """An estimate of how many the recorded load keeps busy."""

    count: float
    kind: Literal["GPUs", "machines"]


class RunSummary(View):
    trials_finished: int = 0
    incumbent_value: float | None = None
    best: TrialView | None = None
    incumbent_over_stock: OverStock | None = None
    winner_over_stock: OverStock | None = None
    """Of a finalist that was proved better."""
    stock_dollars_per_day: float | None = None
    """An estimate of the device time that stock would take for the recorded load."""
    stock_devices: Devices | None = None
    beyond_stock: list[Serving] = []
    """What met the SLO where stock met it at no load, so that there is no ratio."""
    resumes: bool = False
    """Its gains also rest on the pairs of an earlier run."""


SUMMARY = JsonColumn(Run, "summary", RunSummary)


def goal_of(state: RunState) -> Objective | None:
    return (
        OBJECTIVES[state.spec.goal](state.setup, state.baseline.protocol)
        if state.setup and state.baseline
        else None
    )


def summarize_run(state: RunState) -> RunSummary:
    goal, leader = goal_of(state), state.leader()
    speed = state.baseline.reading.speed if state.baseline else None
    replicas, price = stock_replicas(state), state.setup.price_per_hour if state.setup else None
    return RunSummary(
        trials_finished=sum(trial.result is not None for trial in state.trials),
        incumbent_value=goal.value(speed) if goal and speed else None,
        best=trial_view(goal, leader) if leader else None,
        incumbent_over_stock=_incumbent_over_stock(state),
        winner_over_stock=_winner_over_stock(state),
        stock_dollars_per_day=24 * price * replicas if price and replicas else None,
        stock_devices=_devices(state, replicas) if replicas else None,
        beyond_stock=_beyond_stock(state),
        resumes=bool(state.confirmation and state.confirmation.inherited),
    )


def _devices(state: RunState, replicas: float) -> Devices:
    assert state.setup is not None
    device = state.setup.target.device
    if device.card:
        return Devices(count=replicas * device.count, kind="GPUs")
    return Devices(count=replicas, kind="machines")


def _beyond_stock(state: RunState) -> list[Serving]:
    setup, verdict, held = state.setup, state.verdict, state.confirmation
    if not (setup and verdict and held):
        return []
    arms: dict[Arm, Candidate] = {"incumbent": setup.incumbent}
    if (trial := state.finalist()) and verdict.outcome in ("promoted", "recommended"):
        arms["finalist"] = trial.candidate
    stock: Arm = "incumbent" if setup.incumbent == setup.stock.candidate else "stock"
    rounds = [played for played in held.rounds if stock in played.readings]
    if not rounds or is_unmeasured(rounds, stock) or any(played.readings[stock].speed for played in rounds):
        return []
    return [setup.shown(shown) for arm, shown in arms.items() if all(r.readings[arm].speed for r in rounds)]


def _incumbent_over_stock(state: RunState) -> OverStock | None:
    if not (state.setup and state.verdict):
        return None
    incumbent, held = state.setup.incumbent, state.confirmation
    if incumbent == state.setup.stock.candidate:
        return OverStock(**dict(state.setup.shown(incumbent)), gain=None)
    gain = gain_over(held.rounds, "stock", "incumbent") if held and not held.broken_off else None
    return OverStock(**dict(state.setup.shown(incumbent)), gain=gain) if gain else None


def _winner_over_stock(state: RunState) -> OverStock | None:
    verdict, trial = state.verdict, state.finalist()
    if not (trial and verdict and verdict.gain_over_stock and verdict.outcome in ("promoted", "recommended")):
        return None
    assert state.setup is not None
    return OverStock(**dict(state.setup.shown(trial.candidate)), gain=verdict.gain_over_stock)


def trial_view(goal: Objective | None, trial: TrialRecord) -> TrialView:
    view = TrialView(
        number=trial.number,
        engine=trial.candidate.build,
        knobs=trial.candidate.knobs,
        edits=goal.setup.edits(trial.candidate) if goal else None,
        status="running",
        origin=trial.aim.origin,
        undoes=trial.aim.undoes,
    )
    if (result := trial.result) is None:
        return view
    speed = result.reading.speed if result.reading else None
    duel = result.duel if result.duel and result.duel.resolved else None
    return view.model_copy(
        update={
            "status": result.status,
            "value": goal.value(speed) if goal and speed else None,
            "reason": result.reason,
            "gates": [result.gate] if result.gate else [],
            "noisy": result.noisy,
            "duration_s": result.duration_s,
            "worker": result.worker,
            "score": result.score if duel or result.status == "passed" else None,
            "rival": result.duel.rival if result.duel else None,
            "ratio": duel.lead if duel else None,
            "noise": duel.ratio_noise if duel else None,
            "points": result.points,
            "ended_s": result.ended_s,
        }
    )


def trial_row(run: Run, goal: Objective | None, trial: TrialRecord) -> Trial:
    row = Trial(run_id=run.id, number=trial.number, candidate=CANDIDATE.dump(trial.candidate))
    row.aim, row.view = AIM.dump(trial.aim), TRIAL_VIEW.dump(trial_view(goal, trial))
    if trial.result:
        row.result, row.finished_at = RESULT.dump(trial.result), time.time()
    return row


def progress(run: Run) -> Progress:
    """Lists show a run even if parts of it no longer validate."""
    spec = RUN_SPEC.readable(run)
    verdict = VERDICT.readable(run) if run.verdict else None
    return Progress.model_validate(
        {
            **dict(SUMMARY.readable(run)),
            **{
                name: getattr(run, name)
                for name in ("id", "endpoint", "cause", "phase", "activity", "spent_s")
            },
            "created_at": run.created_at,
            "objective": spec.goal,
            "unit": OBJECTIVES[spec.goal].unit,
            "budget_s": run.budget_s or spec.least_budget_s,
            "outcome": verdict and verdict.outcome,
            "gain": verdict and verdict.gain,
            "gain_over_stock": verdict and verdict.gain_over_stock,
            "failure": run.failure and FAILURE.readable(run),
            "upgrade": UPGRADE.get(run),
        }
    )
