import asyncio
from dataclasses import replace

import pytest
from simulated_gpu.client import SimulatedClient
from simulated_gpu.engine import Costs, Engine
from simulated_gpu.virtual_time import run_in_virtual_time

from profiler.replay.planner import Planner, Window
from profiler.replay.player import Player
from profiler.replay.prompts import Prompter
from profiler.replay.workload import Shaping, Workload
from profiler.summary import summarize
from profiler.traffic.session import Session, Turn


def play(load, seed, *, skips):
    turns = (Turn(0, 200, 20), Turn(3, 260, 30), Turn(0, 320, 10))
    workload = Workload(tuple(Session(str(n), turns, n) for n in range(200)), Shaping(), None, 3, ())

    async def replay():
        client, loop = (
            SimulatedClient(Engine(Costs(0.01, 0, 1e-4, kv_tokens=100_000))),
            asyncio.get_running_loop(),
        )
        prompter = await Prompter.calibrated(workload, client)
        plan = Planner(workload).steady(load, Window(60, pace_s=1, drain_s=10, stretches=4), seed)
        began = loop.time()
        played = await Player(client, prompter, replace(plan, skips_idle_time=skips)).play()
        return summarize(played), loop.time() - began

    return run_in_virtual_time(replay())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("load", [0.3, 1.5])
def test_skipping_idle_time_saves_that_time_and_changes_no_figure(load, seed):
    (whole, whole_s), (short, short_s) = (play(load, seed, skips=skips) for skips in (False, True))
    assert (short.requests, short.window_s) == (whole.requests, pytest.approx(whole.window_s))
    assert short.tokens_per_s == pytest.approx(whole.tokens_per_s, rel=0.01)
    assert short.busy_share == pytest.approx(whole.busy_share, abs=0.005)
    for metric in ("ttft", "e2e"):
        assert short.latencies[metric].values == pytest.approx(whole.latencies[metric].values, abs=0.02)
    assert short.lag_max_s < 0.01
    assert short_s < (whole.busy_share + 0.25) * whole_s < 0.9 * whole_s
