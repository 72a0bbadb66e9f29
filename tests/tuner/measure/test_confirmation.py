from types import SimpleNamespace

import pytest

from profiler.slo import Slo
from tests.support.builders import make_sample, make_target
from tests.support.side_by_side import SideBySideLauncher
from tuner.measure.confirmation import Contest
from tuner.measure.objectives import ThroughputObjective
from tuner.schemas.run_state import Protocol

PROTOCOL = Protocol(slo=Slo.parse({"ttft_p90": "1s"}), unloaded_s=1, drain_s=1, recorded_load=None)
GOAL = ThroughputObjective(SimpleNamespace(target=make_target()), PROTOCOL)


class EqualEngines(SideBySideLauncher):
    """Whatever is launched has its edge at a load of 1."""

    async def play(self, choose):
        load = choose(SimpleNamespace(steady=lambda load, window, seed: load))
        return make_sample(load, ttft=load**3)


async def loads_of_two_pairs(lead):
    lucky = make_sample(1, ttft=0.1, requests=1000)
    searched = {"incumbent": [make_sample(1, ttft=1.0)], "finalist": [lucky]}
    contest = Contest(EqualEngines(), GOAL, None, dict.fromkeys(searched), 0, searched, lead=lead)
    rounds = []
    for _ in range(2):
        rounds.append(await contest.play_round(rounds, 10))
    assert contest.launcher.forgotten == len(rounds)
    return [[played.readings[arm].samples[0].asked_load for arm in searched] for played in rounds]


async def test_arms_that_measured_alike_play_the_same_replays_despite_one_lucky_draw():
    for before, after in await loads_of_two_pairs(lead=1.03):
        assert before == after == pytest.approx(1, abs=0.03)


async def test_a_finalist_that_is_far_ahead_first_plays_the_load_that_its_lead_promises():
    first, second = await loads_of_two_pairs(lead=1.8)
    assert first == pytest.approx([1, 1.8])
    assert second[0] == second[1]


class QuarterSecondRequests(SideBySideLauncher):
    async def play(self, choose):
        load, window = choose(SimpleNamespace(steady=lambda load, window, seed: (load, window)))
        return make_sample(load, ttft=1.0, busy_share=load / 4, window_s=window.length_s)


async def test_an_arm_that_idles_plays_a_longer_window_in_the_same_time():
    searched = {
        arm: [make_sample(load, ttft=1.0, busy_share=load / 4)]
        for arm, load in (("incumbent", 1.25), ("finalist", 4))
    }
    played = await Contest(
        QuarterSecondRequests(), GOAL, None, dict.fromkeys(searched), 0, searched
    ).play_round([], 10)
    assert [played.readings[arm].samples[0].window_s for arm in searched] == pytest.approx([32, 10])


def test_a_saturated_arm_is_not_carried_to_its_edge_by_the_slope_of_one_that_idles():
    idle, swamped = make_sample(1, ttft=0.9, busy_share=0.2), make_sample(4, ttft=2.5, busy_share=1.0)
    beside_idle, alone = GOAL.read([swamped], [[idle], [swamped]]), GOAL.read([swamped], [[swamped]])
    assert beside_idle.has_own_slope and not alone.has_own_slope
    assert beside_idle.speed == alone.speed > 35
