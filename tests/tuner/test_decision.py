import asyncio
import math
import random

import pytest
from scipy import stats

from profiler.slo import Slo
from tests.support.builders import make_sample
from tuner.decision import decide, gain_over
from tuner.gain import paired_gain
from tuner.goals import Latency
from tuner.records import Confirmation, Protocol, Reading, Round
from tuner.report import GateResult
from tuner.spec import TuneSpec

SPEC = TuneSpec(name="chat", model="m", objective="throughput")
SLO = Slo.parse({"ttft_p99": "1s"})
SAMPLE = make_sample(requests=20)
STEADY = [10, 10.2, 9.9, 10.1, 10]
FASTER = [15, 15.1, 15, 14.8, 15.2]


def verdict(before, after, *, gate="passed", spec=SPEC, finalist=SAMPLE, settled=True, pairs=None):
    rounds = [
        Round(
            readings={
                "incumbent": Reading(samples=[SAMPLE], speed=old, settled=settled),
                "finalist": Reading(samples=[finalist], speed=new),
            },
            window_s=1,
            duration_s=1,
        )
        for old, new in zip(before, after, strict=True)
    ]
    result = GateResult(gate="fidelity", verdict=gate, summary="so")
    return decide(Confirmation(finalist=1, pairs=pairs or len(rounds), rounds=rounds, gate=result), spec, SLO)


def test_the_bounds_are_one_sided_t_bounds_on_log_ratios():
    ratios = [math.log(new / old) for old, new in zip(STEADY, FASTER, strict=True)]
    low = stats.ttest_1samp(ratios, 0, alternative="greater").confidence_interval(0.99).low
    gain = paired_gain(STEADY, FASTER)
    assert gain.low == pytest.approx(math.exp(low))
    assert gain.low * gain.high == pytest.approx(gain.estimate**2)


def test_a_clear_gain_is_promoted():
    found = verdict(STEADY, FASTER)
    assert (found.outcome, found.gain.estimate) == ("promoted", pytest.approx(1.496, abs=0.001))


@pytest.mark.parametrize("pairs", [3, 5])
def test_equals_are_promoted_at_most_once_in_a_hundred(pairs):
    rng, runs = random.Random(1), 2000

    def launches():
        return [rng.lognormvariate(0, 0.1) for _ in range(pairs)]

    promoted = sum(verdict(launches(), launches()).outcome == "promoted" for _ in range(runs))
    assert stats.binomtest(promoted, runs, 0.01, alternative="greater").pvalue > 0.01


@pytest.mark.parametrize(
    ("changes", "outcome", "reason"),
    [
        ({"after": [1.02 * speed for speed in STEADY]}, "kept", "short of the least gain"),
        ({"after": [15, 9, 16, 10, 14]}, "inconclusive", "noise could explain"),
        ({"after": [15, 15, None, 15, 15]}, "kept", "missed the SLO in 1 of 5"),
        ({"before": [None] * 5, "after": [None] * 5}, "slo_unmet", "the incumbent in all"),
        ({"gate": "failed"}, "kept", "fidelity gate"),
        ({"gate": "inconclusive"}, "inconclusive", "fidelity gate"),
        ({"pairs": 6}, "inconclusive", "after 5 of 6 pairs"),
        ({"settled": False}, "inconclusive", "capacity was not found"),
        ({"finalist": make_sample(requests=20, itl=0.2)}, "kept", "itl p95 grew from 100 ms to 200 ms"),
    ],
)
def test_anything_short_of_proof_keeps_the_incumbent(changes, outcome, reason):
    found = verdict(**{"before": STEADY, "after": FASTER} | changes)
    assert found.outcome == outcome
    assert reason in found.reason


def test_a_tail_that_the_slo_bounds_may_grow():
    assert verdict(STEADY, FASTER, finalist=make_sample(requests=20, ttft=0.9)).outcome == "promoted"


def test_meeting_the_slo_is_the_win_where_the_incumbent_never_does():
    found = verdict([None] * 5, FASTER)
    assert (found.outcome, found.gain) == ("promoted", None)


def test_an_unlucky_launch_of_the_incumbent_makes_no_gain():
    assert verdict([10, None, None, None, 10], [10] * 5).outcome == "kept"


def test_a_slow_incumbent_is_compared_on_its_own_sessions_though_it_missed_the_slo():
    goal = Latency(None, Protocol(slo=SLO, unloaded_s=1, drain_s=1, recorded_load=None))

    def reading(seconds, ttft=0.5):
        sample = make_sample(requests=20, ttft=ttft, e2e=seconds)
        return asyncio.run(goal.complete(None, sample, 1))

    before = [reading(4), reading(16, ttft=2), reading(8)]
    rounds = [
        Round(readings={"incumbent": old, "finalist": reading(seconds)}, window_s=1, duration_s=1)
        for old, seconds in zip(before, (2, 8, 4), strict=True)
    ]
    gain = gain_over(rounds, "incumbent")
    assert before[1].speed is None
    assert (gain.low, gain.high) == pytest.approx((2, 2))


def test_shorter_answers_are_not_lower_latency():
    spec = SPEC.model_copy(update={"objective": "latency"})
    found = verdict(STEADY, FASTER, spec=spec, finalist=make_sample(requests=20, output_tokens=120))
    assert (found.outcome, "40% shorter" in found.reason) == ("kept", True)
