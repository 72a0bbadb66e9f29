"""What a benchmark is asked to do."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from profiler.slo import Seconds, Slo

Mode = Literal["recorded", "steady", "capacity", "offline", "single"]

_MODES_OF: dict[str, tuple[Mode, ...]] = {
    "rate": ("steady", "capacity"),
    "duration": ("recorded", "steady", "capacity"),
    "requests": ("recorded", "offline", "single"),
    "streams": ("offline",),
}


class BenchOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    mode: Mode = "recorded"
    slo: Slo = Slo()
    rate: float | None = Field(default=None, gt=0, le=100_000)
    duration: Seconds | None = Field(default=None, ge=0.2)
    requests: int | None = Field(default=None, ge=1)
    streams: int | None = Field(default=None, ge=1)
    price_per_hour: float | None = Field(default=None, gt=0)
    seed: int = Field(default=0, ge=0)
    shrink: int = Field(default=1, ge=1, le=4096)
    max_wait: Seconds = Field(default=10.0, ge=0)
    prefix_hit_ratio: float | None = Field(default=None, ge=0, lt=1)

    @model_validator(mode="after")
    def _fits_the_mode(self) -> Self:
        for option, modes in _MODES_OF.items():
            if getattr(self, option) is not None and self.mode not in modes:
                raise ValueError(f"--{option} goes with --mode {' or '.join(modes)}, not {self.mode}")
        if self.mode == "steady" and self.rate is None:
            raise ValueError("--mode steady needs --rate")
        if self.mode == "capacity" and not self.slo.terms:
            raise ValueError("--mode capacity needs --slo, since capacity is the load at which it holds")
        return self
