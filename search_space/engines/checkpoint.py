"""What the engines that load Hugging Face checkpoints share: formats, layout on the cards, and memory."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import ClassVar

from search_space.build import Accelerator
from search_space.candidate import Candidate, Knobs, KnobValue
from search_space.command import CARD_VARIABLES
from search_space.common.errors import BadInputError
from search_space.engines.base import Engine, Placement, Server, Target
from search_space.engines.command_line import CommandLine
from search_space.engines.editing import Chosen, Edit
from search_space.engines.translation import shown_line
from search_space.fit import Fit, working_bytes
from search_space.hardware import GIB
from search_space.kernels.offer import OWN_KERNELS, TUNED_TILES, Kernels
from search_space.knob import Knob, when
from search_space.model import FP8_STATIC, FULL_PRECISION
from search_space.model_config import weight_bytes
from search_space.space import Space
from search_space.traits import Drafter, Traits

FP8_ON_LOAD, FP8_BLOCKS_ON_LOAD = "FP8-on-load", "FP8-blocks-on-load"
FP8_FORMATS = ("FP8", FP8_ON_LOAD, FP8_BLOCKS_ON_LOAD, FP8_STATIC)
QUANTIZATION = "--quantization"
Choices = dict[str, tuple[KnobValue, ...]]
NEEDED_KNOBS = {
    *("weights", "tensor_parallel", "pipeline_parallel", "spread", "prefill_copies", "memory_share"),
    *("max_sequences", "step_tokens", "prefix_cache", "kv_type", "speculation", "draft_tokens"),
}

_LAYOUT = ("tensor_parallel", "pipeline_parallel", "spread", "prefill_copies", "attention_parallel")
_FP8_BLOCK = 128
_CARD_VARIABLES = {"cuda": "CUDA_VISIBLE_DEVICES", "rocm": "ROCR_VISIBLE_DEVICES"}
_KV_VALUE_BYTES = (("fp4", 0.5625), ("fp8", 1.0), ("int8", 1.0625))
_MOST_HOST_SHARE = 0.7

WEIGHTS = Knob("weights", "quantization", "Format of the weights", (), "", changes_outputs=True)
SPREAD = Knob(
    "spread",
    "parallelism",
    "How the copies of the model that fill the cards are run",
    ("data_parallel", "replicas", "split"),
    "data_parallel",
)
PREFILL_COPIES = Knob(
    "prefill_copies", "parallelism", "Copies that only prefill", (), 1, condition=when("spread", "split")
)


def layout_knobs(tensor_flags: tuple[str, ...], pipeline_flags: tuple[str, ...]) -> tuple[Knob, ...]:
    return (
        Knob("tensor_parallel", "parallelism", "Cards that share each layer", (), 1, tensor_flags),
        Knob("pipeline_parallel", "parallelism", "Stages that share the layers", (), 1, pipeline_flags),
        SPREAD,
        PREFILL_COPIES,
    )


class CheckpointEngine(Engine):
    """Every candidate fills all cards with copies of the model, so all are compared on equal hardware."""

    quiet_s = 600  # Compiling kernels is silent.
    help_arguments: ClassVar[tuple[str, ...]]
    cardless_variables: ClassVar[Mapping[str, str]] = {}
    """With which it prints its help on a machine without a card."""
    platform_modules: ClassVar[Mapping[str, Accelerator]] = {}
    distribution: ClassVar[str]
    install_options: ClassVar[tuple[str, ...]] = ()
    pinned_version: ClassVar[str | None] = None
    """What `trimtab engines install` takes. None if it cannot install this engine."""
    on_load: ClassVar[Mapping[str, str]] = {}
    """The formats that it makes of 16-bit weights as it loads them, with their `--quantization`."""
    loads_static_fp8: ClassVar[bool] = False
    data_parallel: ClassVar[str | None] = None
    """The flag for the copies of the model that one server runs."""
    optional_modules: ClassVar[Mapping[str, tuple[KnobValue, ...]]] = {}
    """Packages, each with a knob and those of its values that do not work without it."""
    drafters: ClassVar[Mapping[str, str]]
    """What each way to speculate drafts with: a `model`, a kind of head, or the model's own `mtp`."""

    def __init_subclass__(cls) -> None:
        if missing := NEEDED_KNOBS - {knob.name for knob in cls.declared}:
            raise TypeError(f"{cls.__name__} must declare the knobs {', '.join(sorted(missing))}")

    @abstractmethod
    def choices(self, target: Target) -> Choices:
        """The values of those knobs that depend on the model or the card."""

    @abstractmethod
    def clashes(self, values: Chosen, target: Target) -> Iterator[str]:
        """Reasons for which this engine refuses the combination."""

    def knobs(self, target: Target) -> tuple[Knob, ...]:
        model, cards = target.model, target.device.count
        divisors = [n for n in range(1, cards + 1) if cards % n == 0]
        choices: Choices = {
            "weights": tuple(name for name, _ in sorted(self.formats(target).items(), key=lambda f: -f[1])),
            "tensor_parallel": tuple(n for n in divisors if _splits_heads(target, n)),
            "pipeline_parallel": tuple(n for n in divisors if n <= model.layers),
            "prefill_copies": tuple(range(1, cards)),
        }
        choices |= {
            k.name: target.kernels.values(target.build.name, k.name) for k in (TUNED_TILES, OWN_KERNELS)
        }
        choices |= self.choices(target)
        if self.root(target).value(QUANTIZATION) and "weights" not in self.given_knobs(target):
            choices["weights"] = ()  # The flag would not suit other files.
        if target.device.accelerator not in _CARD_VARIABLES or cards == 1:
            choices["spread"] = ()
        if not (model.experts and cards > 1):
            choices["expert_parallel"] = ()

        def fitted(knob: Knob) -> Knob:
            values = tuple(v for v in choices.get(knob.name, knob.values) if self._offers(knob, v, target))
            if knob.name == "spread":
                return replace(knob, values=values, condition=lambda chosen: _copies(chosen, target) > 1)
            return replace(
                knob, values=values, default=model.stock_weights if knob is WEIGHTS else knob.default
            )

        return tuple(map(fitted, self.declared))

    def formats(self, target: Target) -> dict[str, int]:
        """The submitted weights, and the others that the card computes in, with their sizes."""
        model, supported = target.model, target.device.formats
        sizes = {f: size for f, size in model.weight_bytes.items() if f in (model.stock_weights, *supported)}
        if "FP8" in supported and model.stock_weights in ("F16", "BF16"):
            sizes |= dict.fromkeys(self.on_load, weight_bytes(model, "FP8"))
        if "FP8" in supported and self.loads_static_fp8 and FP8_STATIC in model.weight_bytes:
            sizes[FP8_STATIC] = model.weight_bytes[FP8_STATIC]  # Of equal sizes the last is the harshest.
        return sizes

    def _make_space(self, target: Target) -> Space:
        """Without a command, the default is the smallest parallelism that fits."""
        space = super()._make_space(target)
        if self.pasted(target):
            return space
        tensor, pipeline = space["tensor_parallel"], space["pipeline_parallel"]
        layouts = [(t, p) for t in tensor.values or (1,) for p in pipeline.values or (1,)]
        possible = [
            values
            for t, p in sorted(layouts, key=lambda layout: (int(layout[0]) * int(layout[1]), layout[1]))
            if _copies(values := space.complete({tensor.name: t, pipeline.name: p}), target) >= 1
        ] or [space.complete({})]
        # What a launch teaches must not change which layout stock stands for.
        uncorrected = target.model_copy(update={"memory_correction": 0.0})
        least = next((v for v in possible if self._fit(v, uncorrected).has_room), None)
        least = least or min(possible, key=lambda values: self._fit(values, target).weights)
        return Space(
            tuple(
                replace(knob, default=least[knob.name], always=least[knob.name] != 1)
                if knob in (tensor, pipeline)
                else knob
                for knob in space
            )
        )

    def recommended(self, target: Target) -> Knobs:
        """The makers split a MoE by tensor, or run it data parallel with its experts spread."""
        space, model = self.space(target), target.model
        if not model.experts or target.device.count == 1:
            return {}
        alone: Chosen = space.complete({"tensor_parallel": 1, "spread": "replicas"})
        tensor = 1
        if not self._fit(alone, target.model_copy(update={"memory_correction": 0.0})).has_room:
            tensor = max(map(int, space["tensor_parallel"].values), default=1)
        values: Chosen = space.complete({"tensor_parallel": tensor, "pipeline_parallel": 1})
        # A slice of an expert must hold whole blocks of FP8 weights.
        cuts_blocks = model.fp8_blocks and model.expert_size % (tensor * _FP8_BLOCK) != 0
        spreads = self.expert_shards(values, _copies(values, target)) > 1
        spreads = spreads or (tensor > 1 and bool(cuts_blocks or model.kv_latent))
        return {"tensor_parallel": tensor, "pipeline_parallel": 1, "expert_parallel": spreads}

    def copies_in(self, line: CommandLine) -> int:
        return (self.data_parallel and line.number(self.data_parallel)) or 1

    def cards_of(self, line: CommandLine) -> int:
        knobs = self.knobs_in(line)
        sizes = [int(knobs.get(name, 1)) for name in ("tensor_parallel", "pipeline_parallel")]
        if min(*sizes, self.copies_in(line)) < 1:
            raise BadInputError("a parallel size must be at least 1")
        return sizes[0] * sizes[1] * self.copies_in(line)

    def given_knobs(self, target: Target, line: CommandLine | None = None) -> Knobs:
        root, command = self.root(target), self.pasted(target)
        line = line or root
        knobs = self.knobs_in(line)
        formats = {quantization: format for format, quantization in self.on_load.items()}
        if target.model.stock_weights in FULL_PRECISION and line.value(QUANTIZATION) in formats:
            knobs["weights"] = formats[line.value(QUANTIZATION) or ""]
        if command and self.copies_in(root) == 1 and target.device.count >= 2 * (command.cards or 1):
            knobs["spread"] = "replicas"
        return knobs

    def source(self, weights: str, target: Target) -> str:
        return target.model.stock_weights if weights in self.on_load else weights

    def servers(self, candidate: Candidate, target: Target, placement: Placement) -> list[Server]:
        first, command = self.edit(candidate, target, placement), self.pasted(target)
        values, copies = first.values, max(1, int(_copies(first.values, target)))
        count, data_parallel = (1, copies) if values["spread"] == "data_parallel" else (copies, 1)
        keeps_layout = command is not None and not first.changed(*_LAYOUT)
        if command and keeps_layout:
            count = max(1, target.device.count // (command.cards or 1))
        servers, size = [], target.device.count // count
        for copy in range(count):
            place = placement if count == 1 else replace(placement, port=next(placement.spare_ports))
            edit = replace(
                first, line=self.root(target), placement=place, changes=dict(first.changes), files={}
            )
            edit.data_parallel = None if keeps_layout else data_parallel
            if values["spread"] == "split":
                edit.role = "prefill" if copy < values["prefill_copies"] else "decode"
            if count > 1:
                variable = _CARD_VARIABLES[target.device.accelerator]
                variable = next((name for name in CARD_VARIABLES if name in edit.line.variables), variable)
                listed = edit.line.variables.get(variable, "").split(",")
                cards = listed if len(listed) == target.device.count else range(target.device.count)
                edit.line.variables[variable] = ",".join(map(str, cards[copy * size : (copy + 1) * size]))
            made = self.server(edit, is_alone=count == 1)
            servers.append(_with_packs(made, target.kernels.used_by(dict(values)), placement))
        return servers

    def finish(self, edit: Edit) -> None:
        if edit.changed("weights"):
            edit.set_or_remove(QUANTIZATION, self.on_load.get(edit.values["weights"]))
        if self.data_parallel and edit.data_parallel not in (None, self.copies_in(edit.line)):
            edit.set_or_remove(self.data_parallel, edit.data_parallel if edit.data_parallel != 1 else None)

    def refusal(self, target: Target) -> str | None:
        if target.build.accelerator in _CARD_VARIABLES and target.device.card is None:
            return f"it is built for {target.build.accelerator}, and this machine shows no such card"
        return super().refusal(target)

    def conflicts(self, candidate: Candidate, target: Target) -> Iterator[str]:
        values: Chosen = self.space(target).complete(candidate.knobs)
        copies, tensor = _copies(values, target), values["tensor_parallel"]
        if copies < 1 or not copies.is_integer():
            stages = values["pipeline_parallel"]
            yield f"{tensor} x {stages} cards a copy do not divide {target.device.count}"
            return
        if target.device.card and any(name.startswith("-") for name in candidate.knobs):
            cards = len(self.shown(candidate, target)) * self.cards_of(shown_line(self, candidate, target))
            if cards != target.device.count:
                yield f"its flags take {cards} cards, and the run has {target.device.count}"
        if not _splits_heads(target, tensor):
            yield f"{tensor} cards cannot share the model's attention heads evenly"
        if values["spread"] == "split" and values["prefill_copies"] >= copies:
            yield f"of {copies:g} copies, none would be left to decode"
        if values["weights"] not in self.formats(target):
            yield f"{values['weights']} weights cannot be had for {target.device.name}"
        if values["speculation"] != "none" and values["pipeline_parallel"] > 1:
            yield "speculation does not work across pipeline stages"
        if self.host_cache_bytes(values, target) > _MOST_HOST_SHARE * target.device.host_memory_bytes:
            yield "its cache would take most of the host's memory"
        yield from self.clashes(values, target)

    def fit(self, candidate: Candidate, target: Target) -> Fit:
        return self._fit(self.space(target).complete(candidate.knobs), target)

    def traits(self, candidate: Candidate, target: Target) -> Traits:
        values: Chosen = self.space(target).complete(candidate.knobs)
        kv_tokens, value_bytes = self._fit(values, target).kv_tokens, _kv_value_bytes(values)
        host_tokens = self.host_cache_bytes(values, target) / max(
            1.0, target.model.kv_bytes_per_token(value_bytes)
        )
        # Only the gateway sends a session back to its copy. Else every copy holds the same prefixes.
        alike = (1 if values["spread"] == "replicas" else _copies(values, target)) * _attention_ranks(values)
        drafter: Drafter = "none" if values["speculation"] == "none" else "lookup"
        if source := self.drafter(values["speculation"]):
            drafter = "model" if source == "model" else "head"
        # Copies that share their experts take every step together, so they count as one.
        joined = (
            int(self.expert_shards(values, max(1.0, _copies(values, target)))) if target.model.experts else 1
        )
        return Traits(
            weights="FP8" if values["weights"] in FP8_FORMATS else values["weights"],
            weight_bytes=self.formats(target).get(values["weights"]) or 2.0 * target.model.parameters,
            kv_value_bytes=value_bytes,
            sequences=self.batch_limits(values, target)[0] * joined,
            kv_tokens=kv_tokens,
            cached_tokens=(kv_tokens + host_tokens) * values["prefix_cache"] / alike,
            shares_prefixes=bool(values["prefix_cache"]),
            unrouted_caches=max(1.0, alike),
            tensor_parallel=values["tensor_parallel"] * joined,
            pipeline_parallel=values["pipeline_parallel"],
            attention_ranks=_attention_ranks(values) * joined,
            drafter=drafter,
            draft_tokens=(drafter != "lookup" and values.get("tree_depth")) or values["draft_tokens"],
            lookup_match=2 if values["speculation"] == "suffix" else values.get("ngram_match") or 3,
        )

    def occupancy(self, candidate: Candidate, target: Target) -> float:
        """On a card these engines fill all of their share with KV cache."""
        if card := target.device.card:
            return self.fit(candidate, target).usable / (card.memory_gib * GIB)
        return super().occupancy(candidate, target)

    def host_cache_bytes(self, values: Chosen, target: Target) -> float:
        return float((values.get("host_cache_gib") or 0) * GIB * _copies(values, target))

    def batch_limits(self, values: Chosen, target: Target) -> tuple[int, int]:
        """The requests and the tokens in a step, with the engine's defaults."""
        return values["max_sequences"] or 256, values["step_tokens"] or 8192

    def drafter(self, method: str) -> str | None:
        """A command may name a family's own MTP method, such as `qwen3_next_mtp`."""
        return "mtp" if method.endswith("_mtp") else self.drafters.get(method)

    def needs_draft(self, values: Chosen) -> bool:
        return self.drafter(values["speculation"]) not in (None, "mtp")

    def expert_shards(self, values: Chosen, copies: float) -> float:
        """Over how many copies the experts are spread."""
        return 1

    def shared_moves(self, target: Target) -> Iterator[Knobs]:
        """Other layouts, and the lighter formats from mild to harsh."""
        space = self.space(target)
        stock: Chosen = space.complete(self.stock(target).knobs)
        sizes = self.formats(target)
        lighter = [
            f for f in space["weights"].values if sizes.get(str(f), 0) < sizes.get(stock["weights"], 0)
        ]
        formats: list[Knobs] = [{"weights": f} for f in lighter if f not in (FP8_BLOCKS_ON_LOAD, FP8_STATIC)]
        yield from formats
        yield from target.kernels.moves(target.build.name)
        if (half := stock["tensor_parallel"] // 2) >= 1:
            # Twice the copies on half the cards each, which may fit only in a lighter format.
            yield from ({"tensor_parallel": half} | format for format in ({}, *formats[:1]))
        yield {"tensor_parallel": 2 * stock["tensor_parallel"]}
        yield {"spread": "replicas"}
        yield {"spread": "split", "prefill_copies": max(1, int(_copies(stock, target)) // 2)}
        yield {"expert_parallel": True}

    def _fit(self, values: Chosen, target: Target) -> Fit:
        model, device = target.model, target.device
        tensor, stages = values["tensor_parallel"], values["pipeline_parallel"]
        copies = _copies(values, target)
        widened = 2 if values.get("dtype") == "float32" else 1
        size = self.formats(target).get(values["weights"]) or model.weight_bytes[model.stock_weights]
        if model.stock_weights == "F32":  # These engines load 32-bit weights as 16-bit ones.
            size //= 2
        in_experts = model.expert_bytes_share(values["weights"])
        shared = in_experts / self.expert_shards(values, max(1.0, copies))
        ranks = _attention_ranks(values)
        repeated = (1 - in_experts) * (ranks if model.experts else 1)
        weights = widened * size * (repeated + shared) / (tensor * stages)
        value_bytes = _kv_value_bytes(values)
        kv = model.kv_bytes(target.context, value_bytes, tensor // ranks) / stages
        if target.draft and self.needs_draft(values):
            weights += target.draft.weight_bytes[target.draft.stock_weights] / tensor
            kv += target.draft.kv_bytes(target.context, value_bytes, tensor)
        working = working_bytes(
            model,
            device,
            step_tokens=max(values["step_tokens"] or 8192, 0) or target.context,
            sequences=self.batch_limits(values, target)[0],
            tensor_parallel=tensor,
        )
        memory = (device.own_memory_bytes or device.host_memory_bytes) / device.count
        usable = memory * (values["memory_share"] or 0.9)
        working -= target.memory_correction
        contexts = max(0.0, usable - weights - working) / max(kv, 1.0) * ranks
        return Fit(weights, kv, working, usable, round(contexts * target.context * copies), model.is_known)

    def _offers(self, knob: Knob, value: KnobValue, target: Target) -> bool:
        build = target.build
        for module, needs_it in self.optional_modules.items():
            is_absent = module not in build.modules and build.origin != "assumed"
            if is_absent and needs_it[0] == knob.name and value in needs_it[1:]:
                return False
        if knob.name == "speculation" and (needed := self.drafters.get(str(value))):
            draft = target.draft and (target.draft.draft_head or "model")
            return bool(target.model.mtp_layers) if needed == "mtp" else needed == draft
        listed = re.fullmatch(r"\{(.*)\}", build.flags.get(knob.flags[0], "")) if knob.flags else None
        return bool(not listed or knob.key or value == knob.default or str(value) in listed[1].split(","))


def _with_packs(server: Server, kernels: Kernels, placement: Placement) -> Server:
    env, files = dict(server.env), dict(server.files)
    for pack in kernels.packs:
        folder = pack.folder(placement.settings_folder)
        files |= {folder / name: text for name, text in pack.files.items()}
        for name in pack.variables:
            env[name] = f"{env[name]}:{folder}" if name in env else str(folder)
    return replace(server, env=env, files=files)


def _kv_value_bytes(values: Chosen) -> float:
    unquantized = 4.0 if values.get("dtype") == "float32" else 2.0
    return next((size for part, size in _KV_VALUE_BYTES if part in str(values["kv_type"])), unquantized)


def _attention_ranks(values: Chosen) -> int:
    return max(1, int(values["tensor_parallel"])) if values.get("attention_parallel") else 1


def _copies(values: Chosen, target: Target) -> float:
    return float(target.device.count / max(1, values["tensor_parallel"] * values["pipeline_parallel"]))


def _splits_heads(target: Target, cards: int) -> bool:
    model = target.model
    if cards < 1 or model.attention_heads % cards:
        return False
    return bool(model.kv_latent) or model.kv_heads % cards == 0 or cards % model.kv_heads == 0
