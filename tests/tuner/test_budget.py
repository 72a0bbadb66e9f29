import pytest
from hypothesis import given
from hypothesis import strategies as st

from profiler.slo import Slo
from tests.support.builders import make_sample
from tuner.budget import Costs, make_schedule, next_window_s, provable_gain
from tuner.records import Protocol, Reading, Round
from tuner.spec import TuneSpec

SPEC = TuneSpec(name="chat", model="m", budget=1200)
PROTOCOL = Protocol(slo=Slo(), unloaded_s=0.5, drain_s=10, recorded_load=None)


def costs(launch_s=2.0):
    return Costs(launch_s=launch_s, overhead_s=5, gate_s=20, windows_per_launch=2, arms=2)


@given(st.floats(0.5, 100))
def test_slow_launches_cost_pairs_but_never_below_three(launch_s):
    schedule = make_schedule(SPEC, PROTOCOL, costs(launch_s), left_s=1000)
    assert 3 <= schedule.pairs <= 5
    assert schedule.pairs == 3 or schedule.confirm_s <= 800
    assert launch_s > 40 or schedule.pairs == 5


def test_the_users_pairs_and_window_stand():
    schedule = make_schedule(SPEC.model_copy(update={"pairs": 9, "window": 7}), PROTOCOL, costs(60), 100)
    assert (schedule.pairs, schedule.search_window_s, schedule.confirm_window_s) == (9, 7, 7)


def test_windows_shrink_so_that_the_last_pair_ends_on_time():
    schedule = make_schedule(SPEC, PROTOCOL, costs(), left_s=1000)
    reading = Reading(samples=[make_sample(window_s=20)] * 3, speed=1)
    slow = Round(readings={"incumbent": reading, "finalist": reading}, window_s=20, duration_s=150)
    assert next_window_s(SPEC, PROTOCOL, schedule, [slow], left_s=4 * (30 + 6 * 10)) == pytest.approx(10)


def test_more_pairs_prove_smaller_gains():
    schedule = make_schedule(SPEC, PROTOCOL, costs(), left_s=1000)
    few, many = (
        provable_gain(make_sample(), schedule.model_copy(update={"pairs": n}), 0.05) for n in (3, 10)
    )
    assert 1 < many < few
