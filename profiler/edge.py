"""Fitting the edge, the load at which the SLO is just met, to all the replays of one configuration.

Near the edge, log throughput is taken to be a straight line in log pressure. Each replay is moved along that
line to a pressure of 1. It counts for more the more requests it holds, and the less far it has to be moved.

Large replays give the line themselves: it runs through the two on either side of the edge. On a GPU, the
time to the first token may stay low up to the last few percent of load, and then rise like a wall.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from profiler.sample import MAX_PRESSURE, Sample
from profiler.slo import Slo

Floats = NDArray[np.float64]
NEAR = 0.35
"""All distances are in log pressure."""
_CLEAR = 0.7
_REPLAY_NOISE, _REQUEST_NOISE, _BEND = 0.02, 0.8, 0.15
_PRESSURE_NOISE_RATIO = 2.0
"""A percentile wanders this much more than a throughput."""
_STEEPNESS, _STEEPNESS_DEVIATION, _LEAST_STEEPNESS = 1.5, 1.5, 0.8
"""How log pressure grows with log load."""
_SATURATED_STEEPNESS, _SATURATED_SLOPE = 3.0, 0.15
"""Where more load brings no more throughput, it all turns into waiting. This was measured on a CPU."""
_MOST_SPARE = 1.5
_FURTHEST_STEP = math.log(2)
LARGE = 100
"""With this many requests, a replay's throughput is known to a few percent."""
_LARGE_NOISE, _FLATTEST, _LEAST_SPAN, _ALIKE = 0.03, 0.02, 0.3, 0.9
PACE_SLOPE = 0.6
"""What a large batch loses in throughput to make its tokens quicker. It is an assumption."""


@dataclass(frozen=True)
class Slope:
    """How log throughput grows with log pressure. It is 0 for a server that has no more to give."""

    mean: float
    deviation: float

    @property
    def is_wall(self) -> bool:
        """However swamped a replay is, its throughput lies close to the edge's."""
        return self.mean <= WALL_SLOPE


FURTHEST_CARRY = 0.15
"""In log throughput. A replay that has to be moved further does not tell where the edge lies."""
WALL_SLOPE = FURTHEST_CARRY / math.log(MAX_PRESSURE)
UNKNOWN_SLOPE = Slope(0.4, 0.4)


@dataclass(frozen=True)
class Edge:
    tokens_per_s: float
    load: float
    noise: float
    """The estimated deviation of the throughput, as a share of it."""
    distance: float
    """How far past the edge the replays lay on average."""


@dataclass(frozen=True)
class _Points:
    loads: Floats
    pressures: Floats
    throughputs: Floats
    """All three are logarithms."""
    requests: Floats
    weights: Floats

    @classmethod
    def of(cls, samples: Sequence[Sample], slo: Slo, bend: float = _BEND) -> "_Points":
        pressures = np.log([sample.smooth_pressure(slo) for sample in samples])
        requests = np.array([max(1, sample.requests) for sample in samples])
        variances = _REPLAY_NOISE**2 + _REQUEST_NOISE**2 / requests + (bend * pressures**2) ** 2
        # A replay in which nothing ended has no logarithm.
        throughputs = [max(sample.throughput, 1 / sample.window_s) for sample in samples]
        loads = np.log([sample.load or 1 for sample in samples])
        return cls(loads, pressures, np.log(throughputs), requests, 1 / variances)

    def mean(self, values: Floats) -> float:
        return float(np.average(values, weights=self.weights))

    def with_load(self, values: Floats) -> float:
        """The weighted sum of products with the load."""
        return float(self.weights @ ((self.loads - self.mean(self.loads)) * (values - self.mean(values))))


def distance(sample: Sample, slo: Slo) -> float:
    return math.log(sample.smooth_pressure(slo))


def is_near(sample: Sample, slo: Slo) -> bool:
    return abs(distance(sample, slo)) <= NEAR


def with_idle_time(prior: Slope, samples: Sequence[Sample], slo: Slo) -> Slope:
    """A server that is idle for part of the time at its edge has that much more to give, as any queue has."""
    if not samples:
        return prior
    busy = _Points.of(samples, slo).mean(np.array([sample.busy_share or 1.0 for sample in samples]))
    spare = min(_MOST_SPARE, max(0.0, 1 / busy - 1))
    return Slope(prior.mean + spare, math.hypot(prior.deviation, spare / 2))


def telling(samples: Sequence[Sample], slo: Slo) -> Sequence[Sample]:
    return [sample for sample in samples if not sample.missed_by_priming(slo)] or samples


def around_the_edge(samples: Sequence[Sample], slo: Slo) -> tuple[Sample, Sample] | None:
    """The fastest large replay short of the edge, and the lightest one past it."""
    large = [sample for sample in telling(samples, slo) if sample.requests >= LARGE]
    short = max((s for s in large if distance(s, slo) <= 0), key=lambda s: s.throughput, default=None)
    past = min((s for s in large if distance(s, slo) > 0), key=lambda s: s.load or 0, default=None)
    return (short, past) if short and past else None


def bracketed_slope(samples: Sequence[Sample], slo: Slo) -> Slope | None:
    if (bracket := around_the_edge(samples, slo)) is None:
        return None
    short, past = bracket
    span = distance(past, slo) - distance(short, slo)
    if span < _LEAST_SPAN:
        return None
    mean = max(_FLATTEST, math.log(max(past.throughput, 1e-9) / max(short.throughput, 1e-9)) / span)
    return Slope(mean, math.hypot(mean / 3, _LARGE_NOISE / span))


def fit_slope(samples: Sequence[Sample], slo: Slo, prior: Slope) -> Slope:
    """Both figures are set against the load: against each other, a heavy draw of sessions would tilt it."""
    if len(samples) < 2:
        return prior
    if bracketed := bracketed_slope(samples, slo):
        return bracketed
    points = _Points.of(samples, slo)
    spread, rise = points.with_load(points.loads), points.with_load(points.pressures)
    if min(spread, rise) < 1e-9:
        return prior
    measured, precision = points.with_load(points.throughputs) / rise, rise**2 / spread
    total = precision + prior.deviation**-2
    return Slope(max(0.0, (precision * measured + prior.mean / prior.deviation**2) / total), total**-0.5)


def fit_edge(samples: Sequence[Sample], slo: Slo, prior: Slope) -> Edge:
    samples = telling(samples, slo)
    slope = fit_slope(samples, slo, prior)
    if bracket := around_the_edge(samples, slo):
        # Short of a wall, lighter replays differ in throughput and not in pressure.
        samples = [
            s for s in samples if s.throughput >= _ALIKE * bracket[0].throughput or distance(s, slo) > 0
        ]
    are_large = all(sample.requests >= LARGE for sample in samples)
    points = _Points.of(
        samples, slo, _BEND * min(1.0, slope.mean / UNKNOWN_SLOPE.mean) if are_large else _BEND
    )
    moved = points.throughputs - np.maximum(slope.mean * points.pressures, _loss_to_pace(samples, slo, slope))
    middle, past = points.mean(moved), points.mean(points.pressures)
    scatter = float(points.weights @ (moved - middle) ** 2) / max(1, len(samples) - 1)
    noise = math.hypot(math.sqrt(max(1.0, scatter) / points.weights.sum()), slope.deviation * past)
    nearest = samples[-1]
    if nearest.taken_load:
        # At a wall the pressure says little of the load, but the throughput does.
        load = math.exp(middle) * nearest.taken_load / nearest.tokens_per_s
    else:
        load = math.exp(_edge_load(points, prior))
    return Edge(math.exp(middle), load, noise, past)


def _loss_to_pace(samples: Sequence[Sample], slo: Slo, slope: Slope) -> Floats:
    """However flat the line, tokens that come too slowly need a smaller batch."""
    pressures = [sample.pace_pressure(slo) if sample.requests >= LARGE else None for sample in samples]
    steepness = max(PACE_SLOPE, slope.mean)
    return np.array([steepness * math.log(pressure) if pressure else -math.inf for pressure in pressures])


def _clear_loads(points: _Points, side: int) -> Floats:
    """Of the replays far past the edge (1) or far short of it (-1), which no larger replay contradicts."""
    pressures, loads = side * points.pressures, side * points.loads
    contradicted = [
        bool(np.any((pressures < 0) & (loads >= load) & (points.requests > requests)))
        for load, requests in zip(loads, points.requests, strict=True)
    ]
    return np.extract((pressures > _CLEAR) & ~np.array(contradicted), points.loads)


def _edge_load(points: _Points, slope: Slope) -> float:
    usual = max(_STEEPNESS, _SATURATED_STEEPNESS * _SATURATED_SLOPE / max(_SATURATED_SLOPE, slope.mean))
    trust, prior_trust = _PRESSURE_NOISE_RATIO**-2, _STEEPNESS_DEVIATION**-2
    steepness = (trust * points.with_load(points.pressures) + prior_trust * usual) / (
        trust * points.with_load(points.loads) + prior_trust
    )
    load = points.mean(points.loads) - points.mean(points.pressures) / max(_LEAST_STEEPNESS, steepness)
    # Where latency rises like a wall, no line fits, but the edge still lies between the clear cases.
    below, above = _clear_loads(points, -1), _clear_loads(points, 1)
    if below.size and above.size and below.max() < above.min() and not below.max() < load < above.min():
        return float(below.max() + above.min()) / 2
    return float(np.clip(load, points.loads.min() - _FURTHEST_STEP, points.loads.max() + _FURTHEST_STEP))
