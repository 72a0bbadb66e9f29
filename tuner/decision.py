"""Whether a confirmation proves the finalist better. Anything short of proof keeps the incumbent."""

from collections.abc import Sequence

from profiler.distribution import Distribution
from profiler.sample import Sample
from profiler.slo import Latency, Slo, format_seconds
from tuner.gain import paired_gain
from tuner.records import Arm, Confirmation, Round, Verdict
from tuner.report import Gain, GateResult
from tuner.spec import TuneSpec

_TAIL_METRICS: tuple[Latency, ...] = ("ttft", "tpot", "itl", "e2e")
_TAIL_REQUESTS = 3
_SHORTEST_ANSWERS = 0.9


def decide(confirmation: Confirmation, spec: TuneSpec, slo: Slo) -> Verdict:
    rounds, gate = confirmation.rounds, confirmation.gate
    if gate and gate.verdict != "passed":
        reason = f"The finalist did not pass the fidelity gate on all prompts: {gate.summary}."
        return Verdict(outcome="kept" if gate.verdict == "failed" else "inconclusive", reason=reason)
    if gate is None or len(rounds) < confirmation.pairs:
        done = f"after {len(rounds)} of {confirmation.pairs} pairs"
        return Verdict(
            outcome="inconclusive", reason=f"The confirmation ended {done}: {confirmation.broken_off}"
        )

    incumbent_met = any(r.readings["incumbent"].speed for r in rounds)
    if misses := sum(r.readings["finalist"].speed is None for r in rounds):
        reason = f"The finalist missed the SLO in {misses} of {len(rounds)} launches on held-out traffic"
        if incumbent_met:
            return Verdict(outcome="kept", reason=f"{reason}.")
        return Verdict(outcome="slo_unmet", reason=f"{reason}, and the incumbent in all.")
    if not all(r.readings["incumbent"].settled for r in rounds):
        reason = "The incumbent's capacity was not found in every launch, so any gain could be false."
        return Verdict(outcome="inconclusive", reason=f"{reason} More sessions of traffic would help.")

    gain = gain_over(rounds, "incumbent")
    over_stock = gain_over(rounds, "stock") if "stock" in rounds[0].readings else gain
    if gain is None:
        reason = f"The finalist met the SLO in all {len(rounds)} launches, and the incumbent in none."
        return Verdict(outcome="promoted", reason=reason, gain_over_stock=over_stock)

    proof = f"{gain.estimate:.2f} times the incumbent ({gain.low:.2f} to {gain.high:.2f}, {gain.pairs} pairs)"
    verdict = Verdict(outcome="kept", reason="", gain=gain, gain_over_stock=over_stock)
    if gain.estimate <= 1 + spec.min_gain:
        update = {"reason": f"The finalist measured {proof}, short of the least gain, {spec.min_gain:.0%}."}
    elif gain.low <= 1:
        reason = (
            f"The finalist measured {proof}, which noise could explain. A larger budget narrows the interval."
        )
        update = {"outcome": "inconclusive", "reason": reason}
    elif harm := worse_tail(at_equal_load(rounds), slo, spec.max_tail_growth) or _shorter_answers(
        rounds, spec
    ):
        update = {"reason": f"The finalist measured {proof}, but {harm}."}
    else:
        update = {"outcome": "promoted", "reason": f"On held-out traffic the finalist measured {proof}."}
    return verdict.model_copy(update=update)


def gated(verdict: Verdict, gates: Sequence[GateResult]) -> Verdict:
    if not (blocking := sorted((g for g in gates if g.blocks), key=lambda gate: gate.verdict != "failed")):
        return verdict
    gate = blocking[0]
    outcome, verb = ("kept", "failed") if gate.verdict == "failed" else ("inconclusive", "did not pass")
    reason = f"{verdict.reason} But it {verb} the {gate.gate} gate: {gate.summary}."
    return verdict.model_copy(update={"outcome": outcome, "reason": reason})


def gain_over(rounds: Sequence[Round], arm: Arm, of: Arm = "finalist") -> Gain | None:
    """None where the arm never met the SLO, or its capacity was not found, or `of` ever missed it."""
    readings = [r.readings[arm] for r in rounds]
    speeds = [reading.speed for reading in readings if reading.speed]
    after = [speed for r in rounds if (speed := r.readings[of].speed)]
    if not speeds or len(after) < len(rounds) or not all(reading.settled for reading in readings):
        return None
    # A launch without a figure is credited with the arm's best, so that bad luck makes no gain.
    before = [reading.speed or reading.speed_despite_slo or max(speeds) for reading in readings]
    return paired_gain(before, after)


def at_equal_load(rounds: Sequence[Round]) -> list[tuple[Sample, Sample]]:
    """The incumbent's and the finalist's samples of the same replays."""
    firsts = [(r.readings["incumbent"].samples[0], r.readings["finalist"].samples[0]) for r in rounds]
    return [(before, after) for before, after in firsts if before.asked_load == after.asked_load]


def worse_tail(pairs: Sequence[tuple[Sample, Sample]], slo: Slo, growth: float) -> str | None:
    """A tail that the SLO leaves open, and that grew too much in most pairs and in all of them pooled."""
    for metric in _TAIL_METRICS:
        own = [(before.latencies[metric], after.latencies[metric]) for before, after in pairs]
        pooled = Distribution.pooled(b for b, _ in own), Distribution.pooled(a for _, a in own)
        percent = next(
            (p for p in (99, 95, 90, 75) if all(d.resolves(p, _TAIL_REQUESTS) for d in pooled)), None
        )
        if percent is None or any(t.metric == metric and (t.percentile or 0) >= percent for t in slo.terms):
            continue
        tails = [
            (before.percentile(percent) or 0.0, after.percentile(percent) or 0.0)
            for before, after in (pooled, *own)
        ]
        grew = [after > (1 + growth) * before for before, after in tails]
        if grew[0] and sum(grew[1:]) > len(own) / 2:
            before, after = map(format_seconds, tails[0])
            return f"at the same load its {metric} p{percent} grew from {before} to {after}"
    return None


def _shorter_answers(rounds: Sequence[Round], spec: TuneSpec) -> str | None:
    """Saying less is not being faster."""
    if spec.goal != "latency":
        return None
    before, after = (
        sum(s.output_tokens for s in samples) / sum(s.requests for s in samples)
        for samples in zip(*at_equal_load(rounds), strict=True)
    )
    return (
        f"its answers were {1 - after / before:.0%} shorter" if after < _SHORTEST_ANSWERS * before else None
    )
