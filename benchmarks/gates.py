"""The five gates on the real engine: a second launch of stock, and candidates that are each damaged one way.

python -m benchmarks.gates
"""

import asyncio
import json
from dataclasses import replace

from benchmarks.real_engine import candidate, real_rig, script_of, tell
from tuner.gates import fidelity
from tuner.gates.exam import Exam, demands_of
from tuner.gates.prompts import gate_prompts

LIMITS = fidelity.Limits(max_kl=0.01, min_agreement=0.95)
CONTEXT, LONG_TOKENS = 4096, 640
CANDIDATES = {
    "stock again": candidate(),
    "Q8_0, n-gram drafts": candidate(weights="Q8_0", speculation="ngram-simple", ngram_match=3),
    "wrong RoPE base": candidate("--rope-freq-base", "300"),
    "a KV cache of 512 tokens": candidate("--ctx-size", "512"),
}


async def main() -> None:
    script, results = script_of("chat"), {}
    demands = replace(demands_of(script, CONTEXT, CONTEXT), longest_tokens=LONG_TOKENS, overload_s=5)
    exam = Exam.of(script, [], demands, seed=0)

    async def as_reference(stand):
        # It meets every drill once, and not each candidate's own.
        return await fidelity.ask(stand.client, gate_prompts(script, 0)), await exam.sit(stand.client, tell)

    async def as_candidate(stand):
        first = await fidelity.check(stand.client, expected, LIMITS, whole=True)
        return [first, *exam.judge(reference, await exam.sit(stand.client, tell), LIMITS, tolerance=0.01)]

    with real_rig(CONTEXT) as (rig, _):
        expected, reference = (await rig.run("reference", candidate(), script, as_reference)).value
        for name, own in CANDIDATES.items():
            gates = (await rig.run("candidate", own, script, as_candidate)).value
            results[name] = {gate.gate: f"{gate.verdict}: {gate.summary}" for gate in gates}
            tell(json.dumps({name: results[name]}, indent=2))
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    asyncio.run(main())
