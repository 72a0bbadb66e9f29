import json
from pathlib import Path

import pytest

from deployer.hub_names import cached_paths, with_hub_names
from deployer.models import pin_model
from deployer.models.calibration import Calibration, calibrate, ensure_checkpoint
from deployer.recipe import Models, Recipe
from search_space.candidate import Candidate
from search_space.common.errors import SetupError
from search_space.engines import get_engine
from search_space.engines.base import Server
from tests.deployer.test_hub_names import pin
from tests.support import scripted_compressor, scripted_vllm


@pytest.fixture
def model(tmp_path):
    folder = scripted_vllm.write_model(tmp_path / "tiny")
    (folder / "tokenizer_config.json").write_text('{"chat_template": "ours"}')
    return pin_model(str(folder))


def calibrated(model, cache, *requests):
    return calibrate(model, Path(model.location), requests, cache, print, {})


def test_a_chat_template_gets_text_for_parts_and_objects_for_arguments(model, tmp_path):
    compressor = scripted_compressor.install(tmp_path)
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"arguments": '{"a": 1}'}}]}
    parts = [{"type": "text", "text": "où"}, {"type": "text", "text": "est"}]
    calibrated(model, tmp_path, {"messages": [{"role": "user", "content": parts}, call], "tools": [{}]})
    ((conversation,),) = (seen["given"] for seen in scripted_compressor.seen(compressor))
    question, answer = conversation["messages"]
    assert (question["content"], answer["content"], conversation["tools"]) == ("où\nest", "", [{}])
    assert answer["tool_calls"][0]["function"]["arguments"] == {"a": 1}
    assert call["tool_calls"][0]["function"]["arguments"] == '{"a": 1}'


@pytest.mark.parametrize("scale", [0.0, float("nan"), float("inf")])
def test_scales_that_would_wreck_the_model_are_refused(model, tmp_path, scale):
    scripted_compressor.install(tmp_path, scale)
    with pytest.raises(SetupError, match="not all positive numbers"):
        calibrated(model, tmp_path)


def test_a_checkpoint_has_stocks_tokenizer_and_none_of_its_weights(model, tmp_path):
    scripted_compressor.install(tmp_path)
    folder = ensure_checkpoint(calibrated(model, tmp_path), model, Path(model.location), tmp_path, print)
    assert json.loads((folder / "tokenizer_config.json").read_text()) == {"chat_template": "ours"}
    weights = (folder / "model.safetensors").stat()
    assert (weights.st_size, weights.st_mode) == (0, (folder / "tokenizer_config.json").stat().st_mode)


def test_an_export_keeps_the_checkpoints_path_and_a_recipe_only_scales_that_it_uses():
    models, cache = Models(model=pin("acme/big", "a")), Path("/cache")
    calibration = Calibration(model=models.model.folder(cache).name, input_scales={"layer": 0.5})
    plain, static = Candidate(engine="vllm"), Candidate(engine="vllm", knobs={"weights": "FP8-static"})
    stock = Recipe(name="chat", models=models, context=None, candidate=plain, calibration=calibration)
    assert (stock.serving(plain).calibration, stock.serving(static).calibration) == (None, calibration)
    words = ["vllm", "serve", str(calibration.folder(cache))]
    assert with_hub_names(get_engine("vllm"), Server(words, 8000), models, None).command == words
    assert cached_paths(words, stock) == words[2:]
    other = calibration.model_copy(update={"input_scales": {"layer": 0.25}})
    assert other.folder(cache) != calibration.folder(cache)
