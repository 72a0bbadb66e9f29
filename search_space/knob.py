"""A setting that can be searched, declared once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from search_space.candidate import KnobValue

Kind = Literal["batching", "cache", "quantization", "speculation", "kernel", "parallelism"]
Values = Mapping[str, KnobValue | None]


@dataclass(frozen=True)
class Knob:
    name: str
    kind: Kind
    summary: str
    values: tuple[KnobValue, ...]
    """What the search tries. Numbers are in order, and lossy values go from mild to harsh."""
    default: KnobValue | None = None
    """None where the engine works it out."""
    flags: tuple[str, ...] = ()
    """Its spellings, the preferred one first. Empty if the engine's adapter spells it."""
    off_flags: tuple[str, ...] = ()
    """For a switch: the spellings that turn it off."""
    condition: Callable[[Values], bool] = lambda _: True
    """Whether it has any effect, given the knobs declared before it."""
    changes_outputs: bool = False

    def spell(self, value: KnobValue) -> list[str]:
        if self.off_flags:
            return [self.flags[0] if value else self.off_flags[0]]
        return [self.flags[0], str(value)] if self.flags else []
