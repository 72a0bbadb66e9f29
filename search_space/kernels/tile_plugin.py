"""A plug-in for vLLM and SGLang, which look for the tiles of block FP8 GEMMs only in their own packages.

It is copied beside a folder `configs/`, and lets the engine's own loader look there first.
"""

import functools
import importlib
from pathlib import Path
from typing import Any
from unittest import mock


def _look_here_first(module_name: str) -> None:
    module: Any = importlib.import_module(module_name)
    original = module.get_w8a8_block_fp8_configs

    @functools.cache
    def load(n: int, k: int, *block: int) -> Any:
        if not any(Path(__file__).with_name("configs").glob(f"N={n},K={k},*")):
            return original(n, k, *block)
        with mock.patch.object(module, "__file__", __file__):
            return original(n, k, *block)

    module.get_w8a8_block_fp8_configs = load


def vllm() -> None:
    _look_here_first("vllm.model_executor.layers.quantization.utils.fp8_utils")


def sglang() -> None:
    _look_here_first("sglang.kernels.ops.gemm.fp8_kernel")
