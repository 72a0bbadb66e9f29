from types import SimpleNamespace

import pytest

from profiler.slo import Slo
from search_space.candidate import Candidate
from tests.support.builders import make_sample
from tuner.goals import Latency
from tuner.race import Leader, Race
from tuner.records import Protocol, Reading
from tuner.report import GateResult
from tuner.rig import Measured

PROTOCOL = Protocol(slo=Slo(), unloaded_s=1, drain_s=1, recorded_load=None)
STOCK, OTHER = Candidate(engine="e"), Candidate(engine="e", knobs={"slots": 2})


class PlayedBack:
    """A rig whose launches take the given times for a request, one after another."""

    def __init__(self, times):
        self.times, self.launched = list(times), []

    async def run(self, label, candidate, script, work):
        self.launched.append(candidate)
        return Measured(await work(self), noisy=False)

    async def play(self, _):
        return make_sample(e2e=self.times.pop(0))


async def race(times, verdict="passed"):
    async def gate(_):
        return GateResult(gate="fidelity", verdict=verdict, summary="so")

    rig, leader = PlayedBack(times), Leader(STOCK, Reading(samples=[make_sample(e2e=1.0)], speed=1.0), 2.0)
    result = await Race(rig, Latency(SimpleNamespace(), PROTOCOL), None, 1, leader, gate).run(1, OTHER)
    return result.value, rig.launched


@pytest.mark.parametrize(("time", "status", "score"), [(1.0, "stopped_early", 2), (0.5, "passed", 4)])
async def test_a_loss_or_a_clear_lead_takes_one_launch(time, status, score):
    result, launched = await race([time])
    assert (result.status, result.score, launched) == (status, pytest.approx(score), [OTHER])


async def test_a_lead_that_was_only_a_faster_machine_is_lost_in_the_rematch():
    result, launched = await race([0.8, 0.8, 0.8])
    assert (result.status, result.gate, launched) == ("stopped_early", None, [OTHER, STOCK, OTHER])


async def test_the_rematch_alone_gives_the_score():
    result, _ = await race([0.75, 1.1, 1.0])
    assert (result.status, result.score) == ("passed", pytest.approx(2.2))
    assert result.reading.samples[0].seed != 0


@pytest.mark.parametrize("verdict", ["failed", "inconclusive"])
async def test_speed_does_not_excuse_the_gate(verdict):
    assert (await race([0.1], verdict))[0].status == "gate_failed"
