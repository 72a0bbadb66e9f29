"""The prompts that the gates use: the traffic's own, else the user's text, else built-in text."""

import itertools
import random
import textwrap

from profiler.replay.client import Body
from profiler.replay.script import Script
from profiler.traffic.synthetic.presets import PRESETS

PROMPTS = 32
_PASSAGE_CHARACTERS = 400


def gate_prompts(script: Script, seed: int) -> list[Body]:
    rng = random.Random(seed)
    sessions = rng.sample(script.sessions, len(script.sessions))
    # Early turns are the cheap ones; long prompts are another gate's business.
    early = (rng.choice(session.turns[:2]) for session in sessions)
    later = (turn for session in sessions for turn in session.turns[2:])
    own = (turn.body for turn in itertools.chain(early, later) if turn.body)
    passages = textwrap.wrap(
        (script.shaping.text or "")[: PROMPTS * _PASSAGE_CHARACTERS], _PASSAGE_CHARACTERS
    )
    given = ({"messages": [{"role": "user", "content": passage}]} for passage in passages)
    built_in = (row for row in PRESETS["chat"](PROMPTS, seed) if "time" in row)
    return [
        {name: body[name] for name in ("messages", "tools", "tool_choice", "response_format") if name in body}
        for body in itertools.islice(itertools.chain(own, given, built_in), PROMPTS)
    ]
