"""What a run shows beyond its verdict. All of it rests on short replays, and is an estimate."""

import statistics
from collections.abc import Iterator, Sequence

from profiler.capacity import capacity
from profiler.sample import Sample
from profiler.slo import Slo
from tuner.records import Baseline, Reading, RunState, Tried
from tuner.report import FrontierPoint, Point, WhatIf, Worth

_LOOSER = 1.5
_DAY_S = 86400


def point_of(sample: Sample, slo: Slo) -> Point:
    times = sample.latencies["e2e"].values
    return Point(
        requests_per_s=sample.load,
        tokens_per_s=sample.tokens_per_s,
        request_s=statistics.median(times) if times else None,
        pressure=sample.pressure(slo),
    )


def worth(trials: Sequence[Tried]) -> Iterator[Worth]:
    for trial in trials:
        if (knob := trial.aim.undoes) and (result := trial.result) and (duel := result.duel):
            dropped = result.status == "passed"
            yield Worth(
                knob=knob, ratio=1 / duel.lead, noise=2**0.5 * duel.noise, dropped=dropped, trial=trial.number
            )


def incumbent_points(baseline: Baseline) -> list[Point]:
    return [point_of(sample, baseline.protocol.slo) for sample in baseline.reading.samples]


def frontier(baseline: Baseline, trials: Sequence[Tried]) -> list[FrontierPoint]:
    """Latency is the pressure on the SLO, or a request's time where there is none."""
    slo = baseline.protocol.slo
    own = [(0, point) for point in incumbent_points(baseline)]
    own += [
        (t.number, p) for t in trials if t.result and t.result.status == "passed" for p in t.result.points
    ]
    found: list[FrontierPoint] = []
    served = [(number, point) for number, point in own if point.request_s]
    for number, point in sorted(
        served, key=lambda p: (p[1].pressure if slo.terms else p[1].request_s, -p[1].tokens_per_s)
    ):
        if not found or point.tokens_per_s > found[-1].tokens_per_s:
            found.append(FrontierPoint(trial=number, **dict(point)))
    return found


def what_if(state: RunState, baseline: Baseline) -> Iterator[WhatIf]:
    if state.spec.goal != "latency" and (
        looser := _looser_slo(_winners_readings(state, baseline), baseline.protocol.slo)
    ):
        yield looser
    leader = state.leader()
    best = (leader.result.score if leader and leader.result else None) or 1.0
    ahead = [
        (r.score / best, t.number, r)
        for t in state.trials
        if (r := t.result) and r.score and r.score > best * (1 + state.spec.min_gain)
    ]
    ahead.sort(key=lambda own: -own[0])
    if lossy := next((own for own in ahead if own[2].status == "gate_failed"), None):
        ratio, number, result = lossy
        found = f" ({result.gate.summary})" if result.gate else ""
        yield WhatIf(change=f"a quality limit that lets trial {number} pass{found}", ratio=ratio)
    if bursty := next((own for own in ahead if own[2].worse_tail), None):
        ratio, number, result = bursty
        yield WhatIf(
            change=f"an SLO term that allows trial {number} its tail ({result.worse_tail})", ratio=ratio
        )


def payback_days(state: RunState, baseline: Baseline) -> float | None:
    verdict = state.verdict
    won = verdict.gain if verdict and verdict.outcome in ("promoted", "recommended") else None
    busy = _busy(state, baseline, baseline.reading.speed)
    return state.row.spent_s / (_DAY_S * busy * (1 - 1 / won.estimate)) if won and busy else None


def stock_dollars_per_day(state: RunState) -> float | None:
    if not (state.setup and state.baseline and (price := state.setup.price_per_hour)):
        return None
    rounds = state.confirmation.rounds if state.confirmation else []
    is_stock = state.setup.incumbent == state.setup.stock.candidate
    readings = [state.baseline.reading] if is_stock else [r.readings["stock"] for r in rounds]
    speeds = [reading.speed for reading in readings if reading.speed]
    busy = _busy(state, state.baseline, statistics.geometric_mean(speeds) if speeds else None)
    return 24 * price * busy if busy else None


def _busy(state: RunState, baseline: Baseline, speed: float | None) -> float | None:
    """How many devices of this speed the recorded load keeps busy."""
    demand = baseline.demand
    if not (speed and demand.requests_per_s and state.spec.traffic and state.setup):
        return None
    if state.spec.goal == "latency":
        return min(1.0, demand.requests_per_s / speed)
    return demand.requests_per_s * demand.output_tokens / (speed * state.setup.target.device.count)


def _winners_readings(state: RunState, baseline: Baseline) -> list[Reading]:
    rounds = state.confirmation.rounds if state.confirmation else []
    has_won = state.verdict and state.verdict.outcome in ("promoted", "recommended")
    return [r.readings["finalist" if has_won else "incumbent"] for r in rounds] or [baseline.reading]


def _looser_slo(readings: Sequence[Reading], slo: Slo) -> WhatIf | None:
    terms = (t.model_copy(update={"limit": _LOOSER * t.limit}) if t.percentile else t for t in slo.terms)
    looser = Slo(terms=tuple(terms))
    pairs = [(capacity(own.samples, slo), capacity(own.samples, looser)) for own in readings]
    ratios = [
        after.tokens_per_s / now.tokens_per_s
        for now, after in pairs
        if now.tokens_per_s and after.tokens_per_s
    ]
    if not ratios:
        return None
    return WhatIf(
        change=f"latency limits {_LOOSER:g} times as long",
        ratio=max(1.0, statistics.geometric_mean(ratios)),
        at_least=not all(after.settled for _, after in pairs),
    )
