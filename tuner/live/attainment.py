"""How an endpoint's latest requests fared against its SLO."""

import time
from collections.abc import Sequence

import numpy as np
from sqlalchemy.orm import Session

from deployer.routes import Outcome
from profiler.slo import Slo
from tuner.live import harm
from tuner.live.records import outcomes
from tuner.report import View
from tuner.rollout import current_deployment, slo_of

_WINDOW_S = 86400
_MOST_STEPS = 48
_MOST_REQUESTS = 5000
"""Enough for a p99 in every step. An open page reads them again every few seconds."""
_WITHOUT_AN_SLO = (("ttft", 50.0), ("tpot", 50.0))


class Step(View):
    at: float
    seconds: float
    requests: int


class LiveLatency(View):
    metric: str
    percentile: float
    limit: float | None
    """Seconds; None where the SLO has no term that a gateway can see."""
    met_share: float | None
    """Of the requests. A failed one misses."""
    steps: list[Step]
    """The percentile over time. Each step holds enough requests to show it."""

    @property
    def holds(self) -> bool:
        return self.met_share is None or self.met_share >= self.percentile / 100


class Attainment(View):
    """Of the last day, or of its latest requests where there are very many."""

    requests: int
    failed: int
    latencies: list[LiveLatency]

    @property
    def worst(self) -> LiveLatency | None:
        judged = (own for own in self.latencies if own.met_share is not None)
        return min(judged, key=lambda own: (own.met_share or 0) - own.percentile / 100, default=None)


def attainment(session: Session, endpoint: str, most: int = _MOST_REQUESTS) -> Attainment:
    seen = sorted(outcomes(session, endpoint, time.time() - _WINDOW_S, most=most), key=lambda own: own.at)
    live = current_deployment(session, endpoint)
    latencies = [
        LiveLatency(
            metric=term.metric,
            percentile=term.percentile or 100,
            limit=term.limit,
            met_share=1 - sum(missed) / len(missed) if (missed := harm.misses(seen, term)) else None,
            steps=_steps(seen, term.metric, term.percentile or 100),
        )
        for term in harm.live_terms(slo_of(live) if live else Slo())
    ] or [
        LiveLatency(
            metric=metric, percentile=percent, limit=None, met_share=None, steps=_steps(seen, metric, percent)
        )
        for metric, percent in _WITHOUT_AN_SLO
    ]
    return Attainment(requests=len(seen), failed=sum(own.failed for own in seen), latencies=latencies)


def _steps(seen: Sequence[Outcome], metric: str, percent: float) -> list[Step]:
    timed = np.array([(own.at, seconds) for own in seen if (seconds := getattr(own, metric)) is not None])
    fewest = max(5, round(100 / (100 - percent)))
    if not (count := min(_MOST_STEPS, len(timed) // fewest)):
        return []
    return [
        Step(
            at=part[:, 0].mean(),
            seconds=np.percentile(part[:, 1], percent, method="inverted_cdf"),
            requests=len(part),
        )
        for part in np.array_split(timed, count)
    ]
