from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from profiler.slo import Slo
from tests.support.builders import make_sample
from tests.support.searches import DEMAND, STOCK, TARGET
from tuner import explanation
from tuner.records import Reading, TrialResult, Tried, Verdict
from tuner.report import Gain, GateResult, Point
from tuner.spec import TuneSpec

READING = Reading(samples=[make_sample(1, ttft=0.5), make_sample(3, ttft=2.0)], speed=20, load=2)
BASELINE = SimpleNamespace(
    protocol=SimpleNamespace(slo=Slo.parse({"ttft_p90": "1s"})),
    reading=READING,
    demand=DEMAND.model_copy(update={"requests_per_s": 0.1}),
)


def state_of(trials=(), outcome="kept"):
    return SimpleNamespace(
        spec=TuneSpec(name="chat", model="m", traffic="t"),
        setup=SimpleNamespace(target=TARGET),
        row=SimpleNamespace(spent_s=4320),
        trials=trials,
        confirmation=None,
        leader=lambda: None,
        verdict=Verdict(outcome=outcome, reason="", gain=Gain(estimate=2, low=1.5, high=3, pairs=5)),
    )


@given(st.lists(st.tuples(st.floats(1, 100), st.floats(0.1, 4)), max_size=20))
def test_the_frontier_rises_and_covers_every_sound_replay(replays):
    points = [Point(requests_per_s=1, tokens_per_s=t, request_s=1, pressure=p) for t, p in replays]
    best = Point(requests_per_s=1, tokens_per_s=1000, request_s=1, pressure=0.01)
    trials = [
        Tried(1, STOCK, TrialResult(status="passed", points=points)),
        Tried(2, STOCK, TrialResult(status="gate_failed", points=[best])),
    ]
    found = explanation.frontier(BASELINE, trials)
    assert 2 not in {point.trial for point in found}
    assert [p.tokens_per_s for p in found] == sorted({p.tokens_per_s for p in found})
    assert all(
        any(f.tokens_per_s >= p.tokens_per_s and f.pressure <= p.pressure for f in found) for p in points
    )


def test_looser_limits_are_priced_from_what_was_measured():
    gate = GateResult(gate="fidelity", verdict="failed", summary="mean KL 0.03")
    trials = [Tried(3, STOCK, TrialResult(status="gate_failed", score=1.4, gate=gate))]
    slo, quality = explanation.what_if(state_of(trials), BASELINE)
    assert (slo.ratio, slo.at_least) == (pytest.approx(25.85 / 20, abs=0.001), False)
    assert quality.ratio == 1.4 and "trial 3" in quality.change and "0.03" in quality.change


def test_a_run_is_paid_for_by_the_device_time_that_its_winner_saves():
    # Half of a device is busy, and the winner saves half of that: six hours a day.
    assert explanation.payback_days(state_of(outcome="promoted"), BASELINE) == pytest.approx(0.2)
    assert explanation.payback_days(state_of(), BASELINE) is None
