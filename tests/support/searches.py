"""Searches whose trials are decided by a function, without noise."""

from dataclasses import replace

from profiler.demand import Demand
from search_space.candidate import Candidate
from tests.support.builders import make_sample, make_target
from tuner.records import Duel, Reading, TrialResult
from tuner.search.beliefs import Effects
from tuner.search.landscape import Landscape
from tuner.search.proposer import Outlook, Search
from tuner.search.risks import Risks

STOCK = Candidate(engine="llama-server")
TARGET = make_target(without=("--cache-ram", "-cram"), draft=True)
DEMAND = Demand(prompt_tokens=500, output_tokens=100)
READING = Reading(samples=[make_sample(load=None, tokens_per_s=10, e2e=1.0)], speed=1.0)


def outlook(targets=(TARGET,), incumbent=STOCK, demand=DEMAND, memories=(), barred=(), **options) -> Outlook:
    stocks = [(target, Candidate(engine=target.build.engine)) for target in targets]
    landscape = Landscape(stocks, incumbent, demand, **{"in_flight": 4.0} | options)
    known = (kind.remembered(landscape, memories) for kind in (Effects, Risks))
    return Outlook(landscape, *known, READING, barred)


def searched(judge, trials=40, seed=0, **options) -> Search:
    """`judge` gives a candidate's speed, or else the result of its trial."""
    search = Search(outlook(**options), [], seed)
    while trial := search.propose(trials - len(search.trials)):
        leader = search.leader
        if not isinstance(result := judge(trial.candidate), TrialResult):
            lead = result / judge(leader.candidate)
            duel = Duel(rival=leader.number, lead=lead, noise=0.01, predicted=search.predicted(trial))
            wins = lead > (0.99 if trial.aim.undoes else 1.01)
            status = "passed" if wins else "stopped_early"
            result = TrialResult(status=status, score=leader.result.score * lead, duel=duel, reading=READING)
        search = Search(search.outlook, [*search.trials, replace(trial, result=result)], seed)
    return search
