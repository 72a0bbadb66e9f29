"""Two servers, right or wrong on the same cases."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from scipy.special import bdtr, ndtri

_ALPHA = 0.05


@dataclass(frozen=True)
class Paired:
    cases: int
    reference: int
    lost: int
    gained: int

    @classmethod
    def of(cls, reference: Sequence[bool], candidate: Sequence[bool]) -> "Paired":
        pairs = list(zip(reference, candidate, strict=True))
        return cls(len(pairs), sum(reference), pairs.count((True, False)), pairs.count((False, True)))

    @property
    def candidate(self) -> int:
        return self.reference - self.lost + self.gained

    @property
    def is_clearly_worse(self) -> bool:
        """By the exact sign test on the cases in which they differ."""
        return self.lost > self.gained and bool(bdtr(self.gained, self.lost + self.gained, 0.5) < _ALPHA)

    @property
    def greatest_loss(self) -> float:
        """A one-sided 95% bound, by Bonett and Price's interval, which also holds where few cases differ."""
        cases = self.cases + 2
        lost, gained = (self.lost + 1) / cases, (self.gained + 1) / cases
        return (
            lost
            - gained
            + float(ndtri(1 - _ALPHA)) * math.sqrt((lost + gained - (lost - gained) ** 2) / cases)
        )

    @property
    def evidence(self) -> dict[str, float | int | None]:
        return {**vars(self), "candidate": self.candidate}
