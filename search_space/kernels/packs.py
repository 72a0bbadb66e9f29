"""Tuned kernels as the files that an engine loads, under their exact names."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from search_space.build import Build
from search_space.candidate import Knobs
from search_space.kernels.offer import KernelHooks, Pack

HERE = Path(__file__).parent
Config = dict[str, int]
_FUSIONS = {"add_norm_quant": "norm_quant_fusion", "silu_mul_quant": "activation_quant_fusion"}


@dataclass(frozen=True)
class Table:
    """One kernel's tiles for one shape, by token count. The engine takes the nearest."""

    n: int
    k: int
    experts: int
    fp8: str | None
    configs: Mapping[int, Config]


def tile_pack(
    build: Build, hooks: KernelHooks, device_name: str, triton: str, tables: Sequence[Table], knobs: Knobs
) -> Pack:
    files, variables, evidence = {}, [], []
    for table in tables:
        rows = {str(tokens): table.configs[tokens] for tokens in sorted(table.configs)}
        files[_path(hooks, device_name, triton, table)] = json.dumps(rows)
    if any(table.experts for table in tables):
        variables.append(hooks.moe_variable)
        evidence.append(r"Using (configuration|MoE kernel config) from .*kernel-packs.*E=")
        knobs = knobs | {"moe_kernel": "triton"}
    if not all(table.experts for table in tables):
        files |= plug_in_files(hooks, "trimtab_tiles", HERE / "tile_plugin.py", build.engine)
        variables.append("PYTHONPATH")
        evidence.append(r"Using configuration from .*kernel-packs.* for W8A8 Block FP8")
        knobs = knobs | {"gemm_kernel": "triton"}
    return Pack(
        build=build.name,
        knob="tuned_tiles",
        files=files,
        variables=tuple(variables),
        with_knobs=knobs,
        evidence=tuple(evidence),
    )


def plugin_pack(build: Build, hooks: KernelHooks, winners: Sequence[dict[str, Any]], knobs: Knobs) -> Pack:
    """Each winner has `operation`, `m`, `n`, `k`, its `file` and `name`, and its `config`."""
    files = plug_in_files(hooks, "trimtab_kernels_plugin", HERE / "triton" / "plugin.py", "register")
    copies = {winner["file"]: f"variants_{number}.py" for number, winner in enumerate(winners)}
    files |= {copy: Path(source).read_text(encoding="utf-8") for source, copy in copies.items()}
    files["winners.json"] = json.dumps([winner | {"file": copies[winner["file"]]} for winner in winners])
    return Pack(
        build=build.name,
        knob="own_kernels",
        files=files,
        variables=("PYTHONPATH", hooks.compile_cache_variable),
        with_knobs=knobs
        | {_FUSIONS[winner["operation"]]: True for winner in winners if winner["operation"] in _FUSIONS},
        evidence=("Trimtab's kernels are in place",),
    )


def _path(hooks: KernelHooks, device_name: str, triton: str, table: Table) -> str:
    device, block = hooks.device_name(device_name, bool(table.experts)), hooks.block_shape
    kind = ",dtype=fp8_w8a8" * bool(table.fp8) + f",block_shape={block}" * (table.fp8 == "block")
    if not table.experts:
        return f"configs/N={table.n},K={table.k},device_name={device}{kind}.json"
    folder = hooks.moe_folder.format(triton.replace(".", "_"))
    return f"{folder}E={table.experts},N={table.n},device_name={device}{kind}.json"


def plug_in_files(hooks: KernelHooks, name: str, source: Path, function: str) -> dict[str, str]:
    """A folder on PYTHONPATH that holds these counts as an installed package, and nothing is installed."""
    return {
        f"{name}.py": source.read_text(encoding="utf-8"),
        f"{name}-0.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 0\n",
        f"{name}-0.dist-info/entry_points.txt": f"[{hooks.plug_in_group}]\n{name} = {name}:{function}\n",
    }
