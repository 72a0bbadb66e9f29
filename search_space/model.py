"""What the search needs to know of a model."""

from pydantic import BaseModel, ConfigDict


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
    stock_weights: str
    """The format of the submitted weights, such as F16."""
    weight_bytes: dict[str, int]
    """Every format that can be had, with its size: exact where the file exists, else an estimate."""

    def kv_bytes_per_token(self, bytes_per_value: float = 2.0) -> float:
        return 2 * self.layers * self.kv_heads * self.head_size * bytes_per_value
