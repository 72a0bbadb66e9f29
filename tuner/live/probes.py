"""Requests of Trimtab's own, to warm a new engine and to compare it where no user gives evidence."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Sequence

from deployer.routes import Outcome, Upstream
from profiler.replay.client import Body, Client, Record
from profiler.sample import request_latencies

_ANSWER_TOKENS = 24
_LIMIT_S = 120.0
_FAILURES_THAT_END_IT = 6


async def probe(
    engines: Sequence[Upstream], model: str, prompts: Sequence[Body], key: str | None
) -> list[list[Outcome]]:
    """Each engine gets each prompt, one at a time and in alternating order."""
    outcomes: list[list[Outcome]] = [[] for _ in engines]
    async with contextlib.AsyncExitStack() as stack:
        clients = [
            await stack.enter_async_context(Client(own.url, model, key if own.is_relayed else None))
            for own in engines
        ]
        for number, prompt in enumerate(map(_unseen, prompts)):
            for place in list(range(len(engines)))[:: -1 if number % 2 else 1]:
                if sum(own.failed for own in outcomes[place]) < _FAILURES_THAT_END_IT:
                    outcomes[place].append(await _send(clients[place], prompt, engines[place].deployment_id))
    return outcomes


def _unseen(prompt: Body) -> Body:
    """The incumbent may hold a recorded prompt in its cache, which would flatter it."""
    first, *rest = prompt["messages"]
    if isinstance(first.get("content"), str):
        first = first | {"content": f"[{secrets.token_hex(3)}] {first['content']}"}
    return prompt | {"messages": [first, *rest], "max_tokens": _ANSWER_TOKENS, "temperature": 0}


async def _send(client: Client, body: Body, deployment_id: str) -> Outcome:
    record = Record(time.monotonic())
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_LIMIT_S):
            await client.stream(body, record)
    if not record.succeeded:
        return Outcome(at=time.time(), deployment=deployment_id, failed=True)
    times = {metric: own[0] for metric, own in request_latencies(record).items() if own and metric != "itl"}
    return Outcome.model_validate({"at": time.time(), "deployment": deployment_id, **times})
