"""One short run on a real engine and a real model. It checks the flow, and no particular gain."""

import json
from contextlib import closing

import pytest

from store.settings import Settings
from tests.e2e.fetch import quantized_model
from tests.support.homes import OwnHome, streamed_reply

pytestmark = [pytest.mark.real_engine, pytest.mark.timeout(900)]


def test_a_real_model_is_tuned_and_served(tmp_path):
    traffic = tmp_path / "traffic.jsonl"
    rows = (
        {"messages": [{"role": "user", "content": f"What is {n} plus 7?"}], "max_tokens": 8}
        for n in range(200)
    )
    traffic.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    with closing(
        OwnHome(tmp_path, TRIMTAB_CACHE=Settings().cache, TRIMTAB_LLAMA_BUILD="conda-forge")
    ) as home:
        options = (
            "--objective",
            "latency",
            "--window",
            "2s",
            "--max-trials",
            2,
            "--pairs",
            3,
            "--min-gain",  # The full gates take this slow build five minutes; benchmarks/gates.py runs them.
            10,
            "--context",
            2048,
        )
        model = quantized_model()
        report = home.result(home.start("tune", model, "--traffic", traffic, *options, "--serve", "--json"))

        assert report["outcome"] in ("kept", "inconclusive"), home.stderr
        assert len(report["trials"]) == 2
        assert not [trial for trial in report["trials"] if trial["status"] in ("running", "crashed")]
        assert report["gates"][-1]["verdict"] == "passed"
        assert report["incumbent_value"] > 0

        assert "Paris" in streamed_reply(report, "What is the capital of France?")
