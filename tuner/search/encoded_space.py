"""The candidates of a run as vectors, with what is expected of them before any is tried."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy.linalg import block_diag

from profiler.demand import Demand
from profiler.prediction import Floats, Predictor
from search_space.candidate import Candidate, Knobs, KnobValue
from search_space.engines import get_engine
from search_space.engines.base import Target
from search_space.knob import Knob, Values
from search_space.traits import shows_in_traits

Value = KnobValue | None

# All are logarithms of speed. Defaults are mostly well chosen, so an unknown change should lose a little.
_UNKNOWN_CHANGE, _UNKNOWN_STEP, _PREDICTED_CHANGE = -0.04, -0.015, -0.01
_FIRST_MOVE, _LATER_MOVES = 0.05, 0.75
_DEVIATION = {"layout": 0.2, "open": 0.10, "size": 0.03, "other": 0.04, "idle": 0.015}
"""How far a value may differ from what is expected of it. Kernels, parallelism and first moves are open.

For a layout it is the prediction's error on published runs.
"""
_DIAGNOSED = 1.6
_BUILD_DEVIATION = 0.7
_ALONE_BELOW = 1.5
"""With so few requests in flight, the sizes of batches and caches hardly matter."""


@dataclass(frozen=True, eq=False)
class EncodedCandidate:
    """A candidate. There is one object for each, so they compare by identity."""

    candidate: Candidate
    region: "Subspace"
    vector: Floats
    """A one for its build, and for each of its knobs' values."""
    predicted: float

    @cached_property
    def misfit(self) -> str | None:
        return self.region.engine.misfit(self.candidate, self.region.target)


@dataclass
class Subspace:
    """One build's part of the encoded space."""

    encoded_space: "EncodedSpace"
    target: Target
    stock: Candidate
    _spots: dict[frozenset[tuple[str, Value]], EncodedCandidate] = field(default_factory=dict)
    _speeds: dict[frozenset[tuple[str, KnobValue]], float] = field(default_factory=dict)
    _neighbours: dict[EncodedCandidate, list[tuple[Values, EncodedCandidate]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.engine = get_engine(self.stock.engine)
        self.space = self.engine.space(self.target)
        incumbent, held = self.encoded_space.incumbent, self.encoded_space.held
        current = incumbent.knobs if incumbent.build == self.stock.build else self.stock.knobs
        self.held = {name: value for name, value in current.items() if name in held}
        self.choices = {
            knob.name: values
            for knob in self.space
            if knob.values and knob.fixed is None and knob.name not in held
            if len(values := _choices(knob, current.get(knob.name, knob.default))) > 1
        }
        moves = map(self._searched_part, self.engine.first_moves(self.target, self.encoded_space.in_flight))
        self.first_moves = [move for move in moves if move] if self.encoded_space.first_guesses else []
        self._sized = {knob.name for knob in self.space if shows_in_traits(knob)}
        self._stock_traits = self.engine.traits(self.stock, self.target)
        self.predictor = Predictor(self.target, self.encoded_space.demand).calibrated(self._stock_traits)

    def spot(self, knobs: Values) -> EncodedCandidate:
        if known := self._spots.get(frozenset(knobs.items())):
            return known
        normal = self.space.normalize(knobs)
        if (key := frozenset(normal.items())) not in self._spots:
            places, build = self.encoded_space.places, self.stock.build
            vector = np.zeros(len(places))
            vector[places[build, "", None]] = 1
            for knob in self.space:
                if place := places.get((build, knob.name, normal.get(knob.name, knob.default))):
                    vector[place] = 1
            self._spots[key] = EncodedCandidate(
                self.stock.with_knobs(normal), self, vector, math.log(self.speed(normal))
            )
        return self._spots[key]

    def speed(self, knobs: Knobs) -> float:
        sized = {name: value for name, value in knobs.items() if name in self._sized}
        if (key := frozenset(sized.items())) not in self._speeds:
            traits, encoded_space = (
                self.engine.traits(self.stock.with_knobs(sized), self.target),
                self.encoded_space,
            )
            self._speeds[key] = (
                1 / self.predictor.request_s(traits, encoded_space.in_flight)
                if encoded_space.for_latency
                else self.predictor.capacity(traits, self._stock_traits)
            )
        return self._speeds[key]

    def neighbours(self, spot: EncodedCandidate) -> list[tuple[Values, EncodedCandidate]]:
        """One move away: a knob set to another value, or one of the engine's first moves."""
        if spot not in self._neighbours:
            knobs, current = spot.candidate.knobs, self.space.complete(spot.candidate.knobs)
            singles: Iterator[Values] = (
                {name: value}
                for name, values in self.choices.items()
                if self.space[name].condition(current)
                for value in values
                if value != current[name]
            )
            self._neighbours[spot] = [
                (move, self.spot({**knobs, **move})) for move in (*self.first_moves, *singles)
            ]
        return self._neighbours[spot]

    def prior(self, name: str) -> tuple[Floats, Floats]:
        """The mean and covariance of what each of a knob's values adds to the prediction."""
        knob, values, remedies = self.space[name], self.choices[name], self.encoded_space.remedies
        is_ordered, is_predicted = are_numbers([v for v in values if v is not None]), name in self._sized
        places = np.arange(len(values))
        means = np.full(len(values), _PREDICTED_CHANGE if is_predicted else _UNKNOWN_CHANGE)
        if is_ordered and not is_predicted and knob.kind != "parallelism":
            # A value that the engine works out lies somewhere in the middle.
            usual = len(values) / 2 if knob.default is None else values.index(knob.default)
            means = _UNKNOWN_STEP * np.maximum(1, abs(places - usual))
        unpredicted = [move for move in self.first_moves if next(iter(move)) not in self._sized]
        for move in reversed(self.first_moves):
            if name in move:
                means[values.index(move[name])] = self._promise(name, move, unpredicted)
        means[values.index(knob.default)] = 0
        likeness = np.exp(-abs(places[:, None] - places) / 2) if is_ordered else np.eye(len(values))
        if None in values:
            likeness[0, 1:] = likeness[1:, 0] = 0
        is_rivalry = knob.kind == "parallelism" or (knob.kind == "kernel" and isinstance(values[-1], str))
        is_open = is_predicted or is_rivalry or any(name == next(iter(move)) for move in unpredicted[:3])
        nature = "open" if is_open else "size" if is_ordered else "other"
        if name == "tensor_parallel":
            nature = "layout"
        if self.encoded_space.is_alone and (
            knob.kind == "batching" or (knob.kind == "cache" and is_predicted)
        ):
            nature = "idle"
        deviation = _DEVIATION[nature] * (_DIAGNOSED if name in remedies else 1)
        return means, deviation**2 / 2 * likeness

    def _promise(self, name: str, move: Knobs, unpredicted: list[Knobs]) -> float:
        """What this knob's part in a first move should add to the prediction."""
        first, *others = move
        if name in self._sized:
            # The move's own sizes are favoured over others, but the move as a whole is only as predicted.
            return -_FIRST_MOVE * len(self._sized.intersection(others)) if name == first else _FIRST_MOVE
        if move not in unpredicted or self.space[name].kind == "kernel":
            return 0  # Which kernel is faster differs from one machine to the next.
        return _FIRST_MOVE * _LATER_MOVES ** unpredicted.index(move) / len(move)

    def _searched_part(self, move: Knobs) -> Knobs:
        """A move stands or falls with its first knob; the others only go well with it."""
        kept = {name: value for name, value in move.items() if value in self.choices.get(name, ())}
        return kept if next(iter(move)) in kept else {}


class EncodedSpace:
    def __init__(
        self,
        stocks: Sequence[tuple[Target, Candidate]],
        incumbent: Candidate,
        demand: Demand,
        *,
        in_flight: float,
        for_latency: bool = False,
        held: Sequence[str] = (),
        remedies: Sequence[str] = (),
        first_guesses: bool = True,
    ) -> None:
        self.incumbent, self.demand, self.held, self.remedies = incumbent, demand, held, remedies
        self.in_flight, self.for_latency, self.first_guesses = in_flight, for_latency, first_guesses
        self.is_alone = for_latency and in_flight < _ALONE_BELOW
        self.regions = {stock.build: Subspace(self, target, stock) for target, stock in stocks}
        features: list[tuple[str, str, Value]] = []
        priors = []
        for build, region in self.regions.items():
            features.append((build, "", None))
            priors.append((np.zeros(1), np.full((1, 1), _BUILD_DEVIATION**2)))
            for name, values in region.choices.items():
                features += [(build, name, value) for value in values]
                priors.append(region.prior(name))
        self.places = {feature: place for place, feature in enumerate(features)}
        self.mean: Floats = np.concatenate([mean for mean, _ in priors])
        self.covariance: Floats = block_diag(*(covariance for _, covariance in priors))

    def spot(self, candidate: Candidate) -> EncodedCandidate:
        return self.regions[candidate.build].spot(candidate.knobs)


def are_numbers(values: Sequence[Value]) -> bool:
    return all(isinstance(value, int | float) and not isinstance(value, bool) for value in values)


def _choices(knob: Knob, incumbents: Value) -> list[Value]:
    """In order, with None first where the engine works out its default."""
    values: list[Value] = [
        v for v in dict.fromkeys((*knob.values, knob.default, incumbents)) if v is not None
    ]
    if are_numbers(values):
        values.sort(key=float)  # type: ignore[arg-type]
    return [None, *values] if knob.default is None else values
