"""False alarms and detection on random halves of real traces.

python -m benchmarks.drift TRACE...
"""

import argparse
import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from profiler.traffic.blocks import flatten, unflatten
from profiler.traffic.drift import compare
from profiler.traffic.profile import profile_traffic
from profiler.traffic.reading import read_traffic
from profiler.traffic.table import Traffic


def halves(traffic: Traffic, rng: np.random.Generator) -> list[Traffic]:
    """By session where the trace names them, since those are what comes and goes."""
    units = traffic.requests.get_column("session", default=pl.int_range(len(traffic), eager=True))
    places = np.unique(units.to_physical().fill_null(0).to_numpy(), return_inverse=True)[1]
    first = (rng.permutation(places.max() + 1) % 2 == 0)[places]
    return [replace(traffic, requests=traffic.requests.filter(side)) for side in (first, ~first)]


def changed(traffic: Traffic) -> dict[str, tuple[str, Traffic]]:
    """Each change that this trace can show, with the words that must be among the reasons."""
    requests = traffic.requests
    longer = requests.with_columns(pl.col("^(estimated_)?input_tokens$") * 2)
    blocks = traffic.block_tokens and 2 * traffic.block_tokens
    found = {"prompts twice as long": ("prompt", replace(traffic, requests=longer, block_tokens=blocks))}
    if traffic.has_arrivals:
        sooner = requests.with_columns(pl.col("start_ns") // 2)
        found["twice the rate"] = ("rate", replace(traffic, requests=sooner))
    if "blocks" in requests:
        ids, counts = flatten(requests["blocks"])
        unshared = requests.with_columns(blocks=unflatten(np.arange(ids.size, dtype=np.uint64), counts))
        found["lost prefix sharing"] = ("prefix", replace(traffic, requests=unshared))
    return found


def rates(path: Path, splits: int, seed: int) -> dict[str, float]:
    traffic, rng, fired = read_traffic([path]), np.random.default_rng(seed), Counter()
    for _ in range(splits):
        first, second = halves(traffic, rng)
        old = profile_traffic(first)
        fired["false alarms"] += compare(old, profile_traffic(second)).drifted
        for name, (word, other) in changed(second).items():
            fired[name] += any(word in reason for reason in compare(old, profile_traffic(other)).reasons)
    sessions = traffic.requests["session"].n_unique() if "session" in traffic.requests else None
    return {"requests": len(traffic), "sessions": sessions} | {name: n / splits for name, n in fired.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path)
    parser.add_argument("--splits", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for trace in options.traces:
        print(json.dumps({"trace": trace.name} | rates(trace, options.splits, options.seed)), flush=True)
