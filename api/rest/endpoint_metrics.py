"""Each endpoint's latency, attainment and gain, as Prometheus gauges. What is unknown has no sample."""

import time
from collections.abc import Iterator

import numpy as np
from prometheus_client.core import GaugeMetricFamily
from sqlalchemy import select
from sqlalchemy.orm import Session

from store.tables import Endpoint
from tuner.live.attainment import Attainment, LastDays
from tuner.live.outcomes import LIVE_METRICS
from tuner.live.summaries import as_clients_saw, outcomes_by_deployment
from tuner.reporting.gain_history import track_record
from tuner.schemas.stored import carrying_on

_RECENT_S, _RECENT_STEP_S = 600, 3600
_PERCENTS = (50.0, 90.0, 99.0)
_TERM = ["metric", "quantile"]
_GAUGES = {
    "latency_seconds": ("Of the answers of the last ten minutes.", _TERM),
    "slo_limit_seconds": ("The SLO's limit on that latency.", _TERM),
    "attainment_ratio": ("The share of the last day's requests that kept the limit.", _TERM),
    "requests": ("Of the last day.", []),
    "failed_requests": ("Of the last day: refused, failed, broken off or abandoned.", []),
    "gain_ratio": ("What serves over stock, pooled over its latest runs.", ["bound"]),
}

_Sample = tuple[str, list[str], float]


def endpoint_gauges(session: Session, days: LastDays) -> Iterator[GaugeMetricFamily]:
    gauges = {
        name: GaugeMetricFamily(f"trimtab_endpoint_{name}", described, labels=["endpoint", *labels])
        for name, (described, labels) in _GAUGES.items()
    }
    for endpoint in session.scalars(select(Endpoint.name)).all():
        with carrying_on(f"read the metrics of {endpoint}"):
            day = days.of(session, endpoint)
            samples = (*_latency(session, endpoint, day), *_attainment(day), *_gain(session, endpoint))
            for name, labels, value in samples:
                gauges[name].add_metric([endpoint, *labels], value)
    yield from gauges.values()


def _latency(session: Session, endpoint: str, day: Attainment) -> Iterator[_Sample]:
    now = time.time()
    if day.source == "prometheus":
        for term in day.latencies:
            if term.steps and now - term.steps[-1].at < _RECENT_STEP_S:
                yield "latency_seconds", _labels(term.metric, term.percentile), term.steps[-1].seconds
        return
    seen = as_clients_saw(*outcomes_by_deployment(session, endpoint, now - _RECENT_S).values())
    for metric in LIVE_METRICS:
        timed = seen.where(seen.timed(metric))
        for percent in sorted({*_PERCENTS, *(t.percentile for t in day.latencies if t.metric == metric)}):
            if timed.count() * (100 - percent) >= 100 - 1e-6:  # Else no request lies beyond it.
                seconds = np.percentile(
                    timed[metric], percent, method="inverted_cdf", weights=timed["weight"]
                )
                yield "latency_seconds", _labels(metric, percent), round(float(seconds), 6)


def _attainment(day: Attainment) -> Iterator[_Sample]:
    if day.problem:
        return
    yield "requests", [], day.requests
    yield "failed_requests", [], day.failed
    for term in day.latencies:
        if term.limit is not None:
            yield "slo_limit_seconds", _labels(term.metric, term.percentile), term.limit
        if term.met_share is not None:
            yield "attainment_ratio", _labels(term.metric, term.percentile), term.met_share


def _gain(session: Session, endpoint: str) -> Iterator[_Sample]:
    worth = track_record(session, endpoint).worth
    if worth and not worth.stock_missed_slo:
        for bound in ("estimate", "low", "high"):
            yield "gain_ratio", [bound], getattr(worth.gain, bound) if worth.gain else 1.0


def _labels(metric: str, percent: float) -> list[str]:
    return [metric, f"{percent / 100:g}"]
