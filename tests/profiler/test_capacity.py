import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from profiler.capacity import capacity, search_loads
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
    assert found.tokens_per_s == pytest.approx(10 * edge, rel=0.01)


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


def test_a_lucky_window_above_a_miss_does_not_count():
    samples = [make_sample(1, ttft=0.5), make_sample(2, ttft=2), make_sample(3, ttft=0.9)]
    assert capacity(samples, SLO).tokens_per_s == pytest.approx(15)
