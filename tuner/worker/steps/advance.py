"""Deciding what a run does next, from nothing but what is stored."""

import statistics
import time
from typing import cast

from sqlalchemy.orm import Session

from profiler.slo import format_seconds
from store.jobs import enqueue
from store.states import ENDED, JobKind
from store.tables import Run
from tuner.endpoints.run_events import add_event
from tuner.measure.budget import AUTO_TRIALS, heats_to_play
from tuner.measure.decision import MOST_PAIRS, decide, error_rate_for, gated
from tuner.reporting.explanation import fastest_blocked
from tuner.reporting.gain_history import met_stock_since
from tuner.reporting.run_summary import trial_row
from tuner.schemas.report import Cause
from tuner.schemas.run_state import CONFIRMATION, VERDICT, Confirmation, TrialRecord, Verdict
from tuner.schemas.steps import STEPS
from tuner.schemas.workers import NEEDS
from tuner.worker.job import JobContext
from tuner.worker.steps import upgrade
from tuner.worker.steps.survey import is_choosing

_PAIRS_AGAINST_STOCK = 3
_CHART_EVERY_S = 7 * 86400


async def advance(job: JobContext) -> None:
    state = job.state
    running = sum(trial.result is None for trial in state.trials)
    searching = state.baseline and not state.confirmation and not state.verdict and not state.upgrade
    free = job.groups() - running if searching else 0
    proposal = _propose(job) if free > 0 else None  # Proposing takes its time, so not inside the transaction.
    with job.finish() as (session, run):
        if run.phase in ENDED:
            return
        if state.setup is None:
            _start(session, run, JobKind.PREPARE)
        elif state.upgrade and (state.baseline or state.verdict):
            if kind := upgrade.next_job(job, session, run):
                _start(session, run, kind)
        elif state.verdict:
            _start(session, run, JobKind.DEPLOY)
        elif state.baseline is None:
            _start(session, run, JobKind.BASELINE)
        elif state.confirmation:
            if state.confirmation.ended:
                _after_confirmation(job, session, run, state.confirmation)
        elif is_choosing(job, session, run):
            return
        elif proposal:
            _start_trial(job, session, run, proposal, and_another=free > 1)
        elif not running:
            _end_search(job, session, run)


def _propose(job: JobContext) -> TrialRecord | None:
    if job.baseline.noise_floor.verdict != "passed":
        return None
    trials, schedule = job.state.trials, job.baseline.schedule
    search_s = job.clock.left_s() - job.schedule.confirm_s
    heats = heats_to_play(job.spec, job.baseline.protocol, job.schedule, trials, search_s)
    if heats and (found := job.search(heats_only=True).ask(heats)):
        return found
    usual_s = statistics.fmean([schedule.trial_s, *(t.result.duration_s for t in trials if t.result)])
    left = schedule.groups * max(1, int(search_s / usual_s)) if search_s >= schedule.trial_s else 0
    if job.clock.is_auto:
        left = max(left, AUTO_TRIALS - len(trials))
    if job.spec.max_trials is not None:
        left = min(left, job.spec.max_trials - len(trials))
    return job.search().ask(left)


def _start(session: Session, run: Run, kind: JobKind, subject: str = "") -> None:
    phase = STEPS[kind].phase
    if phase and run.phase != phase:
        run.phase, run.activity = phase, "waiting for a worker"
    enqueue(session, run.id, kind, subject)


def _start_trial(
    job: JobContext, session: Session, run: Run, trial: TrialRecord, *, and_another: bool
) -> None:
    job.clock.make_room(run, job.schedule.trial_s + job.schedule.confirm_s)
    session.add(trial_row(run, job.goal, trial))
    _start(session, run, JobKind.TRIAL, str(trial.number))
    if and_another:
        enqueue(session, run.id, JobKind.ADVANCE, job.lease.job_id)


def _end_search(job: JobContext, session: Session, run: Run) -> None:
    leader, baseline = job.state.leader(), job.baseline
    is_stock, skips_stock = job.setup.incumbent == job.setup.stock.candidate, _skips_stock(job, session, run)
    job.clock.make_room(run, job.schedule.confirm_s)
    if leader is None or leader.result is None or leader.result.status != "passed" or job.has_slight_leader:
        if job.state.trials and baseline.reading.speed and not (is_stock or skips_stock):
            CONFIRMATION.set(run, Confirmation(finalist=None, pairs=_PAIRS_AGAINST_STOCK))
            add_event(
                session, run, "No trial is ahead. The incumbent meets stock, to show what it still gains."
            )
            _start(session, run, JobKind.CONFIRM)
        else:
            _conclude(job, session, run, _without_finalist(job))
        return
    gate = leader.result.gate
    is_whole = gate is not None and gate.evidence.get("prompts") == len(job.reference())
    confirmation = Confirmation(
        finalist=leader.number,
        pairs=job.spec.pairs or MOST_PAIRS,
        error_rate=error_rate_for(cast(Cause, run.cause)),
        gate=gate if is_whole else None,
        skips_stock=skips_stock and not is_stock,
    )
    CONFIRMATION.set(run, confirmation)
    NEEDS.update(run, occupancy=max(NEEDS.of(run).occupancy, job.setup.occupancy(leader.candidate)))
    add_event(
        session, run, f"Trial {leader.number} is the finalist, and meets the incumbent on held-out traffic."
    )
    _start(session, run, JobKind.CONFIRM)


def _skips_stock(job: JobContext, session: Session, run: Run) -> bool:
    """Stock's figure decides nothing, and where launches are slow the chart does with one a week."""
    if run.cause != "schedule" or not job.schedule.has_slow_launches:
        return False
    return met_stock_since(session, run.endpoint, job.setup.incumbent, time.time() - _CHART_EVERY_S)


def _after_confirmation(job: JobContext, session: Session, run: Run, confirmation: Confirmation) -> None:
    if confirmation.finalist is None:
        _conclude(job, session, run, _without_finalist(job))
        return
    verdict = decide(confirmation, job.spec, job.baseline.protocol.slo)
    if verdict.outcome == "promoted" and confirmation.full_gates is None:
        _start(session, run, JobKind.GATES)
    else:
        _conclude(job, session, run, gated(verdict, confirmation.full_gates or []))


def _without_finalist(job: JobContext) -> Verdict:
    baseline, tried = job.baseline, len(job.state.trials)
    if baseline.noise_floor.verdict != "passed":
        reason = f"Stock differs from itself, so no candidate can be judged: {baseline.noise_floor.summary}."
        return Verdict(outcome="inconclusive", reason=reason)
    if (
        not tried
        and job.spec.max_trials != 0
        and job.clock.left_s() - job.schedule.confirm_s < job.schedule.trial_s
    ):
        needed = (
            job.state.row.spent_s + baseline.schedule.deciding_s + AUTO_TRIALS * baseline.schedule.trial_s
        )
        reason = f"The budget holds no trial and its confirmation. Ten need about {format_seconds(needed)}."
        return Verdict(outcome="inconclusive", reason=reason)
    if baseline.reading.speed is None:
        return Verdict(
            outcome="slo_unmet", reason=f"Neither the incumbent nor any of {tried} candidates met the SLO."
        )
    if blocked := fastest_blocked(job.state):
        reason = f"Trial {blocked.trial} measured {blocked.ratio:.2f} times the incumbent, but {blocked.why}."
        return Verdict(
            outcome="kept",
            reason=f"{reason} No other of {tried} candidates was better.",
            allowed_by=blocked.option,
        )
    if (leader := job.state.leader()) and leader.result and job.has_slight_leader:
        reason = (
            f"The best of {tried} candidates, trial {leader.number}, measured {leader.result.score:.2f} "
            "times the incumbent, which noise could explain. This budget can prove an estimated "
            f"{job.provable_gain:.2f} times or more, and a larger one less."
        )
        return Verdict(outcome="kept", reason=reason)
    if not tried:
        return Verdict(outcome="kept", reason="No candidate was tried.")
    return Verdict(
        outcome="kept", reason=f"None of {tried} candidates beat the incumbent and passed the gate."
    )


def _conclude(job: JobContext, session: Session, run: Run, verdict: Verdict) -> None:
    if verdict.outcome == "promoted" and job.spec.policy != "automatic":
        verdict = verdict.model_copy(update={"outcome": "recommended"})
    VERDICT.set(run, verdict)
    add_event(session, run, verdict.reason)
    _start(session, run, JobKind.DEPLOY)
