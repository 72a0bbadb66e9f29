"""Trimtab's own search, race and confirmation, on a bench."""

import math
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

from replayed.bench import Bench
from tuner.confirmation import Contest
from tuner.decision import decide
from tuner.records import Confirmation, Memory, Round, TrialResult
from tuner.report import GateResult
from tuner.rig import EngineError
from tuner.search.beliefs import Effects
from tuner.search.landscape import Landscape
from tuner.search.proposer import Outlook, Search
from tuner.search.race import Race
from tuner.search.risks import Risks
from tuner.spec import TuneSpec

_PAIRS = 5


def landscape_of(bench: Bench) -> Landscape:
    """Seeds may share it: it remembers predictions, and nothing that was measured."""
    world, curve = bench.world, bench.world.behaviour(bench.incumbent.knobs).curve
    assert curve
    past_the_edge = curve.figures[curve.figures[:, 1] > 0]
    is_latency = world.objective == "latency"
    return Landscape(
        [(world.target, bench.stock)],
        bench.incumbent,
        world.demand,
        in_flight=1.0
        if is_latency
        else math.exp((past_the_edge if len(past_the_edge) else curve.figures)[0, 2]),
        for_latency=is_latency,
        remedies=world.remedies,
    )


async def searching(
    bench: Bench, landscape: Landscape, most_trials: int, memories: Sequence[Memory] = ()
) -> AsyncIterator[Search]:
    """Yields the search at its start, and after each trial."""
    effects, risks = Effects.remembered(landscape, memories), Risks.remembered(landscape, memories)
    search = Search(Outlook(landscape, effects, risks, await bench.baseline(), ()), [], bench.seed)
    growth = TuneSpec.model_fields["max_tail_growth"].default
    yield search
    while trial := search.propose(most_trials - len(search.trials)):
        race = Race(bench, bench.goal, None, bench.world.window_s, search, trial, bench.gate, growth)
        try:
            result = (await race.run()).value
        except EngineError as error:
            result = TrialResult(status="crashed", failure=error.kind)
        search = Search(search.outlook, [*search.trials, replace(trial, result=result)], bench.seed)
        yield search


async def finished(bench: Bench, landscape: Landscape, most_trials: int) -> Search:
    return [search async for search in searching(bench, landscape, most_trials)][-1]


async def is_promoted(bench: Bench, search: Search) -> bool:
    """The gates are waived, so that the statistics alone must hold a promotion back."""
    if not search.leader.number:
        return False
    arms = {"incumbent": bench.incumbent, "finalist": search.leader.candidate}
    contest = Contest(bench, bench.goal, None, arms, _PAIRS, search.outlook.incumbent.load, bench.seed)
    rounds: list[Round] = []
    for _ in range(_PAIRS):
        rounds.append(await contest.play_round(rounds, bench.world.window_s))
    waived = GateResult(gate="fidelity", verdict="passed", summary="")
    confirmation = Confirmation(finalist=search.leader.number, pairs=_PAIRS, rounds=rounds, gate=waived)
    spec = TuneSpec.model_construct(objective=bench.world.objective)
    return decide(confirmation, spec, bench.world.protocol.slo).outcome == "promoted"
