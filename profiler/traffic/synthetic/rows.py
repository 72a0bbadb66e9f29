"""What the presets share: rows of Trimtab's JSONL, and their times."""

import math
import random
from collections.abc import Iterator
from typing import Any

Row = dict[str, Any]
Message = dict[str, Any]


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def poisson_starts(rng: random.Random, mean_gap_s: float) -> Iterator[float]:
    now = 0.0
    while True:
        yield round(now, 3)
        now += rng.expovariate(1 / mean_gap_s)


def log_normal_wait(rng: random.Random, median_s: float) -> float:
    return round(rng.lognormvariate(math.log(median_s), 0.6), 3)
