"""What one replay showed."""

import math
from collections.abc import Sequence

from pydantic import BaseModel, Field

from profiler.distribution import Latencies
from profiler.meters import Readings
from profiler.slo import Latency, Slo, Term

MAX_PRESSURE = 4.0
IMPLIED_ERROR_RATE = Term(metric="error_rate", limit=0.01)
OUTRAN_THE_CLIENT = (
    "The load generator could not keep up with the engine, so the search for capacity ended there, and the "
    "figure is a lower bound. More cores on the measuring machine would help."
)
_LAG_P95_S = 0.02
_LAG_MAX_S = 0.5
_TOKENS_THAT_CAN_OUTRUN = 5000
"""A second: a quarter of what one process takes. Below it, a lag comes from other work on the machine."""
_CLEARLY_FURTHER = 1.2
_KEPT_UP = 0.97
_MOST_MISSING = 0.05
_BACKLOG_SIGMAS, _BACKLOG_SHARE = 3.0, 0.05


class Sample(BaseModel, frozen=True):
    """Counts and latencies are of the requests that were due in the window, however late they ended."""

    load: float | None = None
    """Requests a second that were offered, at the assumed pace."""
    asked_load: float | None = None
    seed: int = 0
    """With `asked_load`, it chooses the same sessions again."""
    window_s: float
    requests: int
    failed: int = 0
    unfinished: int = 0
    first_error: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    missing_tokens: int = 0
    """Output that was forced with `ignore_eos`, and did not come."""
    is_buffered: bool = False
    """Most streams came all at once, so the times between tokens are unknown."""
    tokens_per_s: float
    """Output tokens that arrived within the window."""
    offered_tokens_per_s: float | None = None
    """Of a primed replay: what its load comes to at the traffic's mean answer."""
    level_tokens_per_s: float | None = None
    """The same with each request's tokens spread over its time, so that the window's ends matter less."""
    prompt_mix: float | None = None
    """New prompt tokens for each output token. It is the traffic's, whatever the server's cache held."""
    mix_correction: float = 1.0
    """What its throughput is multiplied by to compare it with another's. See `at_one_mix`."""
    latencies: dict[Latency, Latencies]
    cached_tokens: int | None = None
    lost_tokens: int | None = None
    """Prompt tokens that the session's turn before had sent, and that were computed again."""
    in_flight: float = 0.0
    streaming: float = 0.0
    """Those of them that were past their first token."""
    filled_by: int | None = None
    """How many requests filled the KV cache, if priming got that far."""
    backlog: float = 0.0
    """Under a steady load, how many more requests were in flight in the last quarter than in the first."""
    busy_share: float = 0.0
    prefill_share: float | None = None
    """An estimate of the part of the busy time that went on prompts."""
    lag_p95_s: float = 0.0
    lag_max_s: float = 0.0
    readings: Readings = Readings()
    stretches: tuple["Sample", ...] = Field(default=(), exclude=True)
    """The window's parts, if it has several. They are not stored."""

    @property
    def throughput(self) -> float:
        """For fitting."""
        return self.mix_correction * self._steady_tokens_per_s

    @property
    def _steady_tokens_per_s(self) -> float:
        """A growing queue would lend a level figure tokens that came long after the window."""
        is_steady = self.level_tokens_per_s is not None and self.backlog <= self._chance_backlog
        return (self.level_tokens_per_s or 0.0) if is_steady else self.tokens_per_s

    @property
    def taken_load(self) -> float | None:
        """The requests a second that a primed replay's server got through, however many were offered."""
        if not (self.load and self.offered_tokens_per_s and self.tokens_per_s):
            return None
        return self.load * self.tokens_per_s / self.offered_tokens_per_s

    def missed_by_priming(self, slo: Slo) -> bool:
        """It began full and kept up with its load, so its waits may be the priming's and not the load's."""
        kept_up = (self.taken_load or 0.0) >= _KEPT_UP * (self.load or 0.0)
        return bool(self.filled_by) and kept_up and self.pressure(slo) > 1 >= (self.pace_pressure(slo) or 0.0)

    def misses_by_queueing(self, slo: Slo) -> bool:
        """Its waits are clearly further past their limits than the time between its tokens is."""
        return self.pressure(slo) > max(1.0, _CLEARLY_FURTHER * (self.pace_pressure(slo) or 0.0))

    @property
    def _chance_backlog(self) -> float:
        # In a crowd each further request slows all the others, so their number swings more widely.
        sigmas = _BACKLOG_SIGMAS * (2 if self.offered_tokens_per_s else 1)
        return max(sigmas * math.sqrt(self.in_flight + 1), _BACKLOG_SHARE * self.requests)

    @property
    def fell_short(self) -> bool:
        """The server did less work than the traffic holds."""
        return self.missing_tokens > _MOST_MISSING * (self.output_tokens + self.missing_tokens)

    def hides(self, term: Term) -> bool:
        return self.is_buffered and term.metric in ("tpot", "itl")

    def observed(self, term: Term) -> float | None:
        if self.hides(term):
            return None
        if term.metric == "error_rate":
            return self.failed / self.requests if self.requests else None
        if term.metric == "watts":
            return self.readings.watts
        assert term.percentile is not None
        return self.latencies[term.metric].percentile(term.percentile)

    def pressure(self, slo: Slo) -> float:
        """The worst term's value over its limit: at most 1 when the SLO holds."""
        return self._worst([(self.observed(term), term) for term in _terms(slo)])

    def smooth_pressure(self, slo: Slo) -> float:
        """A steadier pressure for fitting, from percentiles that rest on every request."""

        def value(term: Term) -> float | None:
            if term.metric == "error_rate" or term.metric == "watts":
                return self.observed(term)
            assert term.percentile is not None
            return self.latencies[term.metric].smooth_percentile(
                term.percentile, 2 * MAX_PRESSURE * term.limit
            )

        return self._worst([(value(term), term) for term in _terms(slo)])

    def pace_pressure(self, slo: Slo) -> float | None:
        """Of the limits on the time between tokens alone, which a queue does not touch."""
        terms = [term for term in slo.terms if term.metric in ("tpot", "itl")]
        ratios = [value / term.limit for term in terms if (value := self._answered(term))]
        return max(ratios, default=None)

    def _answered(self, term: Term) -> float | None:
        assert term.percentile is not None and term.metric != "error_rate" and term.metric != "watts"
        return self.latencies[term.metric].answered_percentile(term.percentile)

    def _worst(self, values: Sequence[tuple[float | None, Term]]) -> float:
        if self.failed + self.unfinished >= self.requests:
            return MAX_PRESSURE
        # What was not shown to hold does not hold.
        if any(self.hides(term) for _, term in values) or (self.load and self.fell_short):
            return MAX_PRESSURE
        ratios = [value / term.limit if term.limit else math.inf for value, term in values if value]
        # A queue that is still growing would miss the SLO in a longer window, whatever its latencies so far.
        if self.backlog > self._chance_backlog:
            ratios.append(self.backlog / self._chance_backlog)
        return min(MAX_PRESSURE, max([0.01, *ratios]))

    def only(self, kept: Sequence[int]) -> "Sample":
        """As if the window had held only these of its stretches."""
        parts = [self.stretches[place] for place in kept]
        if len(parts) == len(self.stretches):
            return self
        window_s = sum(part.window_s for part in parts)
        counts = (
            "requests",
            "failed",
            "unfinished",
            "input_tokens",
            "output_tokens",
            "missing_tokens",
            "cached_tokens",
            "lost_tokens",
        )
        pooled = {name: Latencies.pooled(part.latencies[name] for part in parts) for name in self.latencies}
        return self.model_copy(
            update={
                **{
                    name: sum(getattr(part, name) or 0 for part in parts)
                    for name in counts
                    if getattr(self, name) is not None
                },
                "window_s": window_s,
                "tokens_per_s": sum(part.tokens_per_s * part.window_s for part in parts) / window_s,
                "level_tokens_per_s": sum(p._steady_tokens_per_s * p.window_s for p in parts) / window_s,
                "prompt_mix": _pooled_mix(parts),
                "latencies": pooled,
                "stretches": tuple(parts),
            }
        )

    def disturbance(self) -> str | None:
        """Why this sample says more about the machine than about the server, if it does."""
        if self.lag_p95_s > _LAG_P95_S or self.lag_max_s > _LAG_MAX_S:
            return f"the load generator fell behind, by up to {self.lag_max_s * 1000:.0f} ms"
        return self.readings.foreign_work

    @property
    def outran_the_client(self) -> bool:
        """The load generator lagged under so many tokens that more load would only measure itself."""
        return self.lag_p95_s > _LAG_P95_S and self.tokens_per_s > _TOKENS_THAT_CAN_OUTRUN


def _terms(slo: Slo) -> tuple[Term, ...]:
    # A percentile alone would let a server drop its hardest requests.
    return slo.terms if slo.has("error_rate") else (*slo.terms, IMPLIED_ERROR_RATE)


def _pooled_mix(samples: Sequence[Sample]) -> float | None:
    mixes = [(s.prompt_mix, s.throughput * s.window_s) for s in samples if s.prompt_mix is not None]
    total = sum(tokens for _, tokens in mixes)
    return sum(mix * tokens for mix, tokens in mixes) / total if total else None


def at_one_mix(samples: Sequence[Sample], prompt_cost: float) -> list[Sample]:
    """As if each replay and each stretch had drawn prompts and answers in the proportion of them all.

    Among a few requests that proportion is luck, and it moves the output tokens a second more than most gains
    do. `prompt_cost` is the time of a prompt token, in output tokens. A wrong one only removes less noise.
    """
    if (usual := _pooled_mix(samples)) is None:
        return list(samples)

    def corrected(sample: Sample) -> Sample:
        mix = usual if sample.prompt_mix is None else sample.prompt_mix
        correction = (1 + prompt_cost * mix) / (1 + prompt_cost * usual)
        stretches = tuple(map(corrected, sample.stretches))
        return sample.model_copy(update={"mix_correction": correction, "stretches": stretches})

    return list(map(corrected, samples))


def without_void_stretches(samples: Sequence[Sample]) -> list[Sample]:
    """A stretch that was disturbed in one of these replays is left out of all, so that they stay alike.

    Where that would leave less than half, all are kept.
    """
    if len({len(sample.stretches) for sample in samples}) > 1:
        return list(samples)
    stretches = list(zip(*(sample.stretches for sample in samples), strict=True))
    kept = [place for place, parts in enumerate(stretches) if not any(map(Sample.disturbance, parts))]
    return [sample.only(kept) if 2 * len(kept) >= len(stretches) else sample for sample in samples]
