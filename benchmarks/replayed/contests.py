"""The comparisons: how long each method takes to lead with a candidate within 5% of the best."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

from replayed import ours
from replayed.bench import Bench, Clock
from replayed.others import METHODS, Plain
from replayed.recorded import level_world, recorded_world
from replayed.simulated import EDITING, SCENES, Simulator
from replayed.world import World
from tuner.records import Memory
from tuner.search.landscape import Landscape
from tuner.search.memory import likeness

TABLES = ("code-editing", "coding-agent")
GOOD_ENOUGH = 0.95
_WORLDS = 5
_OUR_TRIALS, _LEVEL_TRIALS = 40, 3
_PROPOSALS = {"random": 300, "one knob at a time": 300, "TPE": 40}
"""A method is credited with success at its last proposal, so a median may be a lower bound."""
_NEVER = Clock(math.inf, math.inf)


@dataclass(frozen=True)
class Times:
    median: Clock
    reached: float
    """The share of the seeds that got there."""

    @classmethod
    def of(cls, ends: Sequence[tuple[Clock, bool]]) -> "Times":
        clocks = zip(*(astuple(clock) for clock, _ in ends), strict=True)
        return cls(Clock(*map(statistics.median, clocks)), statistics.fmean(reached for _, reached in ends))


def worlds_of(workload: str, seed: int) -> list[World]:
    if workload in TABLES:
        return [recorded_world(workload)]
    scene = SCENES[workload.removeprefix("simulated-")]
    return [Simulator(scene, _WORLDS * seed + number).world() for number in range(_WORLDS)]


def seeds_from(seed: int, count: int) -> range:
    return range(10_000 * seed, 10_000 * seed + count)


async def time_ours(
    bench: Bench, landscape: Landscape, memories: Sequence[Memory] = ()
) -> tuple[Clock, bool]:
    """A search that stops short of it never gets there."""
    async for search in ours.searching(bench, landscape, _OUR_TRIALS, memories):
        if bench.world.speed(search.leader.candidate.knobs) >= GOOD_ENOUGH * bench.world.best_speed:
            return bench.clock, True
    return _NEVER, False


async def time_other(bench: Bench, method: str) -> tuple[Clock, bool]:
    plain = Plain(bench, await bench.baseline())
    steps = METHODS[method](plain)
    for _ in range(_PROPOSALS[method]):
        if bench.world.speed(plain.leader) >= GOOD_ENOUGH * bench.world.best_speed:
            return bench.clock, True
        await anext(steps)
    return bench.clock, False


async def compare(workload: str, method: str, seed: int, count: int) -> Times:
    worlds = worlds_of(workload, seed)
    benches = [Bench(worlds[number % len(worlds)], number) for number in seeds_from(seed, count)]
    if method != "Trimtab":
        return Times.of([await time_other(bench, method) for bench in benches])
    landscape = ours.landscape_of(benches[0])
    return Times.of([await time_ours(bench, landscape) for bench in benches])


async def retune(seed: int, count: int) -> dict[str, Times]:
    """An endpoint is tuned on chat, and its traffic then turns to editing."""
    ends: dict[str, list[tuple[Clock, bool]]] = {"cold": [], "from its history": []}
    scene, numbers = SCENES["chat"], seeds_from(seed, count)
    for place in range(min(_WORLDS, count)):
        before, after = (
            Simulator(s, _WORLDS * seed + place).world() for s in (scene, replace(scene, traffic=EDITING))
        )
        first = Bench(before, numbers[place])
        earlier = await ours.finished(first, ours.landscape_of(first), _OUR_TRIALS)
        alike = likeness(after.target, after.demand, before.target, before.demand)
        memory = Memory(likeness=alike, incumbent=first.stock, trials=tuple(earlier.trials))
        for kind, incumbent, memories in (
            ("cold", None, ()),
            ("from its history", earlier.leader.candidate, [memory]),
        ):
            benches = [Bench(after, number, incumbent) for number in numbers[place::_WORLDS]]
            landscape = ours.landscape_of(benches[0])
            ends[kind] += [await time_ours(bench, landscape, memories) for bench in benches]
    return {kind: Times.of(own) for kind, own in ends.items()}


async def false_promotions(table: str, seed: int, runs: int) -> int:
    world = level_world(table)
    benches = [Bench(world, number) for number in seeds_from(seed, runs)]
    landscape = ours.landscape_of(benches[0])
    return sum([await ours.is_promoted(b, await ours.finished(b, landscape, _LEVEL_TRIALS)) for b in benches])
