import pytest

from deployer.models.calibration import with_static_fp8
from search_space.candidate import Candidate
from search_space.engines import get_engine, read_command
from tests.support.models import DENSE, MOE, target_for
from tuner.worker.steps.prepare_calibration import obstacle

STATIC = {"weights": "FP8-static"}


def calibrated(name, hardware="h100", **fields):
    target = target_for(name, DENSE, hardware, **fields)
    return get_engine(name), target.model_copy(update={"model": with_static_fp8(target.model)})


@pytest.mark.parametrize(
    "command",
    ["vllm serve acme/big --quantization fp8", "sglang serve --model-path acme/big --quantization fp8"],
)
def test_it_takes_the_place_of_the_model_and_of_fp8_on_load(command):
    engine, target = calibrated(command.split()[0], command=read_command(command))
    candidate = Candidate(engine=engine.name, knobs=STATIC)
    (server,) = engine.shown(candidate, target)
    assert "MODEL" in server.command and "--quantization" not in server.command
    assert engine.misfit(candidate, target) is None and engine.traits(candidate, target).weights == "FP8"
    assert STATIC not in engine.first_moves(target, 64)
    space = engine.space(target)
    assert space.at_least_as_lossy(STATIC, {"weights": "FP8-on-load"})
    assert not space.at_least_as_lossy({"weights": "FP8-on-load"}, STATIC)


@pytest.mark.parametrize(("name", "hardware"), [("tensorrt-llm", "h100"), ("vllm", "a100")])
def test_it_is_not_offered_where_it_would_not_run(name, hardware):
    engine, target = calibrated(name, hardware)
    assert "FP8-static" not in engine.space(target)["weights"].values


@pytest.mark.parametrize(
    ("name", "config", "hardware", "reason"),
    [
        ("tensorrt-llm", DENSE, "h100", "only vLLM and SGLang"),
        ("vllm", DENSE, "a100", "computes in FP8"),
        ("vllm", DENSE, "mi300x", "NVIDIA"),
        ("vllm", MOE, "h100", "without experts"),
        ("sglang", DENSE | {"quantization_config": {"quant_method": "fp8"}}, "h100", "these are FP8"),
    ],
)
def test_a_run_says_why_it_does_not_calibrate(name, config, hardware, reason):
    assert reason in obstacle(target_for(name, config, hardware))
    assert obstacle(target_for("vllm", DENSE, "h100")) is None
