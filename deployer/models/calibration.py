"""Static FP8: the scales that a model's activations need on some text, and the checkpoint that has them.

Only the scales are stored. Any machine writes the same checkpoint from them and the stock weights.
"""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from deployer.installs.cache import cache_key, ensure_folder
from deployer.installs.packages import ensure_environment
from deployer.installs.tools import run_tool
from deployer.models.convert import offline_environment
from deployer.models.pinned import PinnedModel
from search_space.common.errors import SetupError
from search_space.common.progress import Say
from search_space.model import FP8_STATIC, ModelFacts
from search_space.model_config import weight_bytes

COMPRESSOR, COMPRESSOR_VERSION = "llmcompressor", "0.15.0"
_PROGRAM = Path(__file__).with_name("compressor.py")
_SCALES = TypeAdapter(
    Annotated[dict[str, Annotated[float, Field(gt=0, allow_inf_nan=False)]], Field(min_length=1)]
)
_OF_THE_WEIGHTS = (".safetensors", ".bin", ".index.json")


class Calibration(BaseModel, frozen=True):
    model: str
    """The name of its model's folder in the cache."""
    input_scales: dict[str, float]
    """By linear layer: the largest input that it saw, over FP8's largest value. They hold no text."""

    def folder(self, cache: Path) -> Path:
        """Of its checkpoint. The name must not begin as the model's, or exports would take it for that."""
        key = cache_key(COMPRESSOR_VERSION, self.model, sorted(self.input_scales.items()))
        return cache / "models" / f"{FP8_STATIC}-{key}"


def with_static_fp8(facts: ModelFacts) -> ModelFacts:
    sizes = facts.weight_bytes | {FP8_STATIC: weight_bytes(facts, "FP8")}
    return facts.model_copy(update={"weight_bytes": sizes})


def calibrate(
    pinned: PinnedModel,
    stock_folder: Path,
    requests: Sequence[Mapping[str, Any]],
    cache: Path,
    report: Say,
    gpu_variables: Mapping[str, str],
) -> Calibration:
    # The text is in a file without a name, so none of it stays behind if this process is killed.
    with tempfile.TemporaryFile("w") as text, tempfile.TemporaryDirectory() as scratch:
        json.dump([_for_a_chat_template(request) for request in requests], text)
        text.flush()
        scales = Path(scratch, "scales.json")
        arguments = ["measure", stock_folder, f"/proc/{os.getpid()}/fd/{text.fileno()}", scales]
        _run("calibrating FP8 on the traffic", arguments, pinned, cache, report, gpu_variables)
        try:
            input_scales = _SCALES.validate_json(scales.read_bytes())
        except ValidationError:
            raise SetupError("llm-compressor gave scales that are not all positive numbers") from None
    return Calibration(model=pinned.folder(cache).name, input_scales=input_scales)


def ensure_checkpoint(
    calibration: Calibration, pinned: PinnedModel, stock_folder: Path, cache: Path, report: Say
) -> Path:
    folder = calibration.folder(cache)

    def fill() -> None:
        scales = folder / "input_scales.json"
        scales.write_text(json.dumps(calibration.input_scales))
        # It may run beside a serving engine, and needs no GPU.
        arguments = ["write", stock_folder, scales, folder]
        _run("writing the FP8 checkpoint", arguments, pinned, cache, report, {"CUDA_VISIBLE_DEVICES": ""})
        for written in folder.glob("*.safetensors"):
            written.chmod(scales.stat().st_mode)  # Else an engine that runs as another user cannot read it.
        # The tokenizer, the chat template and the sampling defaults stay stock's, byte for byte.
        for file in pinned.stock.files:
            if file.name != "config.json" and not file.name.endswith(_OF_THE_WEIGHTS):
                (folder / file.name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(stock_folder / file.name, folder / file.name)

    return ensure_folder(folder, fill, report)


def _run(
    activity: str,
    arguments: Sequence[Any],
    pinned: PinnedModel,
    cache: Path,
    report: Say,
    variables: Mapping[str, str],
) -> None:
    python = ensure_environment(COMPRESSOR, COMPRESSOR, COMPRESSOR_VERSION, cache, report) / "bin" / "python"
    with tempfile.TemporaryDirectory() as home:
        run_tool(
            activity,
            [python, "-I", _PROGRAM, *arguments],
            log=cache / "logs" / f"{pinned.folder(cache).name}-{FP8_STATIC}.log",
            report=report,
            progress=r"^\((\d+)/(\d+)\): Calibrating",
            env=offline_environment(Path(home)) | dict(variables),
            cwd=Path(home),
        )


def _for_a_chat_template(request: Mapping[str, Any]) -> dict[str, Any]:
    """As the engines hand a request over: with plain text for content, and objects for a call's arguments."""
    messages = json.loads(json.dumps(request["messages"]))  # Turns share their history's objects.
    for message in messages:
        content = message.get("content") or ""
        if isinstance(content, list):
            content = "\n".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
        message["content"] = content
        with contextlib.suppress(LookupError, TypeError, ValueError):
            for call in message["tool_calls"]:
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return {"messages": messages, "tools": request.get("tools")}
