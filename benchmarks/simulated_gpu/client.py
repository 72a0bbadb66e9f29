"""The replay's client, answered by a simulated engine. Every launch says the same words."""

import json

from profiler.replay.client import Body, Client, Record
from profiler.replay.clock import Clock
from profiler.streaming.pool import StreamPool
from simulated_gpu.engine import Engine

_TEMPLATE_TOKENS, _PLAIN_ANSWER_TOKENS = 8, 48
_PROMPT_ID = 0


class SimulatedClient(Client):
    def __init__(self, engine: Engine, reasoning_tokens: int = 0) -> None:
        self.url, self.completions_url, self.model = "simulated", "simulated/completions", "simulated"
        self.clock, self._engine, self._reasoning_tokens = Clock(), engine, reasoning_tokens
        self.pool = StreamPool("", processes=1)

    async def __aexit__(self, *_: object) -> None:
        pass

    async def stream(self, body: Body, record: Record) -> None:
        prompt, answer = _prompt_tokens(body), self._answer_tokens(body)
        await self._engine.answer(prompt, answer, record.deltas)
        if self.clock.at(record.deltas[0]) != record.deltas[0]:  # Idle time was skipped.
            record.deltas = list(map(self.clock.at, record.deltas))
        record.ended, record.input_tokens, record.output_tokens = record.deltas[-1], prompt, answer

    async def complete(self, body: Body, session: int | None = None) -> Body:
        prompt, answer = _prompt_tokens(body), self._answer_tokens(body)
        await self._engine.answer(prompt, answer, [])
        reasoned = min(answer, self._reasoning_tokens)
        message = {"reasoning": _text(range(reasoned)) or None, "content": _text(range(reasoned, answer))}
        return self._completion(body, range(answer), prompt, {"message": message})

    async def post(self, body: Body, url: str | None = None) -> bytes:
        if url is None:
            message = (await self.complete(body))["choices"][0]["message"]
            return f"data: {json.dumps({'choices': [{'delta': message}]})}\n\ndata: [DONE]\n\n".encode()
        given = sum(token != _PROMPT_ID for token in body["prompt"])
        await self._engine.answer(len(body["prompt"]), body["max_tokens"], [])
        places = range(given, given + body["max_tokens"])
        return json.dumps(
            self._completion(body, places, len(body["prompt"]), {"text": _text(places)})
        ).encode()

    def _answer_tokens(self, body: Body) -> int:
        natural = self._reasoning_tokens + _PLAIN_ANSWER_TOKENS
        return (
            body["max_tokens"] if body.get("ignore_eos") else min(natural, body.get("max_tokens") or natural)
        )

    def _completion(self, body: Body, places: range, prompt: int, choice: Body) -> Body:
        is_whole = places.stop >= self._reasoning_tokens + _PLAIN_ANSWER_TOKENS
        choice |= {"finish_reason": "stop" if is_whole else "length", "token_ids": [1 + n for n in places]}
        if body.get("logprobs"):
            steps = ({"token": _text([place]), "logprob": 0.0} for place in places)
            choice["logprobs"] = {"content": [step | {"top_logprobs": [step]} for step in steps]}
        usage = {"prompt_tokens": prompt, "completion_tokens": len(places)}
        return {"choices": [choice], "usage": usage, "prompt_token_ids": [_PROMPT_ID] * prompt}


def _prompt_tokens(body: Body) -> int:
    """A word is a token."""
    words = sum(str(message.get("content")).count(" ") + 1 for message in body["messages"])
    return _TEMPLATE_TOKENS + words + str(body.get("tools", "")).count(" ")


def _text(places: range | list[int]) -> str:
    return "".join(f" w{place % 97}" for place in places)
