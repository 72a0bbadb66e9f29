"""What the search needs to know of a model."""

from typing import Literal

from pydantic import BaseModel

FULL_PRECISION = ("F16", "BF16", "F32")
"""In order of preference."""
FP8_STATIC = "FP8-static"
"""The format whose activation scales are calibrated on the traffic."""

WeightsSource = Literal["checkpoint", "estimate"]


class LatentHeads(BaseModel, frozen=True):
    """The sizes of latent attention's projections."""

    query_rank: int
    rope: int
    plain: int
    value: int


class KvCache(BaseModel, frozen=True):
    """What some layers keep of the tokens that they have seen."""

    layers: int = 1
    values: int
    """Of one entry in one layer."""
    heads: int = 1
    """The most cards that an entry can be split between."""
    window: int = 0
    """The most tokens that it keeps, if there is a limit."""
    compression: int = 1
    """The tokens that share one entry."""
    value_bytes: int | None = None
    """Where that does not follow the type of the KV cache."""

    def bytes_per_token(self, bytes_per_value: float, cards: int = 1) -> float:
        values = self.layers * self.values / self.compression / min(cards, self.heads)
        return values * (self.value_bytes or bytes_per_value)


class ModelSize(BaseModel):
    """A model's size as people are shown it. What is unknown is null."""

    weights_bytes: int | None
    weights_source: WeightsSource | None
    kv_bytes_per_token: int | None
    """For each further token of a long context, at 16 bits."""
    state_bytes_per_sequence: int | None
    """The state of Mamba and linear-attention layers, which does not grow with the context."""
    unknown: str | None
    """Why a size is unknown."""


class ModelFacts(BaseModel, frozen=True):
    """Its sizes always hold a best guess, by which candidates can be ranked. `size` says what is known."""

    architecture: str
    parameters: int
    """Of the language model, without its MTP layers."""
    encoder_parameters: int = 0
    """Of its encoders for images and sound."""
    layers: int
    attention_heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context_length: int
    experts: int = 0
    expert_share: float = 0.0
    """The part of all parameters that lies in routed experts."""
    stock_expert_bytes_share: float | None = None
    """The same part of the stock weights' bytes, which is smaller where only the experts are quantized."""
    active_experts: int = 0
    hidden_size: int = 0
    feed_forward_size: int = 0
    """The width that one token passes through: of the MLP, or of all its experts."""
    dense_size: int = 0
    """The width of the MLP in layers without experts."""
    dense_layers: int | None = None
    """Those with an MLP. None for all that have no experts."""
    expert_size: int = 0
    expert_layers: int = 0
    latent_heads: LatentHeads | None = None
    kv_latent: int = 0
    """With latent attention (MLA), the values that a layer caches for a token."""
    sliding_window: int = 0
    sliding_layers: int = 0
    kv_caches: tuple[KvCache, ...] | None = None
    """None where the layers that attend differ in nothing but a sliding window."""
    state_bytes: int = 0
    """What Mamba and linear-attention layers keep for one sequence."""
    cacheless_layers: int = 0
    """The layers without attention."""
    mtp_layers: int = 0
    draft_head: Literal["eagle", "eagle3", "dflash"] | None = None
    """It is no model of its own, but drafts from another's hidden states."""
    has_tied_embeddings: bool = False
    has_vision: bool = False
    fp8_blocks: bool = False
    """Its weights have a scale for each block of 128 by 128."""
    stock_weights: str
    """The format of the submitted weights, such as F16."""
    weight_bytes: dict[str, int]
    """Every format that can be had, with its size: exact where the file exists, else an estimate."""
    weights_source: WeightsSource | None = "estimate"
    """Where the size of the stock weights comes from. None for a mere guess."""
    is_cache_known: bool = True
    doubt: str | None = None
    """Why one of the two is unknown."""

    @property
    def is_known(self) -> bool:
        return self.weights_source is not None and self.is_cache_known

    @property
    def size(self) -> ModelSize:
        growth = sum(cache.bytes_per_token(2.0) for cache in self._caches() if not cache.window)
        return ModelSize(
            weights_bytes=self.weight_bytes[self.stock_weights] if self.weights_source else None,
            weights_source=self.weights_source,
            kv_bytes_per_token=round(growth) if self.is_cache_known else None,
            state_bytes_per_sequence=self.state_bytes if self.is_cache_known else None,
            unknown=None if self.is_known else self.doubt,
        )

    def weighing(self, stock_bytes: int) -> "ModelFacts":
        """With the size that its checkpoint has, in place of the estimate."""
        sizes = self.weight_bytes | {self.stock_weights: stock_bytes}
        return self.model_copy(update={"weight_bytes": sizes, "weights_source": "checkpoint"})

    def kv_bytes_per_token(self, bytes_per_value: float = 2.0) -> float:
        """What a prefix cache stores for a token: in every layer, also those with a sliding window."""
        return sum(cache.bytes_per_token(bytes_per_value) for cache in self._caches())

    def kv_bytes(self, context: int, bytes_per_value: float = 2.0, tensor_parallel: int = 1) -> float:
        """Of one context on one card, with its recurrent state."""
        return self.state_bytes / tensor_parallel + sum(
            min(context, cache.window or context) * cache.bytes_per_token(bytes_per_value, tensor_parallel)
            for cache in self._caches()
        )

    def attended_tokens(self, context: int) -> float:
        """What one token attends to, summed over the layers."""
        return sum(
            cache.layers * min(context, cache.window or context) / cache.compression
            for cache in self._caches()
            if not cache.value_bytes
        )

    def expert_bytes_share(self, format: str) -> float:
        """The part of that format's bytes that lies in routed experts."""
        if format == self.stock_weights and self.stock_expert_bytes_share is not None:
            return self.stock_expert_bytes_share
        return self.expert_share

    @property
    def active_share(self) -> float:
        """The part of the weights that one token reads."""
        return 1 - self.expert_share * (1 - self.active_experts / self.experts) if self.experts else 1.0

    def _caches(self) -> tuple[KvCache, ...]:
        if self.kv_caches is not None:
            return self.kv_caches
        values = self.kv_latent or 2 * self.kv_heads * self.head_size
        heads = 1 if self.kv_latent else max(1, self.kv_heads)
        full_layers = self.layers - self.cacheless_layers - self.sliding_layers
        return (
            KvCache(layers=full_layers, values=values, heads=heads),
            KvCache(layers=self.sliding_layers, values=values, heads=heads, window=self.sliding_window),
        )
