"""What one replay showed."""

import itertools
import math
from collections.abc import Iterable

import numpy as np
from pydantic import BaseModel, ConfigDict

from profiler.distribution import Distribution
from profiler.meters import Readings
from profiler.replay.client import Record
from profiler.replay.player import Replay
from profiler.slo import Latency, Slo, Term

MAX_PRESSURE = 4.0
IMPLIED_ERROR_RATE = Term(metric="error_rate", limit=0.01)
_LAG_P95_S = 0.02
_LAG_MAX_S = 0.5


class Sample(BaseModel):
    """Counts and latencies are of the requests that were due in the window, however late they ended."""

    model_config = ConfigDict(frozen=True)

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
    tokens_per_s: float
    """Output tokens that arrived within the window."""
    latencies: dict[Latency, Distribution]
    cached_tokens: int | None = None
    lost_tokens: int | None = None
    """Prompt tokens that the session's turn before had sent, and that were computed again."""
    in_flight: float = 0.0
    busy_share: float = 0.0
    prefill_share: float | None = None
    """An estimate of the part of the busy time that went on prompts."""
    lag_p95_s: float = 0.0
    lag_max_s: float = 0.0
    readings: Readings = Readings()

    def observed(self, term: Term) -> float | None:
        if term.metric == "error_rate":
            return self.failed / self.requests if self.requests else None
        if term.metric == "watts":
            return self.readings.watts
        assert term.percentile is not None
        return self.latencies[term.metric].percentile(term.percentile)

    def pressure(self, slo: Slo) -> float:
        """The worst term's value over its limit: at most 1 when the SLO holds."""
        # A percentile alone would let a server drop its hardest requests.
        terms = slo.terms if slo.has("error_rate") else (*slo.terms, IMPLIED_ERROR_RATE)
        ratios = [
            value / term.limit if term.limit else math.inf for term in terms if (value := self.observed(term))
        ]
        if self.failed + self.unfinished >= self.requests:
            return MAX_PRESSURE
        return min(MAX_PRESSURE, max([0.01, *ratios]))

    def disturbance(self) -> str | None:
        """Why this sample says more about the machine than about the server, if it does."""
        if self.lag_p95_s > _LAG_P95_S or self.lag_max_s > _LAG_MAX_S:
            return f"the load generator fell behind, by up to {self.lag_max_s * 1000:.0f} ms"
        return self.readings.foreign_work


def summarize(replay: Replay, readings: Readings | None = None) -> Sample:
    due = [record for record in replay.records if replay.in_window(record.due)]
    done = [record for record in due if record.succeeded]
    errors = [record.error for record in due if record.error]
    spans = [
        (max(record.due, replay.opened), min(record.ended or math.inf, replay.closed))
        for record in replay.records
    ]
    busy_s = _covered(spans)
    # Warming between the sessions of a one-at-a-time replay is no part of its time.
    is_probe = replay.plan.streams == 1 and not replay.plan.whole_tasks
    window_s = max(1e-9, busy_s if is_probe else replay.closed - replay.opened)
    delivered = sum(
        record.output_tokens * sum(map(replay.in_window, record.deltas)) / len(record.deltas)
        for record in replay.records
        if record.succeeded
    )
    reports_cache = any(record.cached_tokens is not None for record in done)
    lost = sum(max(0.0, r.reusable * r.input_tokens - (r.cached_tokens or 0)) for r in done)
    return Sample(
        load=replay.plan.load,
        window_s=window_s,
        requests=len(due),
        failed=len(errors),
        unfinished=len(due) - len(done) - len(errors),
        first_error=next(iter(errors), None),
        input_tokens=sum(record.input_tokens for record in done),
        output_tokens=sum(record.output_tokens for record in done),
        tokens_per_s=delivered / window_s,
        latencies=_latencies(replay, done, missed=len(due) - len(done)),
        cached_tokens=sum(record.cached_tokens or 0 for record in done) if reports_cache else None,
        lost_tokens=round(lost) if reports_cache else None,
        in_flight=sum(max(0.0, end - start) for start, end in spans) / window_s,
        busy_share=busy_s / window_s,
        prefill_share=_prefill_share(replay, done, busy_s) if done and busy_s else None,
        lag_p95_s=float(np.percentile(replay.lags_s or [0.0], 95)),
        lag_max_s=max(replay.lags_s, default=0.0),
        readings=readings or Readings(),
    )


def request_latencies(record: Record) -> dict[Latency, list[float]]:
    """Of a request that succeeded. An answer of one token has no time per token."""
    assert record.ended is not None
    first, later_tokens = record.deltas[0], record.output_tokens - 1
    return {
        "ttft": [first - record.due],
        "tpot": [(record.ended - first) / later_tokens] if later_tokens > 0 else [],
        "itl": [after - before for before, after in itertools.pairwise(record.deltas)],
        "e2e": [record.ended - record.due],
    }


def _latencies(replay: Replay, done: list[Record], missed: int) -> dict[Latency, Distribution]:
    values: dict[Latency, list[float]] = {"ttft": [], "tpot": [], "itl": [], "e2e": []}
    for record in done:
        for metric, own in request_latencies(record).items():
            values[metric] += own
    latencies = {metric: Distribution.of(own, missed) for metric, own in values.items()}
    tasks = [task.ended - task.started for task in replay.tasks if task.ended and not task.failed]
    latencies["task"] = Distribution.of(tasks, missed=len(replay.tasks) - len(tasks))
    return latencies


def _prefill_share(replay: Replay, done: list[Record], busy_s: float) -> float:
    """The lesser of two estimates that each err upward."""
    # The requests that waited least show what a prompt token costs, unless all of them queued.
    computed = [max(1, record.input_tokens - (record.cached_tokens or 0)) for record in done]
    costs = [(record.deltas[0] - record.due) / tokens for record, tokens in zip(done, computed, strict=True)]
    # Busy time in which no output flowed at the usual pace went on prompts.
    steps = np.concatenate([np.diff(record.deltas) for record in done])
    step_s = 2 * float(np.percentile(steps, 25)) if steps.size else 0.0
    outputs = sorted(
        time for record in replay.records for time in record.deltas[1:] if replay.in_window(time)
    )
    decoding_s = float(np.minimum(np.diff(outputs), step_s).sum())
    return max(0.0, min(min(costs) * sum(computed), busy_s - decoding_s)) / busy_s


def _covered(spans: Iterable[tuple[float, float]]) -> float:
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total
