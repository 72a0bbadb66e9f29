"""Whether a confirmation proves the finalist better. Anything short of proof keeps the incumbent.

The test is sequential. Its error rate is shared out beforehand: most of it goes to the end, and
the rest to the looks after each pair, so that it holds however many of those there are.
"""

import math
from collections.abc import Sequence

from profiler.sample import IMPLIED_ERROR_RATE, Sample
from profiler.slo import Slo
from tuner.measure.gain import Pair, paired_gain
from tuner.measure.tails import worst_stall
from tuner.schemas.report import Cause, Gain, GateResult
from tuner.schemas.run_state import Arm, Confirmation, Round, Verdict
from tuner.schemas.spec import TuneSpec

FEWEST_PAIRS, MOST_PAIRS = 2, 50
ERROR_RATE = 0.01
_UNATTENDED_ERROR_RATE = 0.001
"""So that 365 nightly runs which find nothing better are expected to change an endpoint less than once."""
_EARLY_SHARE, _FINAL_SHARE = 0.15, 0.6
"""There may be two final looks, one after extra time. They share most of their data, and so most errors."""
_NARROW, _NARROW_SHARE = 1.10, 0.25
"""Bounds are narrow within this factor of the estimate, or within this share of a large gain's logarithm."""
_SHORTEST_ANSWERS = 0.9


def error_rate_for(cause: Cause) -> float:
    return ERROR_RATE if cause == "request" else _UNATTENDED_ERROR_RATE


def is_clear(confirmation: Confirmation, spec: TuneSpec) -> bool:
    """Whether it may end early: on a win with narrow bounds, or where no gain worth having is left."""
    rounds = confirmation.rounds
    if len(rounds) < FEWEST_PAIRS:
        return False
    if not any(r.readings["incumbent"].speed for r in rounds) or _misses(rounds):
        return len(rounds) > FEWEST_PAIRS
    gain = gain_over(rounds, "incumbent", error_rate=_early_error_rate(confirmation))
    usual = gain_over(rounds, "incumbent")
    if gain is None or usual is None:
        return False
    is_narrow = gain.high <= max(_NARROW, gain.estimate**_NARROW_SHARE) * gain.estimate
    is_win = gain.low > 1 and gain.estimate > 1 + spec.min_gain and is_narrow
    return is_win or usual.high <= 1 + spec.min_gain


def decide(confirmation: Confirmation, spec: TuneSpec, slo: Slo) -> Verdict:
    rounds, gate = confirmation.rounds, confirmation.gate
    if gate and gate.verdict != "passed":
        reason = f"The finalist did not pass the fidelity gate on all prompts: {gate.summary}."
        return Verdict(outcome="kept" if gate.verdict == "failed" else "inconclusive", reason=reason)
    if gate is None or confirmation.broken_off or len(rounds) < FEWEST_PAIRS:
        reason = f"The confirmation ended after {len(rounds)} pairs: {confirmation.broken_off}"
        return Verdict(outcome="inconclusive", reason=reason)

    incumbent_met = any(r.readings["incumbent"].speed for r in rounds)
    if is_unmeasured(rounds, "finalist") or (not incumbent_met and is_unmeasured(rounds, "incumbent")):
        reason = "The load generator could not keep up with the engine, so a launch has no figure."
        return Verdict(outcome="inconclusive", reason=f"{reason} Give the worker more cores.")
    if misses := _misses(rounds) or (0 if ever_met(rounds, slo) else len(rounds)):
        reason = f"The finalist missed the SLO in {misses} of {len(rounds)} launches on held-out traffic"
        if incumbent_met:
            return Verdict(outcome="kept", reason=f"{reason}.")
        return Verdict(outcome="slo_unmet", reason=f"{reason}, and the incumbent in all.")

    gain = gain_over(rounds, "incumbent", error_rate=error_rate_now(confirmation))
    has_stock = any("stock" in r.readings for r in rounds)
    over_stock = gain_over(rounds, "stock") if has_stock or confirmation.skips_stock else gain
    if not incumbent_met:
        reason = f"The finalist met the SLO in all {len(rounds)} launches, and the incumbent in none."
        return Verdict(outcome="promoted", reason=reason, gain_over_stock=over_stock)
    if gain is None:
        reason = "The incumbent's capacity was found in fewer than two launches, so any gain could be false."
        return Verdict(outcome="inconclusive", reason=f"{reason} More sessions of traffic would help.")

    proof = f"{gain.estimate:.2f} times the incumbent ({gain.low:.2f} to {gain.high:.2f}, {gain.pairs} pairs)"
    verdict = Verdict(outcome="kept", reason="", gain=gain, gain_over_stock=over_stock)
    update: dict[str, str | None]
    if gain.estimate <= 1 + spec.min_gain:
        update = {"reason": f"The finalist measured {proof}, short of the least gain, {spec.min_gain:.0%}."}
    elif gain.low <= 1:
        update = {
            "outcome": "inconclusive",
            "reason": f"The finalist measured {proof}, which noise could explain.",
        }
    elif stall := worst_stall(at_equal_load(rounds), slo, spec.max_tail_growth):
        update = {"reason": f"The finalist measured {proof}, but {stall}.", "allowed_by": stall.option}
    elif harm := more_failures(rounds, slo) or shorter_answers(rounds, spec):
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


def gain_over(
    rounds: Sequence[Round], arm: Arm, of: Arm = "finalist", error_rate: float = ERROR_RATE
) -> Gain | None:
    """None where the arm never met the SLO, or `of` ever missed it, or too few pairs are left."""
    counted = counted_rounds(rounds, arm, of)
    speeds = [speed for r in counted if (speed := r.readings[arm].speed)]
    if not speeds or len(counted) < FEWEST_PAIRS:
        return None
    pairs = []
    for played in counted:
        before, after = played.readings[arm], played.readings[of]
        if after.speed is None:
            return None
        # A launch without a figure is credited with the arm's best, so that bad luck makes no gain.
        ratio = math.log(after.speed / (before.speed or before.speed_despite_slo or max(speeds)))
        # Stretches that differ in number cannot be paired, and the launch then counts as one.
        paired = zip(before.deviations, after.deviations, strict=False)
        deviations = (
            [new - old for old, new in paired] if len(before.deviations) == len(after.deviations) else []
        )
        are_apart = before.has_own_slope or after.has_own_slope
        reach = math.hypot(before.reach, after.reach) if are_apart else after.reach - before.reach
        pairs.append(Pair(ratio, deviations, played.launch_noise, reach))
    return paired_gain(pairs, error_rate)


def counted_rounds(rounds: Sequence[Round], arm: Arm, of: Arm = "finalist") -> list[Round]:
    """Those that both played, and in which the arm to beat has a figure that is no mere lower bound."""
    return [r for r in rounds if r.readings.keys() >= {arm, of} and r.readings[arm].settled]


def at_equal_load(rounds: Sequence[Round]) -> list[tuple[Sample, Sample]]:
    """The incumbent's and the finalist's samples of the same replays."""
    pairs = [(r.opening["incumbent"], r.opening["finalist"]) for r in rounds if r.opening]
    pairs += [(r.readings["incumbent"].samples[0], r.readings["finalist"].samples[0]) for r in rounds]
    return [(before, after) for before, after in pairs if before.asked_load == after.asked_load]


def samples_of(rounds: Sequence[Round], arm: Arm) -> list[Sample]:
    openings = [r.opening[arm] for r in rounds if arm in r.opening]
    return openings + [sample for r in rounds if arm in r.readings for sample in r.readings[arm].samples]


def error_rate_now(confirmation: Confirmation) -> float:
    """Of the look at which it ended."""
    if confirmation.ended_early:
        return _early_error_rate(confirmation)
    return _FINAL_SHARE * confirmation.error_rate


def _early_error_rate(confirmation: Confirmation) -> float:
    """The shares 1/2, 1/6, 1/12 and so on add up to one."""
    look = max(1, len(confirmation.rounds) - FEWEST_PAIRS + 1)
    return _EARLY_SHARE * confirmation.error_rate / (look * (look + 1))


def _misses(rounds: Sequence[Round]) -> int:
    return sum(r.readings["finalist"].speed is None for r in rounds)


def is_unmeasured(rounds: Sequence[Round], arm: Arm) -> bool:
    """Whether a launch lacks a figure by the instrument's fault, rather than for missing the SLO."""
    readings = (r.readings[arm] for r in rounds if r.readings[arm].speed is None)
    return any(all(sample.outran_the_client for sample in reading.samples) for reading in readings)


def ever_met(rounds: Sequence[Round], slo: Slo) -> bool:
    """A capacity may be carried down from a replay just past the edge, but an edge has to exist."""
    return any(sample.pressure(slo) <= 1 for sample in samples_of(rounds, "finalist"))


def more_failures(rounds: Sequence[Round], slo: Slo) -> str | None:
    limit = next((term for term in slo.terms if term.metric == "error_rate"), IMPLIED_ERROR_RATE).limit
    before, after = (
        sum(sample.failed for sample in samples) / max(1, sum(sample.requests for sample in samples))
        for samples in (samples_of(rounds, "incumbent"), samples_of(rounds, "finalist"))
    )
    return f"{after:.1%} of its requests failed" if after > max(limit, before) else None


def shorter_answers(rounds: Sequence[Round], spec: TuneSpec) -> str | None:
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
