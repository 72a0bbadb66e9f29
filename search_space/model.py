"""What the search needs to know of a model."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

FULL_PRECISION = ("F16", "BF16", "F32")
"""In order of preference."""


class LatentHeads(BaseModel):
    """The sizes of latent attention's projections."""

    model_config = ConfigDict(frozen=True)

    query_rank: int
    rope: int
    plain: int
    value: int


class ModelFacts(BaseModel):
    model_config = ConfigDict(frozen=True)

    architecture: str
    parameters: int
    layers: int
    attention_heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context_length: int
    experts: int = 0
    expert_share: float = 0.0
    """The part of all parameters that lies in routed experts."""
    active_experts: int = 0
    hidden_size: int = 0
    feed_forward_size: int = 0
    """The width that one token passes through: of the MLP, or of all its experts."""
    dense_size: int = 0
    """The width of the MLP in layers without experts."""
    expert_size: int = 0
    expert_layers: int = 0
    latent_heads: LatentHeads | None = None
    kv_latent: int = 0
    """With latent attention (MLA), the values that a layer caches for a token."""
    sliding_window: int = 0
    sliding_layers: int = 0
    cacheless_layers: int = 0
    """Linear-attention and state-space layers, whose state does not grow with the context."""
    mtp_layers: int = 0
    draft_head: Literal["eagle", "eagle3"] | None = None
    """It is no model of its own, but drafts from another's hidden states."""
    has_vision: bool = False
    fp8_blocks: bool = False
    """Its weights have a scale for each block of 128 by 128."""
    stock_weights: str
    """The format of the submitted weights, such as F16."""
    weight_bytes: dict[str, int]
    """Every format that can be had, with its size: exact where the file exists, else an estimate."""

    def kv_bytes_per_token(self, bytes_per_value: float = 2.0) -> float:
        """Of a context that is shorter than any sliding window."""
        return self.kv_bytes(1, bytes_per_value)

    def kv_bytes(self, context: int, bytes_per_value: float = 2.0, tensor_parallel: int = 1) -> float:
        """Of one context on one card. A latent is not split between cards, and nor is a single head."""
        values = self.kv_latent or 2 * self.head_size * max(1.0, self.kv_heads / tensor_parallel)
        full_layers = self.layers - self.sliding_layers - self.cacheless_layers
        held = full_layers * context + self.sliding_layers * min(context, self.sliding_window)
        return held * values * bytes_per_value

    @property
    def active_share(self) -> float:
        """The part of the weights that one token reads."""
        return 1 - self.expert_share * (1 - self.active_experts / self.experts) if self.experts else 1.0
