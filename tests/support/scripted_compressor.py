"""A stand-in for llm-compressor's environment. It keeps what it is given in `seen.json`."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

from deployer.installs.cache import ensure_folder
from deployer.models.calibration import COMPRESSOR, COMPRESSOR_VERSION


def install(cache: Path, scale: float = 0.5) -> Path:
    folder = cache / "environments" / f"{COMPRESSOR}-{COMPRESSOR_VERSION}"

    def fill() -> None:
        command = shlex.join([sys.executable, "-P", __file__, str(folder), str(scale)])
        (folder / "bin").mkdir()
        (folder / "bin" / "python").write_text(f'#!/bin/sh\nshift 2\nexec {command} "$@"\n')
        (folder / "bin" / "python").chmod(0o755)

    return ensure_folder(folder, fill, print)


def seen(folder: Path) -> list[dict]:
    return [json.loads(line) for line in (folder / "seen.json").read_text().splitlines()]


if __name__ == "__main__":
    own, scale, what, model, given, output = sys.argv[1:]
    call = {"what": what, "gpus": os.environ.get("CUDA_VISIBLE_DEVICES")}
    with Path(own, "seen.json").open("a") as calls:
        calls.write(json.dumps(call | {"given": json.loads(Path(given).read_text())}) + "\n")
    if what == "measure":
        Path(output).write_text(json.dumps({"layer": float(scale)}))
    else:
        shutil.copy(Path(model, "config.json"), output)
        Path(output, "model.safetensors").touch(mode=0o600)
