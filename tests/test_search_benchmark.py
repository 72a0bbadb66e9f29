import json
import subprocess
import sys
from pathlib import Path


def test_it_replays_the_products_search_on_every_workload():
    script = Path(__file__).parents[1] / "benchmarks" / "search.py"
    command = [
        sys.executable,
        script,
        "--json",
        "--seed",
        "3",
        "--seeds",
        "1",
        "--level-runs",
        "4",
        "--horizon",
        "1",
    ]
    found = json.loads(subprocess.check_output(command))
    assert found["time_ratio"].keys() == {"simulated-chat", "simulated-agent", "code-editing", "coding-agent"}
    assert all(own["random"]["median"]["with_slow_launches"] >= 60 for own in found["seconds"].values())
    assert found["false_promotion_rate"] < 0.5
