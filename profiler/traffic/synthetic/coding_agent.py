"""An agent that reads its way through a source file: a shared prefix, growing turns, short tool waits."""

import json
import random
from collections.abc import Iterator

from profiler.traffic.synthetic.corpus import Excerpt, excerpts_by_file
from profiler.traffic.synthetic.rows import Message, Row, log_normal_wait, message, poisson_starts

_SYSTEM = (
    "You are a careful coding agent at work in a large Python repository. You are given one task at a time, "
    "and you finish it by reading the code with the tools provided. Look before you conclude: read the lines "
    "that matter, follow names to their definitions, and check how callers use them. Call one tool in each "
    "step, and say in one short sentence why you call it. Never guess what a file holds, and never invent "
    "a function, an argument or a line number. Prefer the smallest change that solves the problem, keep the "
    "style of the code around it, and leave public behaviour as it is unless the task asks otherwise. When "
    "you know enough, stop calling tools and answer plainly: what you found, where it is, what you would "
    "change, and what could break."
)
_GOALS = (
    "A user reports that `{name}` in {path} misbehaves on empty input.",
    "We want to add type annotations to `{name}` in {path}.",
    "A profile shows much time spent around `{name}` in {path}.",
    "The documentation of `{name}` in {path} may be out of date.",
    "We plan to split `{name}` in {path} into smaller parts.",
    "No test covers the error paths near `{name}` in {path}.",
)
_ASKS = (
    "Read the code from line {line} on, and tell me what has to change and why.",
    "Start at line {line}, work out what it does, and propose the smallest safe patch.",
    "Begin near line {line} and list the cases that we must take care not to break.",
    "Go through it from line {line}, then sum up the risks for whoever reviews the change.",
)
_THOUGHTS = (
    "I need to see more of `{name}`.",
    "Next I will check `{name}`.",
    "The answer may lie in `{name}`.",
    "Let me follow this into `{name}`.",
    "Line {line} should show what happens next.",
    "That leaves the part at line {line}.",
    "Now for how `{name}` goes on.",
    "Before deciding, I will read line {line}.",
)


def _tool(name: str, description: str, /, **parameters: str) -> Row:
    schema = {
        "type": "object",
        "properties": {key: {"type": kind} for key, kind in parameters.items()},
        "required": list(parameters),
    }
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


_TOOLS = [
    _tool("read_file", "Read a few lines of a file.", path="string", line="integer"),
    _tool("search", "Find text in the repository.", text="string"),
    _tool("show_definition", "Show a function or a class.", name="string"),
]


def sessions(seed: int) -> Iterator[list[Row]]:
    rng = random.Random(seed)
    readings = list(_readings(rng))
    rng.shuffle(readings)
    for reading, start in zip(readings, poisson_starts(rng, mean_gap_s=8.0), strict=False):
        task = _fill(f"{rng.choice(_GOALS)} {rng.choice(_ASKS)}", reading[0])
        messages = [message("system", _SYSTEM), message("user", task)]
        rows = [{"time": start, **_request(messages)}]
        for step, excerpt in enumerate(reading):
            messages = [*messages, *_tool_exchange(rng, f"call_{step}", excerpt)]
            rows.append({"wait": log_normal_wait(rng, median_s=0.7), **_request(messages)})
        yield rows


def _readings(rng: random.Random) -> Iterator[tuple[Excerpt, ...]]:
    """Runs of neighbouring excerpts, one run for each session."""
    for excerpts in excerpts_by_file():
        start = 0
        while (end := start + rng.randint(6, 12)) <= len(excerpts):
            yield excerpts[start:end]
            start = end


def _tool_exchange(rng: random.Random, call_id: str, excerpt: Excerpt) -> list[Message]:
    calls: list[tuple[str, Row]] = [
        ("read_file", {"path": excerpt.path, "line": excerpt.line}),
        ("search", {"text": max(excerpt.text.split(), key=len)[:30]}),
        ("show_definition", {"name": excerpt.definition}),
    ]
    [(name, arguments)] = rng.choices(calls, weights=(4, 1, 1))
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return [
        {**message("assistant", _fill(rng.choice(_THOUGHTS), excerpt)), "tool_calls": [call]},
        {**message("tool", excerpt.text), "tool_call_id": call_id},
    ]


def _fill(sentence: str, excerpt: Excerpt) -> str:
    return sentence.format(name=excerpt.definition, path=excerpt.path, line=excerpt.line)


def _request(messages: list[Message]) -> Row:
    return {"messages": messages, "tools": _TOOLS, "max_tokens": 32, "temperature": 0.2}
