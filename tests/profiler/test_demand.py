import json

import pytest

from profiler.demand import Demand
from profiler.traffic.profile import profile_traffic
from profiler.traffic.reading import read_traffic


@pytest.mark.parametrize(("limit", "expected"), [(64, 64), (4096, 128)])
def test_answers_of_unknown_length_are_assumed_to_keep_to_max_tokens(tmp_path, limit, expected):
    row = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": limit}
    (file := tmp_path / "traffic.jsonl").write_text(f"{json.dumps(row)}\n" * 2)
    assert Demand.of(profile_traffic(read_traffic([file]))).output_tokens == expected
