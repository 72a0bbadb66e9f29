import math
import random
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from profiler.capacity import capacity, next_load, search_loads
from profiler.distribution import Latencies
from profiler.edge import Slope, fit_edge
from profiler.replay.fillers import OutOfTextError
from profiler.slo import Slo
from tests.support.builders import make_sample

SLO = Slo.parse({"ttft_p90": "1s"})


def server_with_edge(edge):
    async def play(load):
        return make_sample(load, ttft=math.exp(min(9, 2 * (load / edge - 1))))

    return play


@given(st.floats(1, 50), st.floats(0.2, 5))
async def test_the_edge_is_found_from_either_side(edge, start):
    play = server_with_edge(edge)
    found = capacity(await search_loads(play, [await play(edge * start)], SLO, 8), SLO)
    assert found.settled
    assert found.tokens_per_s == pytest.approx(10 * edge, rel=0.06)
    assert found.low < 10 * edge < found.high


async def test_a_server_that_never_meets_the_slo_has_no_capacity():
    async def play(load):
        return make_sample(load, ttft=30)

    found = capacity(await search_loads(play, [await play(1)], SLO, 20), SLO)
    assert (found.tokens_per_s, found.settled) == (None, True)


async def test_running_out_of_text_gives_only_a_lower_bound():
    async def play(_):
        raise OutOfTextError

    found = capacity(await search_loads(play, [make_sample(2, ttft=0.1)], SLO, 8), SLO)
    assert (found.tokens_per_s, found.settled) == (20, False)


@given(st.lists(st.tuples(st.floats(0.5, 20), st.floats(0, 200), st.floats(0.05, 9)), min_size=1, max_size=6))
def test_it_never_lies_below_a_replay_that_met_the_slo(replays):
    found = capacity([make_sample(load, tokens, ttft=ttft) for load, tokens, ttft in replays], SLO)
    met = [tokens for _, tokens, ttft in replays if ttft <= 1]
    assert found.tokens_per_s >= max(met) if met else found.tokens_per_s is None


def test_every_replay_narrows_the_bounds():
    two = [make_sample(1, ttft=0.8, requests=20), make_sample(1.3, ttft=1.3, requests=20)]
    few, many = capacity(two, SLO), capacity(two * 4, SLO)
    assert many.high / many.low < (few.high / few.low) ** 0.6


def test_the_slowest_of_a_few_requests_does_not_decide_the_pressure():
    rng = random.Random(0)

    def pressures():
        sample = make_sample(requests=9)
        sample.latencies["ttft"] = Latencies.of([rng.lognormvariate(-1, 0.8) for _ in range(9)])
        return math.log(sample.pressure(SLO)), math.log(sample.smooth_pressure(SLO))

    ranked, smooth = zip(*(pressures() for _ in range(500)), strict=True)
    assert statistics.stdev(smooth) < 0.92 * statistics.stdev(ranked)


def test_a_load_under_which_the_queue_still_grows_does_not_hold():
    assert make_sample(ttft=0.5, in_flight=20, backlog=10).pressure(SLO) == 0.5
    assert make_sample(ttft=0.5, in_flight=20, backlog=30).pressure(SLO) > 1


def large(load, tokens_per_s, **latencies):
    sample = make_sample(load, requests=1000, **latencies)
    return sample.model_copy(update={"tokens_per_s": tokens_per_s, "offered_tokens_per_s": 100 * load})


def test_at_a_wall_the_capacity_lies_between_the_last_good_replay_and_what_the_full_server_gave():
    slo = Slo.parse({"ttft_p95": "2s"})
    swamped = large(30, 1000, ttft=20)
    assert next_load([swamped], slo) == pytest.approx(9)
    found = capacity([swamped, large(3, 300, ttft=0.15), large(9, 900, ttft=0.2)], slo)
    assert found.settled and 900 < found.tokens_per_s < 1000 and 9 < found.load < 10


def test_past_a_wall_tokens_that_come_too_slowly_still_cost_throughput():
    slo, flat = Slo.parse({"ttft_p95": "2s", "tpot_p95": "50ms"}), Slope(0.03, 0.01)
    quick, slow = (fit_edge([large(30, 1000, ttft=20, tpot=tpot)], slo, flat) for tpot in (0.04, 0.1))
    assert quick.tokens_per_s > 950 and slow.tokens_per_s < 700


def test_a_replay_that_outran_the_load_generator_ends_the_search_and_is_no_capacity():
    slo = Slo.parse({"ttft_p95": "2s"})
    lagging = large(400, 30_000, ttft=3).model_copy(update={"lag_p95_s": 0.2})
    samples = [large(200, 20_000, ttft=0.2), lagging]
    found = capacity(samples, slo)
    assert (next_load(samples, slo), found.tokens_per_s, found.settled) == (None, 20_000, False)


def test_a_measured_slope_carries_a_replay_up_to_a_limit_on_the_time_between_tokens():
    slo, steep = Slo.parse({"tpot_p95": "50ms"}), Slope(1.1, 0.1)
    edge = fit_edge([large(10, 1000, tpot=0.035)], slo, steep)
    assert edge.tokens_per_s == pytest.approx(1000 * (50 / 35) ** 1.1, rel=0.01)


def test_a_small_replay_that_was_swamped_does_not_hold_the_edge_below_larger_ones_that_were_not():
    slo, slope = Slo.parse({"ttft_p95": "1s"}), Slope(0.4, 0.2)
    small = [make_sample(1.1, requests=11, ttft=0.45), make_sample(1.7, requests=11, ttft=2.2)]
    larger = [make_sample(load, requests=40, ttft=ttft) for load, ttft in ((1.8, 0.75), (1.6, 0.6))] * 2
    assert 1.1 < fit_edge(small, slo, slope).load < 1.7
    assert fit_edge(small + larger, slo, slope).load > 1.8
