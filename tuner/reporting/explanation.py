"""What a run shows beyond its verdict. All of it rests on short replays, and is an estimate."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from deployer.retention import DAY_S
from profiler.capacity import capacity
from profiler.sample import Sample
from profiler.slo import Slo
from tuner.gates.limits import TASK_LEVEL, Limits
from tuner.measure.decision import samples_of
from tuner.measure.points import point_of
from tuner.reporting.differences import flag_of
from tuner.schemas.report import FrontierPoint, GateResult, Point, WhatIf, Worth
from tuner.schemas.run_state import Baseline, RunState, TrialRecord

_LOOSER = 1.5
_RESOLVED_SIGMAS = 2
_PRECISE = 0.05
"""A ratio this precise is worth showing even where it cannot be told from 1."""
_ROOM = 1.5


@dataclass(frozen=True)
class Blocked:
    """A trial that was faster than the leader, and fell to a limit alone."""

    trial: int
    ratio: float
    """Over the leader."""
    limit: str
    why: str
    option: str | None


def worth(trials: Sequence[TrialRecord]) -> Iterator[Worth]:
    for trial in trials:
        if (knob := trial.aim.undoes) and (result := trial.result) and (duel := result.duel):
            is_clear = abs(math.log(duel.lead)) > _RESOLVED_SIGMAS * duel.ratio_noise
            if duel.resolved and (is_clear or duel.ratio_noise <= _PRECISE):
                dropped = result.status == "passed"
                yield Worth(
                    knob=knob,
                    flag=flag_of(trial.candidate, knob),
                    ratio=1 / duel.lead,
                    noise=duel.ratio_noise,
                    dropped=dropped,
                    trial=trial.number,
                )


def incumbent_points(baseline: Baseline) -> list[Point]:
    return [point_of(sample, baseline.protocol.slo) for sample in baseline.reading.samples]


def frontier(baseline: Baseline, trials: Sequence[TrialRecord]) -> list[FrontierPoint]:
    """Latency is the pressure on the SLO, or a request's time where there is none."""
    slo = baseline.protocol.slo
    points = [(0, point) for point in incumbent_points(baseline)]
    points += [
        (t.number, p) for t in trials if t.result and t.result.status == "passed" for p in t.result.points
    ]
    found: list[FrontierPoint] = []
    served = [(number, point) for number, point in points if point.request_s]
    for number, point in sorted(
        served, key=lambda p: (p[1].pressure if slo.terms else p[1].request_s, -p[1].tokens_per_s)
    ):
        if not found or point.tokens_per_s > found[-1].tokens_per_s:
            found.append(FrontierPoint(trial=number, **dict(point)))
    return found


def what_if(state: RunState, baseline: Baseline) -> Iterator[WhatIf]:
    if state.spec.goal != "latency":
        looser = _looser_slo(_winners_samples(state, baseline), baseline.protocol.slo)
        if looser and looser.ratio > 1 + state.spec.min_gain:
            yield looser
    fastest = {
        blocked.limit: blocked for blocked in sorted(_blocked(state), key=lambda blocked: blocked.ratio)
    }
    for blocked in fastest.values():
        change = f"{blocked.limit} that lets trial {blocked.trial} pass ({blocked.why})"
        yield WhatIf(change=change, ratio=blocked.ratio, option=blocked.option)


def fastest_blocked(state: RunState) -> Blocked | None:
    return max(_blocked(state), key=lambda blocked: blocked.ratio, default=None)


def _blocked(state: RunState) -> Iterator[Blocked]:
    leader = state.leader()
    best = (leader.result.score if leader and leader.result else None) or 1.0
    for trial in state.trials:
        result = trial.result
        if not (result and result.score and result.duel and result.duel.resolved):
            continue
        ratio = result.score / best
        if ratio <= 1 + max(state.spec.min_gain, result.duel.ratio_noise):
            continue
        if result.worse_tail:
            yield Blocked(trial.number, ratio, "a limit on stalls", result.worse_tail, result.allowed_by)
        elif result.status == "gate_failed" and result.gate:
            option = _quality_option(result.gate, state)
            yield Blocked(trial.number, ratio, "a quality limit", result.gate.summary, option)


def _quality_option(gate: GateResult, state: RunState) -> str | None:
    divergence, agreement = gate.evidence.get("mean_kl"), gate.evidence.get("agreement")
    limits, options = Limits.of(state.spec), []
    if not limits.relies_on_task and TASK_LEVEL.admits(gate):
        return "--quality task" if state.spec.evaluation else "--quality task --eval FILE"
    if divergence and _ROOM * divergence > limits.max_kl:
        options.append(f"--max-kl {_ROOM * divergence:.2g}")
    if agreement and (least := max(0.0, 1 - _ROOM * (1 - agreement))) < limits.min_agreement:
        options.append(f"--min-agreement {least:.2f}")
    return " ".join(options) or None


def payback_days(state: RunState, baseline: Baseline) -> float | None:
    verdict = state.verdict
    won = verdict.gain if verdict and verdict.outcome in ("promoted", "recommended") else None
    busy = _busy(state, baseline, baseline.reading.speed)
    return state.row.spent_s / (DAY_S * busy * (1 - 1 / won.estimate)) if won and busy else None


def stock_replicas(state: RunState) -> float | None:
    """How many of them the recorded load keeps busy."""
    if not (state.setup and state.baseline):
        return None
    rounds = state.confirmation.rounds if state.confirmation else []
    is_stock = state.setup.incumbent == state.setup.stock.candidate
    readings = (
        [state.baseline.reading]
        if is_stock
        else [r.readings["stock"] for r in rounds if "stock" in r.readings]
    )
    speeds = [reading.speed for reading in readings if reading.speed]
    return _busy(state, state.baseline, statistics.geometric_mean(speeds) if speeds else None)


def _busy(state: RunState, baseline: Baseline, speed: float | None) -> float | None:
    """How many devices of this speed the recorded load keeps busy."""
    demand = baseline.demand
    if not (speed and demand.requests_per_s and state.spec.traffic and state.setup):
        return None
    if state.spec.goal == "latency":
        return min(1.0, demand.requests_per_s / speed)
    return demand.requests_per_s * demand.output_tokens / (speed * state.setup.target.device.count)


def _winners_samples(state: RunState, baseline: Baseline) -> list[Sample]:
    rounds = state.confirmation.rounds if state.confirmation else []
    has_won = state.verdict and state.verdict.outcome in ("promoted", "recommended")
    return samples_of(rounds, "finalist" if has_won else "incumbent") or baseline.reading.samples


def _looser_slo(samples: Sequence[Sample], slo: Slo) -> WhatIf | None:
    """Only from replays that the looser limits admit, and never from a line drawn beyond them."""
    terms = (t.model_copy(update={"limit": _LOOSER * t.limit}) if t.percentile else t for t in slo.terms)
    looser = Slo(terms=tuple(terms))
    now, after = capacity(samples, slo), capacity(samples, looser)
    if not (now.tokens_per_s and after.tokens_per_s):
        return None
    has_edge = any(sample.pressure(looser) > 1 for sample in samples)
    shown = max(sample.tokens_per_s for sample in samples if sample.pressure(looser) <= 1)
    return WhatIf(
        change=f"latency limits {_LOOSER:g} times as long",
        ratio=(after.tokens_per_s if has_edge else shown) / now.tokens_per_s,
        at_least=not has_edge,
    )
