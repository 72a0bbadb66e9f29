"""llama.cpp's server."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from search_space.candidate import Candidate, Knobs, KnobValue
from search_space.engines.base import (
    Bottleneck,
    Engine,
    FailureClass,
    ParsedFlags,
    Placement,
    Signal,
    Target,
)
from search_space.engines.llama_server_knobs import KNOBS, knobs_for
from search_space.errors import BadInputError
from search_space.knob import Knob

GIB = 2**30
_USABLE_MEMORY = 0.9
_KV_VALUE_BYTES = {
    "f32": 4.0,
    "q8_0": 34 / 32,
    "q5_1": 24 / 32,
    "q5_0": 22 / 32,
    "q4_1": 20 / 32,
    "q4_0": 18 / 32,
}
_CONTEXT_FLAGS = ("--ctx-size", "-c")
_OUR_FLAGS = ("--host", "--port", "--alias", "-a")
_REFUSED_FLAGS = {
    ("--model", "-m", "--hf-repo", "-hf", "-hfr", "--model-url", "-mu"): "give the model as MODEL",
    ("--model-draft", "--spec-draft-model", "-md"): "give the draft model with --draft-model",
    ("--api-key", "--api-key-file"): "the engine listens on loopback only; set TRIMTAB_GATEWAY_KEY instead",
}


class LlamaServer(Engine):
    name = "llama-server"
    metric_names: ClassVar[Mapping[str, Signal]] = {
        "llamacpp:requests_deferred": "queued",
        "llamacpp:requests_processing": "running",
        "llamacpp:spec_decode_num_draft_tokens_total": "drafted",
        "llamacpp:spec_decode_num_accepted_tokens_total": "accepted",
    }
    failure_patterns: ClassVar[Mapping[FailureClass, str]] = {
        "bad_flag": r"invalid argument|error while handling argument|argument has been removed",
        "out_of_memory": r"out of (device )?memory|failed to allocate|unable to allocate|bad_alloc",
        "unsupported_model": r"unknown model architecture|error loading model|failed to load model",
    }
    remedies: ClassVar[Mapping[Bottleneck, tuple[str, ...]]] = {
        "queueing": ("slots", "kv_unified"),
        "prefill": ("flash_attention", "weights", "micro_batch", "batch_threads"),
        "decode": ("weights", "speculation", "flash_attention", "threads"),
        "kv_cache": ("slots", "kv_pool", "host_cache_mib", "slot_similarity", "prompt_cache"),
        "draft_acceptance": ("speculation", "ngram_match", "draft_tokens"),
        "host_cpu": ("gpu_layers", "cpu_expert_layers", "threads"),
    }

    def knobs(self, target: Target) -> tuple[Knob, ...]:
        return knobs_for(target)

    def command(self, candidate: Candidate, target: Target, placement: Placement) -> list[str]:
        space = self.space(target)
        values = space.complete(candidate.knobs)
        chosen = space.normalize(candidate.knobs)
        if chosen.keys() & {"slots", "kv_unified"}:
            # Naming a slot count silently splits the KV buffer, so the two are always spelled together.
            chosen = {"slots": 4, "kv_unified": True} | chosen
        words = [str(target.build.executable), "--model", str(placement.weights)]
        words += ["--ctx-size", str(_kv_tokens(values, target))]
        for knob in space:
            if knob.name in chosen and not (knob.name == "kv_unified" and self.lacks(knob, target)):
                words += knob.spell(chosen[knob.name])
        if values["speculation"] == "draft-simple" and placement.draft_weights:
            words += ["--model-draft", str(placement.draft_weights)]
        words += candidate.fixed_flags
        return [
            *words,
            "--metrics",
            "--alias",
            placement.name,
            "--host",
            "127.0.0.1",
            "--port",
            str(placement.port),
        ]

    def parse_flags(self, words: Sequence[str]) -> ParsedFlags:
        by_flag = {flag: knob for knob in KNOBS for flag in (*knob.flags, *knob.off_flags)}
        left = deque(
            part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])
        )
        if left and Path(left[0]).name == self.name:
            left.popleft()
        knobs: Knobs = {}
        fixed: list[str] = []
        kv_tokens = 0
        while left:
            flag = left.popleft()
            _refuse(flag, first=not fixed)
            if (knob := by_flag.get(flag)) and knob.off_flags:
                knobs[knob.name] = flag in knob.flags
            elif knob:
                knobs[knob.name] = _typed(flag, _value(flag, left), knob.default)
            elif flag in _CONTEXT_FLAGS:
                kv_tokens = int(_typed(flag, _value(flag, left), 0))
            elif flag in _OUR_FLAGS:
                _value(flag, left)
            elif flag != "--metrics":
                fixed.append(flag)
        slots = int(knobs.get("slots", -1))
        if slots < 0:
            knobs.pop("slots", None)
        elif slots == 0:
            raise BadInputError("--parallel must be at least 1")
        else:
            knobs.setdefault("kv_unified", False)
        shares = 1 if knobs.get("kv_unified", True) else int(knobs.get("slots", 4))
        candidate = Candidate(engine=self.name, knobs=knobs, fixed_flags=tuple(fixed))
        return ParsedFlags(candidate, kv_tokens // shares if kv_tokens > 0 else None)

    def misfit(self, candidate: Candidate, target: Target) -> str | None:
        values = self.space(target).complete(candidate.knobs)
        model, device = target.model, target.device
        tokens = _kv_tokens(values, target)
        value_bytes = (
            sum(_KV_VALUE_BYTES.get(str(values[name]), 2.0) for name in ("key_type", "value_type")) / 2
        )
        needed = model.weight_bytes[str(values["weights"])] + tokens * model.kv_bytes_per_token(value_bytes)
        if values["speculation"] == "draft-simple" and (draft := target.draft):
            needed += draft.weight_bytes[draft.stock_weights] + tokens * draft.kv_bytes_per_token()
        available = device.host_memory_bytes + (device.own_memory_bytes or 0)
        if device.own_memory_bytes and values["gpu_layers"] != "auto":
            layers = model.layers if values["gpu_layers"] == "all" else int(str(values["gpu_layers"]))
            experts_left = model.expert_share * int(str(values["cpu_expert_layers"])) / model.layers
            needed *= min(1, layers / model.layers)
            needed -= model.weight_bytes[str(values["weights"])] * experts_left
            available = device.own_memory_bytes
        if needed <= available * _USABLE_MEMORY:
            return None
        return (
            f"its weights and {tokens:,} tokens of KV cache need an estimated {needed / GIB:.1f} GiB, "
            f"and {available * _USABLE_MEMORY / GIB:.1f} GiB is usable"
        )

    def first_moves(self, target: Target, concurrency: float) -> list[Knobs]:
        ngram: Knobs = {"speculation": "ngram-simple", "ngram_match": 3, "ngram_draft": 12}
        draft: Knobs = {"speculation": "draft-simple", "draft_tokens": 4}
        moves: list[Knobs] = [{"weights": "Q8_0"}, ngram, draft]
        if target.device.accelerator == "cpu":
            moves.insert(0, {"flash_attention": "off"})
        else:
            moves += [
                {"gpu_layers": "all"},
                {"micro_batch": 1024},
                {"key_type": "q8_0", "value_type": "q8_0"},
            ]
        if concurrency > 1.5:
            # By default a request takes over any slot that holds its system prompt, and that slot's session
            # loses its prefix. A high similarity sends it to the host cache for its own instead.
            moves.insert(0, {"kv_unified": False, "slot_similarity": 0.8})
            more = next((n for n in (8, 12, 16, 24, 32, 48) if n >= 1.5 * concurrency), 64)
            moves.insert(2, {"slots": more, "kv_unified": False})
            if target.device.accelerator == "cpu":
                # A CPU gains little from a batch, and a smaller one trades waiting for quicker tokens.
                moves.insert(2, {"slots": 3, "kv_unified": False})
        return [*moves, {"batch": 256}, {"weights": "Q6_K"}, {"weights": "Q4_K_M"}]


def _kv_tokens(values: Mapping[str, Any], target: Target) -> int:
    """Each slot can always hold a whole context: the length is a requirement, not a knob."""
    contexts: float = values["kv_pool"] if values["kv_unified"] else values["slots"]
    return math.ceil(target.context * contexts)


def _refuse(flag: str, *, first: bool) -> None:
    if first and not flag.startswith("-"):
        raise BadInputError(f"baseline: expected a flag, found {flag!r}")
    for flags, advice in _REFUSED_FLAGS.items():
        if flag in flags:
            raise BadInputError(f"baseline: leave out {flag}; {advice}")


def _value(flag: str, left: deque[str]) -> str:
    if not left or (left[0].startswith("-") and not left[0][1:].isdigit()):
        raise BadInputError(f"baseline: {flag} needs a value")
    return left.popleft()


def _typed(flag: str, text: str, default: KnobValue | None) -> KnobValue:
    if isinstance(default, str):
        if not text.replace("-", "").replace("_", "").replace(",", "").isalnum():
            raise BadInputError(f"baseline: {text!r} is not a value of {flag}")
        return int(text) if text.isdecimal() else text
    try:
        return float(text) if isinstance(default, float) else int(text)
    except ValueError:
        raise BadInputError(f"baseline: {flag} needs a number, not {text!r}") from None
