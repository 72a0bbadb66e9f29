"""Mooncake's traces, and the tools that reuse their layout."""

import polars as pl

from profiler.traffic.formats.base import Format, TraceFile
from profiler.traffic.formats.flat import read_flat

_NAMES = {
    "time": "timestamp",
    "input_tokens": "input_length",
    "output_tokens": "output_length",
    "blocks": "hash_ids",
    "session": "session_id",
    "wait_s": "delay",
    "model": "model",
}


def _read(file: TraceFile) -> pl.DataFrame:
    requests = read_flat(file, _NAMES, "ms")
    if "start_ns" in requests and not file.reading.time_unit and (requests["start_ns"] % 10**6 != 0).any():
        file.reading.notes.append(
            "Times have fractions. If they are seconds from the start, give --time-unit s."
        )
    return requests.with_columns(pl.col("wait_s") / 1000) if "wait_s" in requests else requests


MOONCAKE = Format(
    "mooncake", lambda _, layout: layout.has("input_length", "output_length"), _read, usual_block_tokens=512
)
