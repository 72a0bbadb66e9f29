"""Times `trimtab profile` on large generated traces. Exits 1 if a target is missed."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

MAX_SECONDS = 30
MAX_GROWTH = 12
"""How many times as long ten times the input may take."""
BLOCK_TOKENS = 512


def write_mooncake(path: Path, requests: int) -> None:
    """Like the conversation trace: about 24 blocks a prompt, of which over a third were seen before."""
    import numpy as np

    rng = np.random.default_rng(0)
    recent: list[list[int]] = [[0]] * 2000
    added, places = (
        rng.geometric(1 / 15, requests).tolist(),
        rng.integers(len(recent), size=requests).tolist(),
    )
    continues, next_id = (rng.random(requests) < 0.38).tolist(), 1
    with path.open("w") as file:
        for row in range(requests):
            ids = [*(recent[places[row]] if continues[row] else [0]), *range(next_id, next_id + added[row])]
            recent[places[row]], next_id = ids, next_id + added[row]
            request = {
                "timestamp": row * 300,
                "input_length": len(ids) * BLOCK_TOKENS - row % BLOCK_TOKENS,
                "output_length": 1 + row % 700,
                "hash_ids": ids,
            }
            file.write(json.dumps(request) + "\n")


def write_azure(path: Path, requests: int) -> None:
    import numpy as np
    import polars as pl

    rng = np.random.default_rng(0)
    micros = 1_715_472_000_000_000 + np.cumsum(rng.exponential(30_000, requests)).astype(np.int64)
    pl.DataFrame(
        {
            "TIMESTAMP": pl.Series(micros).cast(pl.Datetime("us", "UTC")),
            "ContextTokens": rng.geometric(1 / 2000, requests),
            "GeneratedTokens": rng.geometric(1 / 150, requests),
        }
    ).write_csv(path, datetime_format="%Y-%m-%d %H:%M:%S%.6f%:z")


@dataclass(frozen=True)
class Case:
    name: str
    write: Callable[[Path, int], None]
    requests: int
    max_mib: int


@dataclass(frozen=True)
class Result:
    name: str
    requests: int
    seconds: float
    peak_mib: float
    growth: float
    met: bool


CASES = (
    Case("Mooncake JSONL", write_mooncake, 1_000_000, 2048),
    Case("Azure CSV", write_azure, 10_000_000, 1024),
)


def measure(case: Case, requests: int) -> tuple[float, float]:
    """Wall seconds and peak MiB of the command, start-up included."""
    with tempfile.TemporaryDirectory() as folder:
        trace, answer = Path(folder, "trace"), Path(folder, "profile.json")
        # A child's peak starts from its parent's, so this process must stay small.
        with ProcessPoolExecutor(1) as writer:
            writer.submit(case.write, trace, requests).result()
        with answer.open("w") as output:
            start = time.perf_counter()
            command = [sys.executable, "-P", "-m", "api.cli", "profile", str(trace), "--json"]
            _, status, usage = os.wait4(subprocess.Popen(command, stdout=output).pid, 0)
            seconds = time.perf_counter() - start
        if status or json.loads(answer.read_text())["requests"] != requests:
            sys.exit(f"{case.name}: trimtab profile did not read all {requests:,} requests.")
    return seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def run(case: Case) -> Result:
    tenth_seconds, _ = measure(case, case.requests // 10)
    seconds, peak_mib = measure(case, case.requests)
    growth = seconds / tenth_seconds
    met = seconds <= MAX_SECONDS and peak_mib <= case.max_mib and growth <= MAX_GROWTH
    return Result(case.name, case.requests, seconds, peak_mib, growth, met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    as_json = parser.parse_args().json
    results = [run(case) for case in CASES]
    if as_json:
        print(json.dumps([asdict(result) for result in results], indent=2))
    else:
        for case, result in zip(CASES, results, strict=True):
            print(
                f"{case.name}, {case.requests:,} requests: {result.seconds:.1f} s (limit {MAX_SECONDS}), "
                f"{result.peak_mib:,.0f} MiB (limit {case.max_mib:,}), {result.growth:.1f} times "
                f"a tenth's time (limit {MAX_GROWTH}): {'met' if result.met else 'MISSED'}"
            )
    return 0 if all(result.met for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
