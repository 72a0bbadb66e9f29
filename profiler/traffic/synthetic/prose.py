"""Traffic about passages of prose: chat, retrieval and batch work."""

import random
import re
from collections.abc import Iterator
from itertools import islice

from profiler.traffic.synthetic.corpus import passages
from profiler.traffic.synthetic.rows import Row, log_normal_wait, message, poisson_starts

_OPENINGS = (
    'I came across this in some documentation: "{}" What does it mean in plain words?',
    'Can you explain this to someone who is new to Python? "{}"',
    'A colleague left me this note: "{}" Why would that matter?',
    '"{}" When would I run into this in my own programs?',
)
_FOLLOW_UPS = (
    'What do you mean by "{}" there?',
    'Could you give me an example that shows "{}"?',
    'I am not sure that I follow the part about "{}". Can you put it another way?',
    'What could go wrong if I ignored what you said about "{}"?',
)
_RAG_INSTRUCTION = (
    "Answer the question from the numbered passages alone. Cite each passage that you use by its number, "
    "keep the answer to a few sentences, and say so if the passages do not hold the answer."
)
_RAG_QUESTIONS = (
    'What do the passages say about "{}"?',
    'Which passage explains "{}", and what does it say?',
    'What should a programmer know about "{}"?',
)
_BATCH_JOBS = (
    "Sum up this text in one sentence.",
    "Rewrite this text for a beginner.",
    "Write two quiz questions on this text.",
    "List the technical terms in this text and define each.",
)


def chat_sessions(seed: int) -> Iterator[list[Row]]:
    rng, supply = random.Random(seed), passages(seed)
    settings = {"max_tokens": 64, "temperature": 0.7}
    for start in poisson_starts(rng, mean_gap_s=30.0):
        if not (drawn := _draw(supply, rng.randint(2, 5))):
            return
        messages = [message("user", rng.choice(_OPENINGS).format(drawn[0]))]
        rows: list[Row] = [{"time": start, "messages": messages, **settings}]
        for reply in drawn[1:]:
            question = rng.choice(_FOLLOW_UPS).format(_topic(reply))
            messages = [*messages, message("assistant", reply), message("user", question)]
            rows.append({"wait": log_normal_wait(rng, median_s=4.0), "messages": messages, **settings})
        yield rows


def rag_sessions(seed: int) -> Iterator[list[Row]]:
    rng, supply = random.Random(seed), passages(seed)
    for start in poisson_starts(rng, mean_gap_s=4.0):
        if not (drawn := _draw(supply, rng.randint(2, 4))):
            return
        context = "".join(f"[{number}] {passage}\n\n" for number, passage in enumerate(drawn, 1))
        question = rng.choice(_RAG_QUESTIONS).format(_topic(rng.choice(drawn)))
        messages = [message("system", _RAG_INSTRUCTION), message("user", context + question)]
        yield [{"time": start, "messages": messages, "max_tokens": 64, "temperature": 0.2}]


def batch_sessions(seed: int) -> Iterator[list[Row]]:
    rng = random.Random(seed)
    for passage in passages(seed):
        messages = [message("user", f"{rng.choice(_BATCH_JOBS)}\n\n{passage}")]
        yield [{"messages": messages, "max_tokens": 96, "temperature": 0.0}]


def _draw(supply: Iterator[str], count: int) -> list[str]:
    """That many passages, or none once they run out."""
    drawn = list(islice(supply, count))
    return drawn if len(drawn) == count else []


def _topic(passage: str) -> str:
    return str(max(re.findall(r"[A-Za-z_]+", passage), key=len))
