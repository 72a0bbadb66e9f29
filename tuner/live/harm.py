"""Whether a new engine serves users worse than the one before it."""

import statistics
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from deployer.routes import Outcome
from profiler.slo import Slo, Term, format_seconds

FEWEST_REQUESTS = 12
_ALPHA = 1e-3
"""It is asked every few seconds, so one look must be very sure."""
_LEAST_SLOWDOWN_S = {"ttft": 0.05, "tpot": 0.002, "e2e": 0.05}
# A session that has just moved finds a cold cache, so its first token may well be later.
_MOST_SLOWDOWN = {"ttft": 3.0, "tpot": 1.5, "e2e": 2.0}
_USUAL_ERROR_RATE = 0.01


def errors(new: Sequence[Outcome], old: Sequence[Outcome], slo: Slo) -> str | None:
    allowed = next((term.limit for term in slo.terms if term.metric == "error_rate"), _USUAL_ERROR_RATE)
    failed, before = ([own.failed for own in side] for side in (new, old))
    if not _is_more_often(failed, before, allowed):
        return None
    return f"{sum(failed)} of its {len(new)} requests failed, and {sum(before)} of the incumbent's {len(old)}"


def breach(new: Sequence[Outcome], old: Sequence[Outcome], slo: Slo) -> str | None:
    for term in live_terms(slo):
        missed, before = misses(new, term), misses(old, term)
        if len(before) >= FEWEST_REQUESTS and _is_more_often(missed, before, allowed_misses(term)):
            theirs = f"{sum(before)} of the incumbent's {len(before)}"
            return f"{sum(missed)} of its {len(missed)} requests missed {term}, and {theirs}"
    return None


def slowness(new: Sequence[Outcome], old: Sequence[Outcome], slo: Slo) -> str | None:
    """Of what the SLO leaves open. Within its terms, a winner may trade latency for throughput."""
    from scipy.stats import mannwhitneyu  # Slow to import, and seldom needed.

    for metric, factor in _MOST_SLOWDOWN.items():
        after, before = _times(new, metric), _times(old, metric)
        is_bound = slo.has(metric) or (metric == "e2e" and slo.has("ttft") and slo.has("tpot"))
        if is_bound or min(len(after), len(before)) < FEWEST_REQUESTS:
            continue
        now, then = statistics.median(after), statistics.median(before)
        is_much = now > max(factor * then, then + _LEAST_SLOWDOWN_S[metric])
        if is_much and mannwhitneyu(after, before, alternative="greater").pvalue < _ALPHA:
            return (
                f"its median {metric} was {format_seconds(now)}, and the incumbent's {format_seconds(then)}"
            )
    return None


def harm(
    new: Sequence[Outcome], old: Sequence[Outcome], slo: Slo, *, share_a_device: bool = False
) -> str | None:
    """On one device, a small canary nearly always runs beside the incumbent, which mostly runs alone.

    Then only the requests that had the other engine's company are timed against each other.
    """
    if reason := errors(new, old, slo):
        return reason
    if share_a_device and 2 * len(accompanied := _overlapping(new, old)) > len(new):
        new, old = accompanied, _overlapping(old, new)
    return breach(new, old, slo) or slowness(new, old, slo)


def _overlapping(own: Sequence[Outcome], others: Sequence[Outcome]) -> list[Outcome]:
    starts, ends = sorted(o.at for o in others), sorted(o.at + (o.e2e or 0) for o in others)
    return [o for o in own if bisect_left(starts, o.at + (o.e2e or 0)) > bisect_right(ends, o.at)]


def live_terms(slo: Slo) -> list[Term]:
    """Those that a gateway can see."""
    return [term for term in slo.terms if term.metric in _MOST_SLOWDOWN]


def allowed_misses(term: Term) -> float:
    return 1 - (term.percentile or 100) / 100


def misses(outcomes: Sequence[Outcome], term: Term) -> list[bool]:
    return [time > term.limit for time in _times(outcomes, term.metric)] + [
        True for o in outcomes if o.failed
    ]


def _times(outcomes: Sequence[Outcome], metric: str) -> list[float]:
    return [time for own in outcomes if (time := getattr(own, metric)) is not None]


def _is_more_often(new: Sequence[bool], old: Sequence[bool], allowed: float) -> bool:
    """More often than is allowed, and than before, each beyond doubt."""
    if sum(new) < 3 or sum(new) <= allowed * len(new):
        return False
    from scipy.stats import binomtest, fisher_exact

    if binomtest(sum(new), len(new), allowed, alternative="greater").pvalue >= _ALPHA:
        return False
    table = [[sum(side), len(side) - sum(side)] for side in (new, old)]
    return len(old) < FEWEST_REQUESTS or bool(fisher_exact(table, alternative="greater").pvalue < 10 * _ALPHA)
