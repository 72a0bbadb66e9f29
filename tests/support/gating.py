"""All gates on two scripted servers."""

from dataclasses import replace

from profiler.replay.client import Client
from tests.support.builders import make_workload, text_sessions
from tests.support.scripted_server import scripted
from tuner.gates import built_in
from tuner.gates.limits import Limits
from tuner.gates.reliability import Demands
from tuner.gates.servers import gate_servers

STRICT = Limits(max_kl=0.01, min_agreement=0.95)
FACTS = {case.prompt["messages"][0]["content"]: case.contains[0] for case in built_in.task_cases()}
SOUND = {"facts": FACTS, "slots": 6, "token_s": 0.0005}
DEMANDS = Demands(burst=12, typical_tokens=60, longest_tokens=600, kv_tokens=2400, overload_s=0.05)
_HANGS = {"dies_above", "leaks_slots"}


async def gated(stock=None, workload=None, cases=(), limits=STRICT, **damage):
    """Both servers have the traits in `stock`, and the candidate `damage` too."""
    traits = SOUND | (stock or {})
    # A busy machine can outlast a short limit, so only a server that is to hang gets one.
    demands = replace(DEMANDS, patience_s=1.5) if _HANGS & {*traits, *damage} else DEMANDS
    async with (
        scripted(**traits) as reference,
        scripted(**traits | {"launch": 1} | damage) as candidate,
        Client(reference.url, "m") as reference_client,
        Client(candidate.url, "m") as candidate_client,
    ):
        workload = workload or make_workload(text_sessions(40))
        return await gate_servers(
            candidate_client, reference_client, workload, cases, demands, limits, 0.01, 0, lambda _: None
        )


def blocking(found):
    return {gate.gate: gate.summary for gate in found.gates if gate.blocks}
