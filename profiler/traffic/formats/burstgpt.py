"""BurstGPT's traces. The third file adds sessions and latencies."""

import polars as pl

from profiler.traffic.formats.base import Format, TraceFile
from profiler.traffic.formats.flat import read_flat

_NAMES = {
    "time": "Timestamp",
    "input_tokens": "Request tokens",
    "output_tokens": "Response tokens",
    "model": "Model",
    "session": "Session ID",
    "latency_s": "Elapsed time",
}


def _read(file: TraceFile) -> pl.DataFrame:
    requests = read_flat(file, _NAMES, "s")
    if "output_tokens" not in requests:
        return requests
    return requests.with_columns(failed=pl.col("output_tokens") == 0)


BURSTGPT = Format(
    "burstgpt", lambda _, layout: layout.has("Timestamp", "Request tokens", "Response tokens"), _read
)
