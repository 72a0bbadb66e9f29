"""Confirmations of a known gain on a real engine, and the precision that a minute of each buys.

By default stock meets stock, which must not be promoted. `--plant 1.1` slows the incumbent by exactly that
much, by letting its clock run fast. `--finalist` compares other knobs, and `--alternate` launches the arms
one after the other and freezes nothing.
"""

import argparse
import asyncio
import json
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace

from confirming import confirm_with
from real_engine import candidate, real_launcher, workload_of

from api.cli.actions.order import slo_terms
from api.cli.commands.demo import SLO
from profiler.replay.clock import Clock
from profiler.unloaded import probe
from search_space.candidate import Candidate
from tuner.measure import launcher as launchers
from tuner.measure.confirmation import Contest
from tuner.measure.objectives import OBJECTIVES
from tuner.schemas.run_state import Arm, Round, Setup
from tuner.schemas.spec import TuneSpec
from tuner.worker.steps.baseline import protocol_for


class FastClock(Clock):
    """To whoever goes by it, every engine is slower by its rate."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self._rate = rate

    def now(self) -> float:
        return self._rate * super().now()

    def skip_to(self, moment: float) -> None:
        super().skip_to(self.now() + (moment - self.now()) / self._rate)

    async def sleep_until(self, moment: float) -> None:
        while (left_s := moment - self.now()) > 0.001:
            await super().sleep_until(self.now() + left_s / self._rate)


def plant(gain: float) -> None:
    class SlowedIncumbent(launchers.RunningEngine):
        async def start(self) -> None:
            if self._label.endswith("incumbent"):
                self._clock = FastClock(gain)
            await super().start()

    launchers.RunningEngine = SlowedIncumbent


async def never(_: Sequence[Candidate]) -> bool:
    return False


def show(played: Round) -> None:
    for arm, reading in sorted(played.readings.items()):
        last = reading.samples[-1]
        print(
            f"  {arm}: speed {reading.speed or math.nan:.3f} from {last.requests} requests at a load of "
            f"{last.load or 0:.2f}, {last.in_flight:.1f} in flight" + ", noisy" * played.noisy,
            flush=True,
        )


async def main(options: argparse.Namespace) -> None:
    slo = slo_terms(SLO) if options.objective == "throughput" else {}
    spec = TuneSpec(name="any", model="any", objective=options.objective, slo=slo)
    workload = workload_of(options.traffic)
    arms: dict[Arm, Candidate] = {"incumbent": candidate(), "finalist": candidate(**options.finalist)}
    with real_launcher() as (launcher, target):
        unloaded = (
            await launcher.run(
                "Stock", candidate(), workload, lambda running: probe(running.play, options.seed)
            )
        ).value
        goal = OBJECTIVES[spec.goal](
            Setup.model_construct(targets=(target,)), protocol_for(spec, workload, unloaded)
        )
        print(
            f"SLO: {goal.protocol.slo}. A request takes {goal.protocol.unloaded_s:.2f} s at no load.",
            flush=True,
        )
        plant(options.plant)
        if options.alternate:
            launcher.site = replace(launcher.site, may_share=never)
        for seed in range(options.seed, options.seed + options.runs):
            rounds: list[Round] = []

            def keep(played: Round, rounds: list[Round] = rounds) -> None:
                rounds.append(played)
                show(played)

            began = time.monotonic()
            # Pairs step their seed by a thousand.
            contest = Contest(launcher, goal, workload, arms, 100_000 * seed)
            verdict = await confirm_with(contest, spec, options.window, options.pairs, on_round=keep)
            minutes = (time.monotonic() - began) / 60
            print(f"Seed {seed}, {verdict.outcome} after {minutes:.1f} minutes: {verdict.reason}")
            speeds = [(r.readings["incumbent"].speed, r.readings["finalist"].speed) for r in rounds]
            if len(ratios := [math.log(new / old) for old, new in speeds if old and new]) > 1:
                deviation = statistics.stdev(ratios)
                in_a_minute = deviation * math.sqrt(minutes / len(ratios))
                print(
                    f"  Its pairs deviate by {deviation:.1%}, which is {in_a_minute:.1%} for one minute.",
                    flush=True,
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objective", choices=("latency", "throughput"), default="latency")
    parser.add_argument("--traffic", default="chat")
    parser.add_argument("--plant", type=float, default=1.0)
    parser.add_argument("--finalist", type=json.loads, default={}, help="its knobs, as JSON")
    parser.add_argument("--alternate", action="store_true")
    parser.add_argument("--pairs", type=int, default=5, help="at most")
    parser.add_argument("--window", type=float, default=8.0, help="seconds")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--runs", type=int, default=1)
    asyncio.run(main(parser.parse_args()))
