"""An installed copy of an engine."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

Accelerator = Literal["cpu", "cuda", "metal", "vulkan"]


class Build(BaseModel):
    model_config = ConfigDict(frozen=True)

    engine: str
    executable: Path
    origin: Literal["user", "compiled", "conda-forge"]
    version: str
    accelerator: Accelerator
    flags: dict[str, str]
    """Every spelling of every flag that this version accepts, with the flag's whole help entry."""
    notices: tuple[str, ...] = ()
