"""The scripted server behind vLLM's command line, in an environment of its own.

With one sequence at a time it is four times as slow. A model with `mamba_blocks` starts only with that few.
One that the scripted compressor wrote is twice as fast, and keeps its requests in `asked` in that folder.
"""

import argparse
import asyncio
import json
import shlex
import sys
from pathlib import Path

from tests.support.scripted_server import scripted

HELP = """\
options:
  --port PORT           where to listen
  --block-size {16,32}  tokens in a block
  --max-num-seqs MAX_NUM_SEQS
                        requests in a batch
"""


def install(folder: Path, version: str, pace: float) -> Path:
    """Each launch adds its pid and flags to `launches` in the folder."""
    for package, own in (("vllm", version), ("torch", "2.13.0+cpu")):
        (record := folder / f"{package}-{own}.dist-info").mkdir(parents=True)
        (record / "METADATA").write_text(f"Name: {package}\nVersion: {own}\n")
    root, here, python = (
        shlex.quote(str(path)) for path in (Path(__file__).parents[2], folder, sys.executable)
    )
    programs = {
        "python3": f'PYTHONPATH={here} exec {python} "$@"',
        "vllm": f"""[ "$2" = --help=all ] && exec echo '{HELP}'
echo "$$ $*" >> {here}/launches
PYTHONPATH={root} exec {python} -m tests.support.scripted_vllm --pace {pace} "$@"
""",
    }
    (folder / "bin").mkdir()
    for name, text in programs.items():
        (folder / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / "bin" / name).chmod(0o755)
    return folder


def write_model(folder: Path, **changes) -> Path:
    config = {"model_type": "llama", "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config |= {"vocab_size": 100, "max_position_embeddings": 512} | changes
    header = json.dumps({"weight": {"dtype": "F16", "shape": [4], "data_offsets": [0, 8]}}).encode()
    name = "adapter_" if "r" in changes else ""
    folder.mkdir()
    (folder / f"{name}config.json").write_text(json.dumps(config))
    (folder / f"{name}model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    return folder


class _SeenInAFile(list):
    def __init__(self, path: Path) -> None:
        self._path = path

    def append(self, seen) -> None:
        super().append(seen)
        with self._path.open("a") as file:
            file.write(json.dumps(seen.body) + "\n")


async def serve() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--port", type=int)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--pace", type=float)
    parser.add_argument("--max-num-seqs", type=int, default=1024)
    flags, others = parser.parse_known_args()
    config = Path(others[1], "config.json")
    blocks = json.loads(config.read_text()).get("mamba_blocks") if config.exists() else None
    if blocks and flags.max_num_seqs > blocks:
        limit = f"exceeds available Mamba cache blocks ({blocks})"
        sys.exit(f"ValueError: max_num_seqs ({flags.max_num_seqs}) {limit}.")
    flags.pace *= 4 if flags.max_num_seqs == 1 else 1
    is_calibrated = Path(others[1], "input_scales.json").exists()
    flags.pace /= 2 if is_calibrated else 1
    print("CPU KV cache size: 12,288 tokens", flush=True)
    timing = {"first_s": 0.008 * flags.pace, "token_s": 0.003 * flags.pace}
    async with scripted(flags.port, flags.host, **timing) as server:
        if is_calibrated:
            server.seen = _SeenInAFile(Path(others[1], "asked"))
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(serve())
