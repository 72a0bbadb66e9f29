"""Static FP8 from its run to its export, with every process real but the compressor and the engine."""

import json
import re
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from store.database import Database
from store.settings import Settings
from tests.fleet.test_gpu_box import GpuHome
from tests.support import scripted_compressor
from tuner.endpoints.retention import tidy_machine
from tuner.endpoints.workloads import load_workload
from tuner.gates.prompts import PROMPTS

pytestmark = pytest.mark.timeout(400)


def test_calibrated_weights_see_no_measured_session_win_and_are_made_again_from_their_scales(tmp_path):
    with closing(GpuHome(tmp_path, cards=2)) as home:
        compressor = scripted_compressor.install(tmp_path / "cache")
        (tmp_path / "space.json").write_text(json.dumps({"speculation": {"exclude": "all"}}))
        given = ("--gpus", 1, "--space", tmp_path / "space.json", "--policy", "recommend", "--name", "chat")
        given += ("--baseline", f"vllm serve {home.model} --max-num-seqs 1", "--calibrate", "--pairs", 3)
        report = home.result(home.tune(*given, "--no-first-guesses", "--max-trials", 2))
        assert report["trials"][-1]["origin"] == "calibrated", home.stderr
        assert (report["outcome"], report["winner"]["knobs"]["weights"]) == ("recommended", "FP8-static")
        state, settings = home.state(), Settings(home=home.home.folder, cache=tmp_path / "cache")
        checkpoint = state.setup.stock.calibration.folder(settings.cache)
        assert f"vllm serve {checkpoint} " in report["winner"]["command"]

        measured, written = scripted_compressor.seen(compressor)
        assert (measured["gpus"], written["gpus"], written["given"]) == ("1", "", {"layer": 0.5})
        with closing(Database(settings)) as db:
            search, held_out = load_workload(db, state.spec, state.setup.target.context).split(0)
            unlimited = settings.model_copy(update={"keep_models_days": 1e-9})
            assert not [r for r in tidy_machine(db, unlimited, dry_run=True) if r.kind == "model"]
        texts = {conversation["messages"][0]["content"] for conversation in measured["given"]}
        inside = {s.id for s in search.sessions if s.turns[0].body["messages"][0]["content"] in texts}
        assert len(texts) == len(inside) == 250 and inside == set(state.setup.calibrated_on)
        assert inside.isdisjoint(session.id for session in held_out.sessions)
        asked = set(re.findall(r"question \d+", (checkpoint / "asked").read_text()))
        assert len(asked) > PROMPTS and texts.isdisjoint(asked)

        # Once it is adopted, a run on a machine without the checkpoint has it as its incumbent.
        assert home.start("adopt", "chat").wait() == 0, home.stderr
        shutil.rmtree(checkpoint)
        later = home.result(home.tune(*given, "--max-trials", 0))
        assert later["incumbent"]["knobs"]["weights"] == "FP8-static"
        assert [call["what"] for call in scripted_compressor.seen(compressor)] == ["measure", *["write"] * 2]
        assert Path(checkpoint, "model.safetensors").exists()
