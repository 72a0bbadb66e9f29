"""What decides a candidate's speed, in words that hold for every engine."""

from dataclasses import dataclass
from typing import Literal

from search_space.drafting.counting import DraftCount
from search_space.knob import Knob

Drafter = Literal["none", "lookup", "model", "head"]

_SIZING = {
    *("tensor_parallel", "pipeline_parallel", "slots", "max_sequences", "kv_pool", "memory_share"),
    *("attention_parallel", "spread"),
    *("prefix_cache", "prompt_cache", "host_cache", "host_cache_ratio", "host_cache_gib", "host_cache_mib"),
}


@dataclass(frozen=True)
class Traits:
    weights: str
    weight_bytes: float
    """Of the whole model."""
    kv_value_bytes: float
    sequences: int
    """The most that one copy of the model decodes at once."""
    kv_tokens: float
    cached_tokens: float
    """What its prefix caches hold, on the device and off it."""
    shares_prefixes: bool = False
    """Requests that run at once hold a common prefix only once."""
    unrouted_caches: float = 1.0
    """The caches among which a session's requests fall at random. Each holds the same common prefixes."""
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    attention_ranks: int = 1
    """The groups of a copy's cards that each attend to their own requests. All share the experts."""
    drafter: Drafter = "none"
    draft_tokens: int = 0
    lookup_match: int = 3
    counted: DraftCount | None = None
    """What its drafter did with known answers. It takes the place of an estimate."""


def shows_in_traits(knob: Knob) -> bool:
    return knob.kind in ("quantization", "speculation") or knob.name in _SIZING
