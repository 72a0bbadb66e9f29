from dataclasses import replace
from types import SimpleNamespace

import pytest

from profiler.slo import Slo
from tests.support.builders import make_sample
from tests.support.searches import STOCK, TARGET, outlook
from tuner.goals import Latency, Throughput
from tuner.records import Aim, Protocol, Reading, Tried
from tuner.report import GateResult
from tuner.rig import Measured
from tuner.search.proposer import Search
from tuner.search.race import Race

PROTOCOL = Protocol(slo=Slo(), unloaded_s=1, drain_s=1, recorded_load=None)
SETUP = SimpleNamespace(target=TARGET)
OTHER = STOCK.with_knobs({"batch_threads": 4})


class PlayedBack:
    """A rig whose replays give these samples, one after another."""

    script = SimpleNamespace(has_recorded_text=False)

    def __init__(self, samples):
        self.samples, self.launched = list(samples), []

    async def run(self, label, candidate, script, work):
        self.launched.append(candidate)
        return Measured(await work(self), noisy=False)

    async def play(self, _):
        return self.samples.pop(0)


async def race(samples, verdict="passed", window_s=1, goal=None, known=None, **aim):
    async def gate(_):
        return GateResult(gate="fidelity", verdict=verdict, summary="so")

    rig = PlayedBack(make_sample(e2e=own) if isinstance(own, float) else own for own in samples)
    search, trial = Search(known or outlook(), []), Tried(1, OTHER, None, Aim(**aim))
    result = await Race(
        rig, goal or Latency(SETUP, PROTOCOL), None, window_s, search, trial, gate, 0.25
    ).run()
    assert not rig.samples
    return result.value, rig.launched


@pytest.mark.parametrize(
    ("time", "status"), [(1.0, "stopped_early"), (0.98, "stopped_early"), (0.7, "passed")]
)
async def test_one_launch_decides_and_only_a_winner_meets_the_gate(time, status):
    result, launched = await race([time])
    assert (result.status, result.duel.lead, launched) == (status, pytest.approx(1 / time), [OTHER])
    assert (result.gate is not None) == (result.score > 1.01) == (status == "passed")
    assert result.score < 1 / time


async def test_a_likely_loser_plays_a_short_heat_first():
    assert (await race([2.0], window_s=30))[0].reason.endswith("in a short heat")
    assert (await race([0.7, 0.7], window_s=30))[0].status == "passed"


async def test_a_rematch_is_against_a_new_launch_of_the_leader():
    result, launched = await race([0.7, 0.7], rematch=True)
    assert (result.status, result.duel.lead, launched) == ("stopped_early", 1, [STOCK, OTHER])


@pytest.mark.parametrize(("time", "status"), [(0.97, "passed"), (1.1, "stopped_early")])
async def test_a_change_is_dropped_if_the_leader_is_no_slower_without_it(time, status):
    assert (await race([time], undoes="slots"))[0].status == status


async def test_a_lead_that_the_confirmation_would_refuse_for_its_tail_does_not_lead():
    bursty = make_sample(e2e=0.5, itl=0.3)
    assert "itl p95 grew" in (await race([bursty]))[0].worse_tail
    covered = Latency(SETUP, PROTOCOL.model_copy(update={"slo": Slo.parse({"itl_p99": "1s"})}))
    assert (await race([bursty], goal=covered))[0].status == "passed"


async def test_more_tokens_past_the_edge_do_not_make_up_for_less_capacity():
    goal = Throughput(SETUP, PROTOCOL.model_copy(update={"slo": Slo.parse({"ttft_p90": "1s"})}))
    reading = Reading(samples=[make_sample(2, ttft=0.9), make_sample(3, 21, ttft=1.5)], speed=20, load=2.2)
    own = [make_sample(3, 30, ttft=1.5), make_sample(1, ttft=1.1), make_sample(0.8, ttft=0.99)]
    result, _ = await race(own, goal=goal, known=replace(outlook(), incumbent=reading))
    assert (result.status, len(result.points), result.gate) == ("stopped_early", 3, None)


@pytest.mark.parametrize("verdict", ["failed", "inconclusive"])
async def test_speed_does_not_excuse_the_gate(verdict):
    assert (await race([0.5], verdict))[0].status == "gate_failed"
