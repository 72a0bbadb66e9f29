"""The one-pass curve against a cache that is simulated."""

import random
from collections import OrderedDict

import numpy as np
import polars as pl
import pytest

from profiler.traffic.blocks import chain
from profiler.traffic.hit_curve import measure_reuse

BLOCK = 4


def simulated_hit_tokens(prompts: list[list[int]], lengths: list[int], capacity: int) -> int:
    cache: OrderedDict[tuple[int, ...], None] = OrderedDict()
    hits = 0
    for ids, length in zip(prompts, lengths, strict=True):
        prefixes = [tuple(ids[: depth + 1]) for depth in range(len(ids))]
        held = next((depth for depth, prefix in enumerate(prefixes) if prefix not in cache), len(ids))
        hits += min(held * BLOCK, length)
        for prefix in reversed(prefixes):
            cache[prefix] = None
            cache.move_to_end(prefix)
        while len(cache) > capacity:
            cache.popitem(last=False)
    return hits


@pytest.mark.parametrize("seed", range(25))
def test_the_curve_equals_an_lru_cache_at_every_size(seed: int) -> None:
    rng = random.Random(seed)
    prompts: list[list[int]] = [[0]]
    for _ in range(rng.randint(1, 40)):
        prompts.append(rng.choice(prompts)[: rng.randint(0, 9)] + rng.choices(range(3), k=rng.randint(0, 4)))
    lengths = [max(len(ids) * BLOCK - rng.randrange(BLOCK), 0) for ids in prompts]
    reuse = measure_reuse(chain(pl.Series(prompts, dtype=pl.List(pl.UInt64)), 0), np.array(lengths), BLOCK)

    hits = [simulated_hit_tokens(prompts, lengths, size) for size in range(reuse.distinct_blocks + 1)]
    assert [reuse.hit_ratio(size * BLOCK) for size in range(len(hits))] == [n / sum(lengths) for n in hits]
    assert reuse.kv_tokens_for(1.0) == hits.index(hits[-1]) * BLOCK
