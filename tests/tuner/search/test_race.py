from dataclasses import replace
from types import SimpleNamespace

import pytest

from profiler.slo import Slo
from tests.support.builders import make_sample
from tests.support.searches import STOCK, TARGET, outlook
from tests.support.side_by_side import SideBySideLauncher
from tuner.measure.launcher import Measured
from tuner.measure.objectives import LatencyObjective, ThroughputObjective
from tuner.reporting.run_summary import trial_view
from tuner.schemas.report import GateResult
from tuner.schemas.run_state import Aim, Measurement, Protocol, TrialRecord
from tuner.search.race import Race
from tuner.search.study import Search

PROTOCOL = Protocol(slo=Slo(), unloaded_s=1, drain_s=1, recorded_load=None)
SETUP = SimpleNamespace(target=TARGET, edits=lambda _: [])
OTHER = STOCK.with_knobs({"batch_threads": 4})


class PlayedBack(SideBySideLauncher):
    """A rig whose replays give these samples, one after another. Side by side, the leader's comes first."""

    def __init__(self, samples, in_turns):
        super().__init__()
        self.samples, self.in_turns = list(samples), in_turns

    async def run(self, label, candidate, workload, work, **_):
        self.launched.append(candidate)
        return Measured(await work(self), noisy=False)

    async def play(self, _):
        return self.samples.pop(0)


async def race(samples, verdict="passed", goal=None, known=None, in_turns=False, candidate=OTHER, **aim):
    async def gate(_):
        return GateResult(gate="fidelity", verdict=verdict, summary="so")

    launcher = PlayedBack(
        (make_sample(None, 10, e2e=s) if isinstance(s, float) else s for s in samples), in_turns
    )
    trial = TrialRecord(1, candidate, None, Aim(**aim))
    search = Search(replace(known or outlook(), in_turns=in_turns), [trial])
    result = await Race(
        launcher, goal or LatencyObjective(SETUP, PROTOCOL), None, 1, search, trial, gate, 0.25
    ).run()
    assert not launcher.samples
    return result.value, launcher.launched


@pytest.mark.parametrize(
    ("time", "status"), [(1.0, "stopped_early"), (0.98, "stopped_early"), (0.7, "passed")]
)
async def test_one_launch_decides_and_only_a_winner_meets_the_gate(time, status):
    result, launched = await race([time])
    assert (result.status, result.duel.lead, launched) == (status, pytest.approx(1 / time), [OTHER])
    assert (result.gate is not None) == (status == "passed")


async def test_side_by_side_the_leader_plays_again_so_the_machines_speed_cancels():
    result, launched = await race([3.0, 2.1], in_turns=True, candidate=STOCK.with_knobs({"slots": 8}))
    assert (result.status, result.duel.lead, len(launched)) == ("passed", pytest.approx(3 / 2.1), 2)


async def test_a_change_to_the_speed_of_a_step_must_first_win_a_heat_and_the_gate():
    assert (await race([1.0, 1.1], in_turns=True))[0].reason.endswith("in a short heat")
    assert (await race([1.0, 0.7], "failed", in_turns=True))[0].status == "gate_failed"
    assert (await race([1.0, 0.7, 1.0, 0.7], in_turns=True))[0].status == "passed"


@pytest.mark.parametrize("samples", [[(2.2, 30, 0.9)], [(2.2, 22, 0.1), (4.4, 44, 0.2), (8.8, 88, 0.9)]])
async def test_a_trials_ratio_value_and_sentence_agree(samples):
    goal = ThroughputObjective(SETUP, PROTOCOL.model_copy(update={"slo": Slo.parse({"ttft_p90": "1s"})}))
    reading = Measurement(samples=[make_sample(2.2, 20, ttft=1.0)], speed=20, load=2.2)
    played = [make_sample(load, tokens, ttft=ttft) for load, tokens, ttft in samples]
    result, _ = await race(played, goal=goal, known=replace(outlook(), incumbent=reading))
    view = trial_view(goal, TrialRecord(1, OTHER, result))
    assert view.score == view.ratio == pytest.approx(view.value / 20)
    assert view.reason.startswith(f"{view.ratio:.2f} times the incumbent (+/- {view.noise:.0%})")
    assert view.value == pytest.approx(samples[-1][1], rel=0.06)


async def test_a_replay_that_swamped_the_challenger_gives_no_ratio():
    goal = ThroughputObjective(SETUP, PROTOCOL.model_copy(update={"slo": Slo.parse({"ttft_p90": "1s"})}))
    reading = Measurement(samples=[make_sample(2, ttft=1.0)], speed=20, load=2)
    result, _ = await race(
        [make_sample(2, 3, ttft=9)], goal=goal, known=replace(outlook(), incumbent=reading)
    )
    view = trial_view(goal, TrialRecord(1, OTHER, result))
    assert (view.score, view.ratio, view.value) == (None, None, None)
    assert view.reason.startswith("behind the incumbent")


async def test_a_rematch_is_against_a_new_launch_of_the_leader():
    result, launched = await race([0.7, 0.7], rematch=True)
    assert (result.status, result.duel.lead, launched) == ("stopped_early", 1, [STOCK, OTHER])


@pytest.mark.parametrize(("time", "status"), [(0.97, "passed"), (1.1, "stopped_early")])
async def test_a_change_is_dropped_if_the_leader_is_no_slower_without_it(time, status):
    assert (await race([time], undoes="slots"))[0].status == status


async def test_a_lead_that_the_confirmation_would_refuse_for_its_tail_does_not_lead():
    bursty = make_sample(None, 10, e2e=0.5, itl=0.9)
    assert "itl p95 grew" in (await race([bursty]))[0].worse_tail
    covered = LatencyObjective(SETUP, PROTOCOL.model_copy(update={"slo": Slo.parse({"itl_p99": "1s"})}))
    assert (await race([bursty], goal=covered))[0].status == "passed"


async def test_a_few_more_tokens_far_past_the_edge_are_no_more_capacity():
    goal = ThroughputObjective(SETUP, PROTOCOL.model_copy(update={"slo": Slo.parse({"ttft_p90": "1s"})}))
    reading = Measurement(
        samples=[make_sample(2, ttft=0.9), make_sample(3, 23, ttft=1.2)], speed=21, load=2.2
    )
    result, _ = await race(
        [make_sample(3, 25, ttft=2.8)], goal=goal, known=replace(outlook(), incumbent=reading)
    )
    assert (result.status, result.gate) == ("stopped_early", None)


@pytest.mark.parametrize("verdict", ["failed", "inconclusive"])
async def test_speed_does_not_excuse_the_gate(verdict):
    assert (await race([0.5], verdict))[0].status == "gate_failed"


@pytest.mark.parametrize(("tail", "is_a_stall"), [({"e2e": 30.0}, False), ({"itl": 0.9}, True)])
async def test_against_an_overloaded_leader_only_the_pace_can_stall(tail, is_a_stall):
    goal = ThroughputObjective(SETUP, PROTOCOL.model_copy(update={"slo": Slo.parse({"ttft_p90": "1s"})}))
    reading = Measurement(samples=[make_sample(4, 20, ttft=9, e2e=10)], speed=20, load=2)
    played = [make_sample(4, 40, ttft=1.0, **{"e2e": 1.0} | tail)]
    result, _ = await race(played, goal=goal, known=replace(outlook(), incumbent=reading))
    assert (result.worse_tail is not None) == is_a_stall


def test_on_a_gpu_a_challenger_plays_the_replay_past_the_leaders_edge():
    crowded = {"slo": Slo.parse({"ttft_p90": "1s"}), "expected_load": 50, "unloaded_s": 2}
    goal = ThroughputObjective(SETUP, PROTOCOL.model_copy(update=crowded))
    short, past = make_sample(41, 10_300, 1000, ttft=0.5), make_sample(60, 13_600, 1000, ttft=3.6)
    assert goal.edge(Measurement(samples=[short, past], speed=12_000, load=48)) is past


async def test_a_lead_that_is_inferred_from_latency_is_the_less_certain():
    goal = ThroughputObjective(SETUP, PROTOCOL.model_copy(update={"slo": Slo.parse({"ttft_p90": "1s"})}))
    known = replace(
        outlook(), incumbent=Measurement(samples=[make_sample(2, 20, ttft=1.0)], speed=20, load=2)
    )
    seen, inferred = [
        (await race([sample], goal=goal, known=known))[0].duel
        for sample in (make_sample(2, 18, ttft=1.0), make_sample(2, 20, ttft=2.5))
    ]
    assert max(seen.lead, inferred.lead) < 1 and inferred.ratio_noise > seen.ratio_noise


def test_a_full_gpus_queue_is_not_taken_for_a_large_loss():
    crowded = {"slo": Slo.parse({"ttft_p90": "1s"}), "expected_load": 30, "unloaded_s": 2}
    goal = ThroughputObjective(SETUP, PROTOCOL.model_copy(update=crowded))
    rival, full = make_sample(31, 7700, 1000, ttft=1.0), make_sample(31, 7700, 1000, ttft=9)
    assert 0.85 < goal.lead(full, rival, [rival]) < 1


async def test_where_time_is_short_a_heat_and_the_gate_make_a_leader():
    result, _ = await race([1.0, 0.7], in_turns=True, heat_only=True)
    assert (result.status, result.score, result.gate.verdict) == ("passed", pytest.approx(1 / 0.7), "passed")
    assert (await race([1.0, 0.7], "failed", in_turns=True, heat_only=True))[0].status == "gate_failed"
    assert (await race([1.0, 0.95], in_turns=True, heat_only=True))[0].status == "stopped_early"


def crowded_goal():
    slo = Slo.parse({"ttft_p90": "1s", "tpot_p90": "50ms"})
    crowded = {"slo": slo, "expected_load": 50, "unloaded_s": 2}
    return ThroughputObjective(SETUP, PROTOCOL.model_copy(update=crowded))


def gpu_sample(load, tokens_per_s, requests, ttft=0.3, tpot=0.02):
    return make_sample(load, tokens_per_s, requests, ttft=ttft, tpot=tpot)


def test_a_challenger_plays_past_the_edge_also_where_answers_are_long_and_so_few():
    short, past = gpu_sample(2.4, 3650, 86, ttft=0.8), gpu_sample(3, 3460, 108, ttft=9)
    assert crowded_goal().edge(Measurement(samples=[short, past], speed=3700, load=2.5)) is past


def test_a_queue_is_not_judged_by_the_line_of_a_rival_whose_tokens_are_slow():
    within, rival = (gpu_sample(9, 2280, 320, ttft=0.3, tpot=0.046), gpu_sample(10, 2490, 350, tpot=0.055))
    queueing = gpu_sample(10, 2450, 350, ttft=2.4, tpot=0.048)
    assert crowded_goal().lead(queueing, rival, [within, rival]) == pytest.approx(0.95, abs=0.02)


@pytest.mark.parametrize(("later", "status"), [(20_000, "passed"), (15_000, "stopped_early")])
async def test_a_swamped_challenger_that_got_more_through_finds_its_own_edge(later, status):
    within, past = gpu_sample(57, 16_400, 2000, ttft=0.8), gpu_sample(81, 16_900, 2900, ttft=9, tpot=0.04)
    known = replace(outlook(), incumbent=Measurement(samples=[within, past], speed=16_500, load=57))
    played = [gpu_sample(81, 21_600, 2900, ttft=9, tpot=0.09), gpu_sample(66, later, 2300, ttft=0.95)]
    result, _ = await race(played, goal=crowded_goal(), known=known)
    assert (result.status, result.reason.endswith("in capacity")) == (status, True)


async def test_capacity_is_compared_with_the_leaders_replays_and_not_with_its_lucky_leads():
    within, past = gpu_sample(50, 10_000, 1800, ttft=0.95), gpu_sample(55, 11_000, 2000, ttft=1.15)
    known = replace(outlook(), incumbent=Measurement(samples=[within, past], speed=14_000, load=52))
    played = [gpu_sample(55, 11_000, 2000, ttft=0.7), gpu_sample(62, 12_400, 2200, ttft=1.0)]
    result, _ = await race(played, goal=crowded_goal(), known=known)
    assert (result.status, result.duel.lead) == ("passed", pytest.approx(1.22, abs=0.05))


async def test_a_challenger_does_not_lead_because_its_answers_happened_to_be_shorter():
    def answers_of(tokens):
        return make_sample(None, 10, ttft=0.2, e2e=0.2 + 0.02 * (tokens - 1), output_tokens=100 * tokens)

    candidate = STOCK.with_knobs({"slots": 8})
    result, _ = await race([answers_of(50), answers_of(42)], in_turns=True, candidate=candidate)
    assert (result.status, result.duel.lead) == ("stopped_early", pytest.approx(1))
