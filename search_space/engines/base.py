"""What the tuner needs of an engine."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Literal

from pydantic import BaseModel, ConfigDict

from search_space.build import Build
from search_space.candidate import Candidate, Knobs
from search_space.hardware import Device
from search_space.knob import Knob
from search_space.model import ModelFacts
from search_space.space import Space

FailureClass = Literal["out_of_memory", "bad_flag", "unsupported_model", "hang", "crash"]
Bottleneck = Literal["queueing", "prefill", "decode", "kv_cache", "draft_acceptance", "host_cpu", "none"]
Signal = Literal["queued", "running", "preemptions", "drafted", "accepted"]


class Target(BaseModel):
    """What stays the same for all candidates of a run."""

    model_config = ConfigDict(frozen=True)

    build: Build
    model: ModelFacts
    device: Device
    context: int
    draft: ModelFacts | None = None


@dataclass(frozen=True)
class Placement:
    """Where one launch finds its files, and where it answers."""

    weights: Path
    draft_weights: Path | None
    name: str
    port: int


@dataclass(frozen=True)
class ParsedFlags:
    candidate: Candidate
    context: int | None
    """The context length that the flags give a request, if they say."""


class Engine(ABC):
    name: ClassVar[str]
    ready_path: ClassVar[str] = "/health"
    metric_names: ClassVar[Mapping[str, Signal]]
    failure_patterns: ClassVar[Mapping[FailureClass, str]]
    remedies: ClassVar[Mapping[Bottleneck, tuple[str, ...]]]
    """The knobs that address each bottleneck."""

    @abstractmethod
    def knobs(self, target: Target) -> tuple[Knob, ...]:
        """Every knob that makes sense for this model and device."""

    @abstractmethod
    def command(self, candidate: Candidate, target: Target, placement: Placement) -> list[str]: ...

    @abstractmethod
    def parse_flags(self, words: Sequence[str]) -> ParsedFlags:
        """A user's flags as knobs. Needs no installed engine."""

    @abstractmethod
    def misfit(self, candidate: Candidate, target: Target) -> str | None:
        """Why the candidate cannot fit the device, if it cannot."""

    @abstractmethod
    def first_moves(self, target: Target, concurrency: float) -> list[Knobs]:
        """Changes that often pay, the most promising first, given the requests in flight at capacity."""

    def space(self, target: Target) -> Space:
        """The knobs, with nothing to try for those that the installed version lacks."""
        return Space(
            tuple(
                replace(knob, values=()) if self.lacks(knob, target) else knob for knob in self.knobs(target)
            )
        )

    def lacks(self, knob: Knob, target: Target) -> bool:
        return any(flags[0] not in target.build.flags for flags in (knob.flags, knob.off_flags) if flags)

    def classify(self, log: str) -> FailureClass:
        matches = (kind for kind, pattern in self.failure_patterns.items() if re.search(pattern, log, re.I))
        return next(matches, "crash")
