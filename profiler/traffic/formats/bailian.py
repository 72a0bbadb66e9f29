"""Alibaba Bailian's traces, in which each request names the one before it."""

import polars as pl

from profiler.traffic.formats.base import Format, TraceFile
from profiler.traffic.formats.flat import read_flat

_NAMES = {
    "time": "timestamp",
    "input_tokens": "input_length",
    "output_tokens": "output_length",
    "blocks": "hash_ids",
    "chat": "chat_id",
    "parent": "parent_chat_id",
    "type": "type",
}


def _read(file: TraceFile) -> pl.DataFrame:
    requests = read_flat(file, _NAMES, "s")
    if "type" in requests:
        requests = requests.with_columns(
            has_images=pl.col("type").cast(pl.String).str.to_lowercase() == "image"
        )
    if "chat" in requests and "parent" in requests:
        session = f"{file.number}:" + _roots(file, requests)
        requests = requests.with_columns(session=session.cast(pl.Categorical))
    return requests


def _roots(file: TraceFile, requests: pl.DataFrame) -> pl.Series:
    """A parent that the file lacks acts as the root. Each round doubles the distance followed."""
    chats, parents = (requests[name].cast(pl.String).str.strip_suffix(".0") for name in ("chat", "parent"))
    roots = parents.replace("-1", None).fill_null(chats)
    distinct = chats.is_first_distinct() & chats.is_not_null()
    for _ in range(requests.height.bit_length() + 1):
        further = roots.replace(chats.filter(distinct), roots.filter(distinct))
        if further.equals(roots):
            return roots
        roots = further
    raise file.source.error("parent_chat_id leads in a circle.")


BAILIAN = Format(
    "bailian",
    lambda _, layout: layout.has("chat_id", "parent_chat_id", "input_length"),
    _read,
    usual_block_tokens=16,
)
