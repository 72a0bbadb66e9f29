"""One row of the table as one turn of a replay."""

import json
from collections.abc import Sequence
from itertools import count, islice, pairwise
from typing import Any

import polars as pl

from profiler.traffic.session import Turn
from profiler.traffic.table import Traffic

Row = dict[str, Any]
_FIRST_UNSHARED_ID = 1 << 63
"""The table's ids are all below this."""


class TurnMaker:
    def __init__(self, traffic: Traffic) -> None:
        self.block_tokens = _recorded_tokens_per_block(traffic)
        self.notes: dict[str, None] = {}
        self._traffic = traffic
        self._decoded: dict[int, Any] = {}
        self._unshared_ids = count(_FIRST_UNSHARED_ID)

    def turns(self, rows: Sequence[Row], first_wait_s: float = 0.0) -> tuple[Turn, ...]:
        waits = [first_wait_s, *(self._wait_s(before, row) for before, row in pairwise(rows))]
        return tuple(self._turn(row, wait_s) for row, wait_s in zip(rows, waits, strict=True))

    def _wait_s(self, before: Row, row: Row) -> float:
        if row.get("wait_s") is not None:
            return float(row["wait_s"])
        if "start_ns" not in row:
            return 0.0
        if before.get("latency_s") is None:
            self.notes["Where a call's end is not recorded, the next turn's wait counts from its start."] = (
                None
            )
        return max(float((row["start_ns"] - before["start_ns"]) / 1e9 - (before.get("latency_s") or 0)), 0.0)

    def _turn(self, row: Row, wait_s: float) -> Turn:
        body, input_tokens, output_tokens = self._body(row), row.get("input_tokens"), row.get("output_tokens")
        if body is None and not input_tokens:
            self.notes["Lengths are estimated from text that was not kept."] = None
            input_tokens = row["estimated_input_tokens"]
            output_tokens = output_tokens or row.get("estimated_output_tokens")
        return Turn(
            wait_s, input_tokens, output_tokens, self._blocks(row, input_tokens), body, row.get("model")
        )

    def _blocks(self, row: Row, input_tokens: int | None) -> tuple[int, ...] | None:
        if not (self.block_tokens and input_tokens and row.get("blocks")):
            return None
        if self._traffic.blocks_from_text and row.get("messages") is None:
            self.notes["Shared prefixes are estimated from text that was not kept."] = None
        needed = -(-input_tokens // self.block_tokens)
        known = row["blocks"][:needed]
        return (*known, *islice(self._unshared_ids, needed - len(known)))

    def _body(self, row: Row) -> dict[str, Any] | None:
        if row.get("messages") is None:
            return None
        body = {"messages": [self._value(place) for place in row["messages"]], **self._value(row["settings"])}
        if row.get("tools") is not None:
            body["tools"] = self._value(row["tools"])
        return body

    def _value(self, place: int) -> Any:
        if place not in self._decoded:
            self._decoded[place] = json.loads(self._traffic.texts[place])
        return self._decoded[place]


def _recorded_tokens_per_block(traffic: Traffic) -> int | None:
    if traffic.block_tokens is None:
        return None
    return max(round(traffic.block_tokens * tokens_per_estimated_token(traffic)), 1)


def tokens_per_estimated_token(traffic: Traffic) -> float:
    """Corrects lengths guessed from text, where some requests have both text and a recorded length."""
    if not traffic.blocks_from_text or "input_tokens" not in traffic.requests:
        return 1.0
    both = traffic.requests.select("input_tokens", "estimated_input_tokens").drop_nulls().cast(pl.Int64)
    recorded, estimated = both.filter(pl.col("input_tokens") > 0).sum().row(0)
    return recorded / estimated if estimated else 1.0
