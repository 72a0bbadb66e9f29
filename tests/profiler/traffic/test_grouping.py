"""Requests grouped into the sessions of a replay."""

from profiler.traffic.grouping import to_workload
from profiler.traffic.profile import profile_traffic
from tests.profiler.traffic.builders import (
    Read,
    jsonl,
    mooncake,
    subagent,
    weka,
    weka_call,
)


def test_a_turn_waits_for_its_subagent_but_not_for_the_subagents_recorded_time(read: Read) -> None:
    trace = weka(
        weka_call(0, [1]),
        subagent(3, weka_call(0, [2]), weka_call(10, [2, 3], think_time=9)),
        subagent(4, weka_call(0, [4]), status="async_launched"),
        weka_call(16, [1, 5], think_time=15),
    )
    (session,) = to_workload(read(jsonl(trace))).sessions
    awaited, background = session.subagents
    assert (awaited.after_turn, awaited.before_turn, background.before_turn) == (0, 1, None)
    assert [turn.wait_s for turn in awaited.turns] == [2, 9]
    assert [turn.wait_s for turn in session.turns] == [0, 2]


def test_a_wait_counts_from_the_end_of_the_turn_before(read: Read) -> None:
    traffic = read("time,session,input_tokens,latency_s\n100,a,5,4\n103,b,5,1\n110,a,9,1\n", time_unit="s")
    first, second = to_workload(traffic).sessions
    assert (first.start_s, second.start_s, first.turns[1].wait_s) == (0, 3, 6)


def test_sessions_are_inferred_from_extended_prompts_but_not_from_a_shared_start(read: Read) -> None:
    prompts = [[0, 1], [0, 2], [0, 1, 3], [0], [0, 4], [0, 1, 3, 5]]
    traffic = read(jsonl(*(mooncake(ms, 512 * len(ids), ids) for ms, ids in enumerate(prompts))))
    assert [len(session.turns) for session in to_workload(traffic).sessions] == [3, 1, 1, 1]
    profile = profile_traffic(traffic)
    assert (profile.sessions, profile.inferred_sessions) == (None, 4)


def test_a_long_recording_is_cut_to_its_busiest_stretch_and_says_so(read: Read) -> None:
    traffic = read(jsonl(*({"time": s, "input_tokens": s} for s in (1, 50, 51, 52, 99))))
    workload = to_workload(traffic, max_requests=3)
    assert [session.turns[0].input_tokens for session in workload.sessions] == [50, 51, 52]
    assert "3 of 5 requests" in workload.notes[0]
