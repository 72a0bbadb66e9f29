"""A run's stored state as the progress and the report that users see."""

from collections.abc import Iterator
from typing import cast

from search_space.candidate import Candidate
from store.database import Database
from tuner.figures import baseline_figures, confirmed_figures
from tuner.goals import GOALS, Goal
from tuner.records import RunState, Tried
from tuner.report import (
    Change,
    Configuration,
    Failure,
    Figure,
    GateResult,
    Phase,
    Progress,
    Report,
    TrialView,
)


def progress(db: Database, run_id: str) -> Progress:
    with db.read() as session:
        return _progress(RunState.load(session, run_id))


def report(db: Database, run_id: str) -> Report:
    with db.read() as session:
        state = RunState.load(session, run_id)
    setup, baseline, verdict = state.setup, state.baseline, state.verdict
    incumbent = _configuration(setup.incumbent, setup.commands["incumbent"]) if setup else None
    trial = state.trial(state.confirmation.finalist) if state.confirmation else None
    finalist = _configuration(trial.candidate, trial.result.command) if trial and trial.result else None
    terms = (
        baseline.protocol.slo.terms
        if baseline
        else (f"{name} <= {limit}" for name, limit in state.spec.slo.items())
    )
    return Report(
        **dict(_progress(state)),
        model=state.models.model.label,
        slo=list(map(str, terms)),
        reason=verdict.reason if verdict else None,
        gain=verdict.gain if verdict else None,
        gain_over_stock=verdict.gain_over_stock if verdict else None,
        winner=(finalist if verdict.outcome == "promoted" else incumbent) if verdict else None,
        incumbent=incumbent,
        finalist=finalist,
        changes=_changes(incumbent, finalist) if incumbent and finalist else [],
        figures=_figures(state),
        gates=list(_gates(state)),
        diagnosis=str(baseline.diagnosis) if baseline else None,
        trials=[_trial(state, trial) for trial in state.trials],
        notes=list(_notes(state)),
    )


def _progress(state: RunState) -> Progress:
    run, goal, leader = state.row, _goal(state), state.leader()
    speed = state.baseline.reading.speed if state.baseline else None
    return Progress(
        id=run.id,
        endpoint=run.endpoint,
        phase=cast(Phase, run.phase),
        activity=run.activity,
        objective=state.spec.goal,
        unit=GOALS[state.spec.goal].unit,
        budget_s=state.spec.budget,
        spent_s=run.spent_s,
        trials_finished=sum(trial.result is not None for trial in state.trials),
        incumbent_value=goal.value(speed) if goal and speed else None,
        best=_trial(state, leader) if leader else None,
        outcome=state.verdict.outcome if state.verdict else None,
        failure=Failure.model_validate(run.failure) if run.failure else None,
    )


def _goal(state: RunState) -> Goal | None:
    return (
        GOALS[state.spec.goal](state.setup, state.baseline.protocol)
        if state.setup and state.baseline
        else None
    )


def _configuration(candidate: Candidate, command: str) -> Configuration:
    return Configuration(engine=candidate.build, knobs=candidate.knobs, command=command)


def _changes(before: Configuration, after: Configuration) -> list[Change]:
    old, new = ({"engine": side.engine, **side.knobs} for side in (before, after))
    return [
        Change(knob=name, before=old.get(name), after=new.get(name))
        for name in old | new
        if old.get(name) != new.get(name)
    ]


def _trial(state: RunState, trial: Tried) -> TrialView:
    view = TrialView(
        number=trial.number, engine=trial.candidate.build, knobs=trial.candidate.knobs, status="running"
    )
    if (result := trial.result) is None:
        return view
    goal, speed = _goal(state), result.reading.speed if result.reading else None
    return view.model_copy(
        update={
            "status": result.status,
            "value": goal.value(speed) if goal and speed else None,
            "reason": result.reason,
            "gates": [result.gate] if result.gate else [],
            "noisy": result.noisy,
            "duration_s": result.duration_s,
        }
    )


def _figures(state: RunState) -> list[Figure]:
    if not (goal := _goal(state)) or not state.baseline:
        return []
    if state.confirmation and state.confirmation.rounds:
        return list(confirmed_figures(goal, state.confirmation.rounds))
    return list(baseline_figures(goal, state.baseline.reading))


def _gates(state: RunState) -> Iterator[GateResult]:
    if state.confirmation and state.confirmation.gate:
        yield state.confirmation.gate
    if state.baseline:
        yield state.baseline.noise_floor.model_copy(update={"gate": "fidelity of stock against itself"})


def _notes(state: RunState) -> Iterator[str]:
    yield from state.setup.notes if state.setup else ()
    if not (baseline := state.baseline):
        return
    slo, rounds = baseline.protocol.slo, state.confirmation.rounds if state.confirmation else []
    if slo.terms and not state.spec.slo:
        yield "No SLO was given, so it was set at eight times stock's latency at no load."
    if state.spec.goal == "latency" and baseline.protocol.recorded_load is None and state.spec.traffic:
        yield "The recorded load is light or unknown, so requests were replayed one at a time."
    samples = [
        s for r in rounds for reading in r.readings.values() for s in reading.samples
    ] or baseline.reading.samples
    for term in slo.terms:
        own = [s.latencies[term.metric] for s in samples if term.percentile]  # type: ignore[index]
        if small := [times.size for times in own if not times.resolves(term.percentile or 0)]:
            yield (
                f"{term.name} was unresolved in {len(small)} of {len(own)} replays, whose samples held at "
                f"most {max(small)}. The slowest request stood in for it there."
            )
    if baseline.noisy:
        yield "The baseline was disturbed by other work on the machine, and is noisy."
    if noisy := sum(r.noisy for r in rounds):
        yield f"{noisy} of the confirmation's {len(rounds)} pairs were disturbed, and are noisy."
