"""Mistakes that other trace readers have made."""

import pytest

from profiler.traffic.grouping import to_workload
from profiler.traffic.profile import profile_traffic
from tests.profiler.traffic.builders import (
    Read,
    Row,
    jsonl,
    mooncake,
    otlp,
    span,
    subagent,
    user,
    weka,
    weka_call,
)


def test_fractions_of_a_second_are_kept(read: Read) -> None:
    rows = "".join(f"2023-11-16 18:17:03.{fraction},10,1\n" for fraction in ("0000010", "0000030", "9799600"))
    sessions = to_workload(read("TIMESTAMP,ContextTokens,GeneratedTokens\n" + rows)).sessions
    assert [session.start_s for session in sessions] == [0, 0.000002, 0.979959]


def test_history_is_added_only_where_rows_lack_it(read: Read) -> None:
    whole = [user("a"), {"role": "assistant", "content": "b"}, user("c")]
    of_prompts = jsonl({"session": "s", "messages": whole[:1]}, {"session": "s", "messages": whole})
    of_messages = jsonl(*({"conversation_id": "s", "turn": n} | m for n, m in enumerate(whole, 1)))
    for content in (of_prompts, of_messages):
        turns = to_workload(read(content)).sessions[0].turns
        assert [turn.body for turn in turns] == [{"messages": whole[:1]}, {"messages": whole}]


def test_context_can_shrink(read: Read) -> None:
    traffic = read(jsonl(weka(weka_call(0, [1, 2, 3]), weka_call(5, [1, 9]))))
    first, second = to_workload(traffic).sessions[0].turns
    assert (first.input_tokens, second.input_tokens) == (192, 128)
    assert profile_traffic(traffic).prefix_hit_ratio == 64 / 320


def test_the_subagents_clock_is_decided_once_for_all_files(read: Read) -> None:
    clear = jsonl(weka(weka_call(0, [1]), subagent(10, weka_call(0, [2]))))
    unclear = jsonl(weka(weka_call(0, [1]), subagent(20, weka_call(30, [2]))))
    assert profile_traffic(read(unclear)).duration_s == 30
    assert profile_traffic(read(unclear, clear)).duration_s == 50
    assert profile_traffic(read(unclear, subagent_clock="spawn")).duration_s == 50


def test_unknown_fields_are_ignored(read: Read) -> None:
    row = mooncake(0, 600, [1, 2])
    assert read(jsonl(row | {"tenant": {"tags": [1, "x"]}})).requests.equals(read(jsonl(row)).requests)


def test_ids_that_differ_only_in_their_high_bits_stay_distinct(read: Read) -> None:
    ids = [1, 2**32 + 1, 2**63 + 1, 2**64 - 1, 2**64 - 2, 2**64 - 2]
    traffic = read(jsonl(*(mooncake(ms, 512, [block]) for ms, block in enumerate(ids))))
    assert profile_traffic(traffic).prefix_hit_ratio == 1 / 6


def test_a_block_may_be_partial_in_one_row_and_full_in_another(read: Read) -> None:
    traffic = read(jsonl(mooncake(0, 1024, [1, 2]), mooncake(1, 600, [1, 2])))
    full, partial = (turn for session in to_workload(traffic).sessions for turn in session.turns)
    assert (partial.input_tokens, partial.blocks) == (600, full.blocks)
    assert profile_traffic(traffic).prefix_hit_ratio == 600 / 1624


@pytest.mark.parametrize("size", [16, 100, 512])
def test_the_block_size_is_inferred_and_can_be_given(read: Read, size: int) -> None:
    content = jsonl(*(mooncake(n, n * size - n % 2, list(range(n))) for n in (2, 7, 40)))
    assert read(content).block_tokens == size
    assert read(content, block_tokens=8).block_tokens == 8


def test_usage_on_nested_spans_is_counted_once(read: Read) -> None:
    outer = otlp(span("agent", "", {"gen_ai.usage.input_tokens": 30}), span("step", "agent", {}))
    inner = otlp(
        span("a", "step", {"gen_ai.usage.input_tokens": 10}),
        span("b", "step", {"llm.token_count.prompt": 20}),
    )
    assert read(jsonl(inner, outer, inner)).requests["input_tokens"].to_list() == [10, 20]


def test_cached_tokens_are_counted_once_in_either_convention(read: Read) -> None:
    def langfuse(usage: Row) -> Row:
        return {"type": "GENERATION", "start_time": "2025-01-31T10:00:00Z", "usage_details": usage}

    for row in (
        otlp(span("a", "", {"gen_ai.usage.input_tokens": 100, "gen_ai.usage.cache_read.input_tokens": 60})),
        langfuse({"input": 40, "input_cache_read": 60, "total": 160}),
        langfuse({"input": 100, "prompt_details.cache_read": 60}),
    ):
        traffic = read(jsonl(row))
        assert traffic.requests["input_tokens"].to_list() == [100]
        assert profile_traffic(traffic).recorded_hit_ratio == 0.6
