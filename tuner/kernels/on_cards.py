"""Tuning the Triton kernels of an engine, and racing Trimtab's and the user's against them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from deployer.engine_environment import gpu_variables
from deployer.gpu_locks import memory_problem
from deployer.installs.entries import EngineEntry
from search_space.candidate import Knobs
from search_space.common.errors import SetupError
from search_space.common.progress import Say
from search_space.engines import get_engine
from search_space.engines.base import Target
from search_space.engines.checkpoint import FP8_ON_LOAD
from search_space.gpus import gpus_by_id
from search_space.kernels.isolated import Document
from search_space.kernels.offer import OWN_KERNELS, KernelHooks, Kernels, Pack
from search_space.kernels.packs import HERE, Config, Table, plugin_pack, tile_pack
from search_space.kernels.shapes import LOGITS
from search_space.model import FP8_STATIC, FULL_PRECISION
from store.settings import Settings
from tuner.kernels.bench import Bench
from tuner.kernels.listing import Listing, Load
from tuner.schemas.report import View

OURS = (HERE / "triton" / "split_k.py", HERE / "triton" / "quantizing.py")
LEAST_SPEEDUP = 1.05
_MOST_DECODING_ROWS = 64
_TOKEN_COUNTS = [2**power for power in range(15)]
_GROUP = 128


class Tuned(View):
    kernel: str
    shape: str = ""
    tokens: int = 0
    config: Config | None = None
    speedup: float | None = None
    """Over the fastest of the engine's own and PyTorch's. Of this kernel alone, and so no result."""
    error: str | None = None


def can_tune_on_cards(target: Target, entry: EngineEntry) -> bool:
    is_local = entry.environment is not None and not entry.launcher
    has_hooks = get_engine(target.build.engine).kernel_hooks is not None
    return is_local and has_hooks and target.device.accelerator in ("cuda", "rocm")


def tune_on_cards(
    target: Target, entry: EngineEntry, listing: Listing, knobs: Knobs, settings: Settings, report: Say
) -> tuple[list[Tuned], Kernels]:
    build = target.build
    if problem := memory_problem(target.device.gpu_ids):
        raise SetupError(f"the kernels cannot be tuned now: {problem}")
    bench = Bench(
        entry.python(get_engine(build.engine)),
        entry.variables() | gpu_variables(gpus_by_id(target.device.gpu_ids)),
        build.engine,
        build.version,
        "cuda",
        settings.cache,
        report,
    )
    hooks = get_engine(build.engine).kernel_hooks
    assert hooks
    tuner = CardTuner(bench, hooks, target, listing, knobs)
    packs = (tuner.tiles(), tuner.own_kernels(sorted((settings.home / "kernels").glob("*.py"))))
    return tuner.results, Kernels(packs=tuple(filter(None, packs)))


@dataclass
class CardTuner:
    bench: Bench
    hooks: KernelHooks
    target: Target
    listing: Listing
    knobs: Knobs
    results: list[Tuned] = field(default_factory=list)

    def tiles(self) -> Pack | None:
        loads = self.listing.that_matter("moe") if self._fp8 or self.listing.weights in FULL_PRECISION else []
        loads += self._linear_layers() if self._fp8 == "block" else []
        by_shape: dict[tuple[int, int, int], list[Load]] = defaultdict(list)
        for load in loads:
            by_shape[load.n, load.k, load.experts].append(load)
        if not (tables := [table for loads in by_shape.values() if (table := self._table(loads))]):
            return None
        card, triton = self.bench.survey["device_name"], self.bench.survey["triton"]
        return tile_pack(self.target.build, self.hooks, card, triton, tables, self._layout)

    def own_kernels(self, users_files: Sequence[Path]) -> Pack | None:
        winners: dict[str, tuple[float, Document]] = {}
        takes_ours = OWN_KERNELS in get_engine(self.bench.engine).declared
        for file in (*OURS, *users_files) if takes_ours else ():
            described = self.bench.ask("describe", file=str(file), is_users=file not in OURS)
            if "error" in described:
                self.results.append(Tuned(kernel=file.name, error=described["error"]))
            for name, variant in described.get("variants", {}).items():
                for shape in self._shapes_for(operation := variant["operation"]):
                    kernel = {"file": str(file), "name": name, "operation": operation}
                    best, place = (
                        self._tune(name, kernel | {"shape": shape}, variant["configs"]),
                        f"{operation} {shape}",
                    )
                    if (best.speedup or 0) > winners.get(place, (LEAST_SPEEDUP,))[0]:
                        sizes = {key: shape[key] for key in "mnk"}
                        winners[place] = (best.speedup or 0, kernel | sizes | {"config": best.config})
        kernels = [winner for _, winner in winners.values()]
        return plugin_pack(self.target.build, self.hooks, kernels, self._layout) if kernels else None

    def _table(self, loads: list[Load]) -> Table | None:
        """Other token counts keep the engine's choice, or they would get the nearest tuned one's."""
        first, operation = loads[0], "moe" if loads[0].experts else "block_gemm"
        shape = {
            "n": first.n,
            "k": first.k,
            "experts": first.experts,
            "active": first.active_experts,
            "fp8": self._fp8,
        }
        now = self.bench.ask("present", operation=operation, shape=shape | {"m": 1}, tokens=_TOKEN_COUNTS)
        if "error" in now:
            self.results.append(Tuned(kernel=operation, shape=_named(shape), error=now["error"]))
            return None
        better = {}
        for load in loads:
            tuned = self._tune(
                operation, {"operation": operation, "shape": shape | {"m": load.tokens}}, now["configs"]
            )
            if tuned.config and (tuned.speedup or 0) > LEAST_SPEEDUP:
                better[load.tokens] = tuned.config
        present = {int(tokens): config for tokens, config in now["present"].items()}
        return Table(first.n, first.k, first.experts, self._fp8, present | better) if better else None

    def _tune(self, name: str, kernel: Document, space: dict[str, list[int]]) -> Tuned:
        shape, tokens = _named(kernel["shape"]), kernel["shape"]["m"]
        self.bench.report(f"tuning {name} at {shape}, {tokens} tokens")
        self.results.append(Tuned(kernel=name, shape=shape, tokens=tokens, **self.bench.best(kernel, space)))
        return self.results[-1]

    def _shapes_for(self, operation: str) -> Iterator[Document]:
        decoding = [load for load in self._linear_layers() if load.tokens <= _MOST_DECODING_ROWS]
        sizes = set()
        if operation == "gemm" and self.listing.weights in FULL_PRECISION:
            sizes = {(load.tokens, load.n, load.k) for load in decoding}
        elif operation == "add_norm_quant" and self._fp8:
            sizes = {(load.tokens, self.target.model.hidden_size, 0) for load in decoding}
        elif operation == "silu_mul_quant" and self._fp8 == "block":
            sizes = {(load.tokens, load.k, 0) for load in decoding if load.name.endswith("down")}
        yield from ({"m": m, "n": n, "k": k, "fp8": self._fp8} for m, n, k in sorted(sizes))

    def _linear_layers(self) -> list[Load]:
        """The logits are neither quantized nor computed as the other layers are."""
        matrix_products = (load for load in self.listing.that_matter("gemm") if load.name != LOGITS)
        return [load for load in matrix_products if self._fp8 != "block" or load.k % _GROUP == 0]

    @property
    def _fp8(self) -> str | None:
        if self.listing.weights not in ("FP8", FP8_ON_LOAD, FP8_STATIC):
            return None
        return "block" if self.target.model.fp8_blocks else "whole"

    @property
    def _layout(self) -> Knobs:
        return {
            name: self.knobs[name]
            for name in ("weights", "tensor_parallel", "expert_parallel")
            if name in self.knobs
        }


def _named(shape: Document) -> str:
    sizes = {"E": shape.get("experts"), "N": shape["n"], "K": shape["k"]}
    return " ".join(f"{name}={size}" for name, size in sizes.items() if size)
