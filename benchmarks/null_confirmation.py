"""Stock confirmed against stock on a real engine. It must not be promoted."""

import argparse
import asyncio
import statistics
import sys

from real_engine import candidate, real_rig, script_of

from api.cli.demo import SLO
from api.cli.order import slo_terms
from profiler.slo import Slo
from profiler.unloaded import drain_s, fix_slo, probe
from tuner.confirmation import Contest
from tuner.decision import decide
from tuner.goals import Throughput
from tuner.records import Confirmation, Protocol, Round, Setup
from tuner.report import GateResult
from tuner.spec import TuneSpec


async def main(pairs: int, window_s: float, seed: int) -> bool:
    script, stock = script_of("coding-agent"), candidate()
    with real_rig() as (rig, target):
        unloaded = (await rig.run("Stock", stock, script, lambda stand: probe(stand.play, seed))).value
        slo = fix_slo(Slo.parse(slo_terms(SLO)), unloaded)
        protocol = Protocol(
            slo=slo,
            unloaded_s=statistics.fmean(unloaded.latencies["e2e"].values),
            drain_s=drain_s(script, slo, unloaded),
            recorded_load=None,
        )
        goal = Throughput(Setup.model_construct(targets=(target,)), protocol)
        contest = Contest(
            rig, goal, script, {"incumbent": stock, "finalist": stock}, pairs, goal.first_load(), seed
        )
        rounds: list[Round] = []
        for _ in range(pairs):
            rounds.append(await contest.play_round(rounds, window_s))
            print({arm: reading.speed for arm, reading in rounds[-1].readings.items()}, flush=True)
    # The gate is waived, so that the statistics alone have to hold the promotion back.
    waived = GateResult(gate="fidelity", verdict="passed", summary="not run")
    confirmation = Confirmation(finalist=0, pairs=pairs, rounds=rounds, gate=waived)
    verdict = decide(confirmation, TuneSpec(name="any", model="any", objective="throughput"), slo)
    print(f"{verdict.outcome}: {verdict.reason}")
    return verdict.outcome != "promoted"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--window", type=float, default=10.0, help="seconds")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    sys.exit(not asyncio.run(main(options.pairs, options.window, options.seed)))
