"""Sessions inferred from prompts that extend earlier prompts."""

from collections.abc import Sequence

import polars as pl

from profiler.traffic.table import Traffic

MAX_BRANCHES = 12
"""A prefix with more continuations than this is a template that many share, not one conversation."""


def prompt_tokens(traffic: Traffic, requests: pl.DataFrame) -> pl.Series:
    """Prompt lengths in the tokens that the block ids count in."""
    return requests["estimated_input_tokens" if traffic.blocks_from_text else "input_tokens"].fill_null(0)


def infer_sessions(traffic: Traffic, requests: pl.DataFrame) -> list[int]:
    """For each request, the row of its session's first request. Needs `blocks`."""
    assert traffic.block_tokens
    prompts: list[list[int]] = [ids or [] for ids in requests["blocks"].to_list()]
    tokens = prompt_tokens(traffic, requests).to_list()
    starts = requests["start_ns"].to_list() if "start_ns" in requests else range(len(prompts))
    common, templates = _depth_shared_by_all(prompts), _templates(requests["blocks"])
    ending_in: dict[int, int] = {}
    sessions: list[int] = []
    for row, ids in enumerate(prompts):
        earlier = (ending_in[block] for block in ids if block in ending_in)
        # A repeat of the same prompt, or one sent at the same moment, did not wait for an answer.
        parent = max(
            (e for e in earlier if tokens[e] < tokens[row] and starts[e] < starts[row]), default=None
        )
        sessions.append(row if parent is None else sessions[parent])
        full = min(tokens[row] // traffic.block_tokens, len(ids))
        if full > common and ids[full - 1] not in templates:
            ending_in[ids[full - 1]] = row
    return sessions


def _depth_shared_by_all(prompts: Sequence[list[int]]) -> int:
    known = [ids for ids in prompts if ids]
    if not known:
        return 0
    low, high = min(known), max(known)
    return next((depth for depth, (a, b) in enumerate(zip(low, high, strict=False)) if a != b), len(low))


def _templates(blocks: pl.Series) -> set[int]:
    """Blocks with many continuations, and all that lead up to them."""
    uses = blocks.to_frame("block").with_row_index().explode("block", empty_as_null=False).drop_nulls()
    parent = pl.when(pl.col("index") == pl.col("index").shift()).then(pl.col("block").shift())
    links = uses.select("block", parent=parent).drop_nulls().unique("block")
    forks = links.group_by("parent").len().filter(pl.col("len") > MAX_BRANCHES)["parent"]
    next_fork = pl.when(pl.col("block").is_in(forks.implode())).then("index").backward_fill()
    return set(uses.filter(next_fork == pl.col("index"))["block"].unique())
