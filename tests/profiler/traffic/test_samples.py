"""Real traces against their reference figures. They lie beside the repository, not in it."""

import json
from pathlib import Path
from typing import Any

import pytest

from profiler.traffic.grouping import to_workload
from profiler.traffic.profile import profile_traffic
from profiler.traffic.reading import read_traffic

TRACES = Path(__file__).parents[3].parent / "shared" / "traces"
if not TRACES.is_dir():
    pytest.skip("the real traces are not in ../shared/traces", allow_module_level=True)

FILES = json.loads((TRACES / "expected.json").read_text())["files"]
FORMATS = {"mlperf_agentic": "mlperf", "openai_batch": "openai-batch"}


@pytest.mark.parametrize("name", [name for name, figures in FILES.items() if "requests" in figures])
def test_a_sample_gives_its_reference_figures(name: str) -> None:
    expected: dict[str, Any] = FILES[name]
    traffic = read_traffic([TRACES / name])
    profile = profile_traffic(traffic).model_dump()

    folder = name.partition("/")[0]
    assert profile["format"] == FORMATS.get(folder, folder)
    assert (profile["requests"], profile["sessions"]) == (expected["requests"], expected["sessions"])
    assert profile["duration_s"] == pytest.approx(expected["duration_s"], abs=1e-6)
    for column in ("input_tokens", "output_tokens", "tool_wait_s"):
        if figures := expected.get(column):
            wanted = {key: value for key, value in figures.items() if "linear" not in key}
            assert {key: profile[column][key] for key in wanted} == pytest.approx(wanted, abs=1e-6)
        elif column in expected:
            assert profile[column] is None
    if "prefix_hit_ratio" in expected:
        assert profile["prefix_hit_ratio"] == pytest.approx(expected["prefix_hit_ratio"], abs=1e-6)
        assert profile["block_tokens"] == expected["block_size"]
    else:
        assert profile["prefix_hit_ratio"] is None or profile["prefix_estimated"]
    assert (profile["subagents"] or 0) == expected.get("subagents", 0)

    sessions = to_workload(traffic).sessions
    failures = expected.get("zero_output_requests", 0) if folder == "burstgpt" else 0
    assert sum(len(list(session.all_turns())) for session in sessions) == expected["requests"] - failures
    if "main_requests" in expected:
        assert len(sessions[0].turns) == expected["main_requests"]
