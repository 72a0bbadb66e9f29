"""Records the tables that benchmarks/search.py replays: a full grid on each of two workloads."""

import argparse
import asyncio
import itertools
import random
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

from real_engine import candidate, real_rig, script_of, tell
from replayed.table import FOLDER, Gate, Launch, Point, Table

from profiler.sample import Sample
from profiler.slo import Slo
from profiler.traffic.profile import profile_traffic
from profiler.traffic.reading import read_traffic
from profiler.unloaded import drain_s, fix_slo, probe
from search_space.candidate import Knobs, KnobValue
from search_space.engines import get_engine
from tuner.gates import fidelity
from tuner.gates.prompts import gate_prompts
from tuner.goals import GOALS, Goal
from tuner.records import Protocol, Setup
from tuner.rig import Stand
from tuner.spec import Objective, TuneSpec
from tuner.steps.baseline import DEFAULT_SLO, demand_of

_RUNG = 1.5
_MOST_RUNGS = 4


@dataclass(frozen=True)
class Grid:
    objective: Objective
    window_s: float
    repeated: int
    """So many of the sound candidates are launched twice more."""
    values: dict[str, list[KnobValue]]


GRIDS = {
    "code-editing": Grid(
        "latency",
        6.0,
        32,
        {
            "weights": ["F16", "Q8_0", "Q4_0"],
            "flash_attention": ["auto", "off"],
            "speculation": ["none", "ngram-simple", "ngram-mod"],
            "ngram_match": [3, 12],
            "ngram_draft": [4, 12, 48],
        },
    ),
    "coding-agent": Grid(
        "throughput",
        8.0,
        3,
        {
            "weights": ["F16", "Q8_0"],
            "flash_attention": ["auto", "off"],
            "slots": [4, 8],
            "kv_unified": [True, False],
            "slot_similarity": [0.1, 0.8],
        },
    ),
}


def _point(sample: Sample, took_s: float, slo: Slo) -> Point:
    signals = sample.readings.signals
    figures = {
        "untimed_s": took_s - sample.window_s,
        "window_s": sample.window_s,
        "tokens_per_s": sample.tokens_per_s,
        "pressure": sample.pressure(slo),
        "in_flight": sample.in_flight,
        "request_s": statistics.fmean(sample.latencies["e2e"].values or [0]),
        "drafted": signals.get("drafted", 0),
        "accepted": signals.get("accepted", 0),
    }
    return Point(load=sample.load, requests=sample.requests, **{k: round(v, 3) for k, v in figures.items()})


def _small(sample: Sample) -> Sample:
    return sample.model_copy(update={"latencies": {k: v for k, v in sample.latencies.items() if k != "itl"}})


async def _climb(goal: Goal, stand: Stand, load: float | None, window_s: float) -> list[tuple[Sample, float]]:
    """Loads a rung apart, until the SLO's edge is crossed. A rung has the same sessions for everyone."""
    played, rung = [], 0
    while len(played) < (_MOST_RUNGS if load else 1):
        began = time.monotonic()
        sample = await goal.play(stand, load and load * _RUNG**rung, window_s, seed=100 + rung)
        played.append((sample, time.monotonic() - began))
        met = sample.pressure(goal.protocol.slo) <= 1
        if met != (played[0][0].pressure(goal.protocol.slo) <= 1):
            break
        rung += 1 if met else -1
    return played


async def record(traffic: str, grid: Grid, path: Path) -> None:
    script, began, defaults = script_of(traffic), time.monotonic(), TuneSpec(name="any", model="any")
    with real_rig() as (rig, target):
        unloaded = (await rig.run("Stock", candidate(), script, lambda s: probe(s.play, 0))).value
        slo = fix_slo(Slo.parse({} if grid.objective == "latency" else DEFAULT_SLO), unloaded)
        protocol = Protocol(
            slo=slo,
            unloaded_s=statistics.fmean(unloaded.latencies["e2e"].values),
            drain_s=drain_s(script, slo, unloaded),
            recorded_load=None,
        )
        goal = GOALS[grid.objective](Setup.model_construct(targets=(target,)), protocol)

        async def climb(knobs: Knobs, load: float | None) -> list[tuple[Sample, float]]:
            run = rig.run("Grid", candidate(**knobs), script, lambda s: _climb(goal, s, load, grid.window_s))
            return (await run).value

        stock = [sample for sample, _ in await climb({}, goal.first_load())]
        hardest = max(stock, key=lambda sample: sample.load or 0)
        prompts, limits = gate_prompts(script, 0), fidelity.Limits(defaults.max_kl, defaults.min_agreement)
        reference = (
            await rig.run("Stock", candidate(), script, lambda s: fidelity.ask(s.client, prompts))
        ).value
        table = Table(
            traffic=traffic,
            objective=grid.objective,
            grid=grid.values,
            model=target.model,
            device=target.device.model_copy(update={"machine": "recorded"}),
            context=target.context,
            protocol=protocol,
            window_s=grid.window_s,
            demand=demand_of(
                profile_traffic(read_traffic([Path(traffic)])), script, unloaded, reference, slo
            ),
            hardest=_small(hardest),
        )
        for weights in map(str, grid.values["weights"]):

            async def gate(stand: Stand, weights: str = weights) -> Gate:
                asked = time.monotonic()
                found = await fidelity.check(stand.client, reference, limits, whole=False)
                took_s = round(time.monotonic() - asked, 1)
                return Gate(weights=weights, passed=found.verdict == "passed", took_s=took_s)

            table.gates.append((await rig.run("Gate", candidate(weights=weights), script, gate)).value)

        space, rng = get_engine("llama-server").space(target), random.Random(0)
        cells = (dict(zip(grid.values, v, strict=True)) for v in itertools.product(*grid.values.values()))
        distinct = list({str(own): own for own in map(space.normalize, cells)}.values())
        # In random order, so that the machine's drift favours no knob.
        rng.shuffle(distinct)
        damaged = [gate.weights for gate in table.gates if not gate.passed]
        sound = [knobs for knobs in distinct if knobs and knobs.get("weights") not in damaged]
        again = [{}, *rng.sample(sound, min(len(sound), grid.repeated - 1))]
        order = [*distinct, *again, *reversed(again)]
        for knobs in order:
            points = [_point(*played, slo) for played in await climb(knobs, hardest.asked_load)]
            table.launches.append(Launch(knobs=knobs, launch_s=round(rig.launches_s[-1], 2), points=points))
            table.took_s = round(time.monotonic() - began)
            path.write_text(table.model_dump_json(exclude_defaults=True) + "\n")
            tell(f"{table.took_s:.0f} s, launch {len(table.launches)} of {len(order)}: {knobs}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traffic", nargs="*", default=list(GRIDS), help=" or ".join(GRIDS))
    parser.add_argument("--folder", type=Path, default=FOLDER)
    options = parser.parse_args()
    for name in options.traffic:
        asyncio.run(record(name, GRIDS[name], options.folder / f"{name}.json"))
