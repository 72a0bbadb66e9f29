"""What traffic and an SLO ask of an engine, in the few figures that a prediction needs."""

import statistics
from collections.abc import Iterable
from typing import Self

from pydantic import BaseModel

from profiler.replay.workload import ASSUMED_OUTPUT_TOKENS
from profiler.sample import Sample
from profiler.slo import Slo
from profiler.traffic.profile import CurvePoint, Profile

LOOKUP_MATCH = 3
_ASSUMED_PROMPT_TOKENS = 512


def answer_tokens(profile: Profile) -> float:
    """Their mean. Where the traffic does not show it, a guess within the requests' own limits."""
    if answers := profile.output_tokens or profile.estimated_output_tokens:
        return answers.mean
    limits = profile.sampling and profile.sampling.max_tokens
    return min(ASSUMED_OUTPUT_TOKENS, limits.mean) if limits else ASSUMED_OUTPUT_TOKENS


class Copying(BaseModel, frozen=True):
    """How far answers repeat what is already in their context. The defaults are a guess, for chat."""

    chance: float = 0.1
    """The share of an answer's tokens that follow three which have occurred before."""
    accuracy: float = 0.4
    """Of those, the share that also followed them then."""

    @classmethod
    def of(cls, exchanges: Iterable[tuple[list[str], list[str]]]) -> Self:
        """From the tokens, or words, of prompts and their answers."""
        tokens = matched = right = 0
        for prompt, answer in exchanges:
            text, followers = prompt + answer, dict[tuple[str, ...], str]()
            for place in range(LOOKUP_MATCH, len(text)):
                before = tuple(text[place - LOOKUP_MATCH : place])
                if place >= len(prompt) + LOOKUP_MATCH:
                    tokens += 1
                    matched += before in followers
                    right += followers.get(before) == text[place]
                followers[before] = text[place]
        return cls(chance=matched / tokens, accuracy=(right + 1) / (matched + 2)) if tokens else cls()


class Pace(BaseModel, frozen=True):
    """Stock at no load, as measured."""

    prompt_token_s: float
    output_token_s: float

    @classmethod
    def of(cls, unloaded: Sample) -> Self | None:
        first, later = (unloaded.latencies[metric].values for metric in ("ttft", "tpot"))
        if not (first and later):
            return None
        return cls(prompt_token_s=cls.of_prompts(unloaded), output_token_s=statistics.median(later))

    @staticmethod
    def of_prompts(unloaded: Sample) -> float:
        """It is known even where every answer is a single token."""
        computed = max(1, unloaded.input_tokens - (unloaded.cached_tokens or 0))
        return sum(unloaded.latencies["ttft"].values) / computed


class Demand(BaseModel, frozen=True):
    prompt_tokens: float
    output_tokens: float
    requests_per_s: float | None = None
    peak_requests_per_s: float | None = None
    """In the busiest minute."""
    hit_curve: tuple[CurvePoint, ...] = ()
    copying: Copying = Copying()
    slo: Slo = Slo()
    pace: Pace | None = None

    @classmethod
    def of(cls, profile: Profile, shrink: int = 1) -> Self:
        prompts = profile.input_tokens or profile.estimated_input_tokens
        minute = profile.arrivals and profile.arrivals.busiest_minute
        return cls(
            peak_requests_per_s=max(minute.requests_per_s, profile.requests_per_s or 0) if minute else None,
            prompt_tokens=max(1.0, (prompts.mean if prompts else _ASSUMED_PROMPT_TOKENS) / shrink),
            output_tokens=max(1.0, answer_tokens(profile) / shrink),
            requests_per_s=profile.requests_per_s,
            hit_curve=tuple(
                CurvePoint(kv_tokens=point.kv_tokens // shrink, hit_ratio=point.hit_ratio)
                for point in profile.hit_curve or ()
            ),
        )

    def as_measured(self, unloaded: Sample, slo: Slo, *, stops_by_itself: bool) -> Self:
        if (pace := Pace.of(unloaded)) is None:
            return self.model_copy(update={"slo": slo})
        answers = unloaded.latencies["ttft"].count
        outputs = unloaded.output_tokens / answers if stops_by_itself else self.output_tokens
        return self.model_copy(update={"slo": slo, "pace": pace, "output_tokens": outputs})
