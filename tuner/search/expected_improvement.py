"""Finding the candidate from which a trial can expect the most."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.special import ndtr

from profiler.prediction import Floats
from tuner.search.encoded_space import EncodedCandidate, EncodedSpace
from tuner.search.risks import Risks
from tuner.search.surrogate import Effects, Surrogate

LEAST_LEAD = 1.01
LEAST_PROMISE = 0.002
"""The expected gain, as a share, below which a launch is not worth its time."""
_CLIMBS = 3
_MOST_COMBINED = 12


@dataclass
class ExpectedImprovement:
    surrogate: Surrogate
    risks: Risks
    leader: EncodedCandidate
    bar: float
    """The log lead over the leader from which on a candidate would be a gain."""
    is_open: Callable[[EncodedCandidate], bool]
    cost: Callable[[EncodedCandidate], float] = lambda _: 1.0
    """The time of a candidate's trial, as a share of a whole one's."""
    _gains: dict[EncodedCandidate, float] = field(default_factory=dict)

    def gains(self, spots: Sequence[EncodedCandidate]) -> Floats:
        """The expected improvement of each, in log speed, for the time of a whole trial."""
        means, deviations = self.surrogate.leads(spots, self.leader)
        z = (means - self.bar) / deviations
        expected = deviations * (z * ndtr(z) + np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi))
        return np.asarray(expected * self.risks.soundness(spots) / list(map(self.cost, spots)))

    def consider(self, spots: Iterable[EncodedCandidate]) -> None:
        if new := [spot for spot in dict.fromkeys(spots) if spot not in self._gains]:
            self._gains |= dict(zip(new, self.gains(new).tolist(), strict=True))

    def explore(self, start: EncodedCandidate) -> None:
        """Considers every move from there, and those that should pay all at once."""
        self.consider([*(spot for _, spot in start.region.neighbours(start)), *self._combined(start)])

    def best(self) -> tuple[EncodedCandidate, float] | None:
        """Climbs on from the best of those considered, a move at a time."""
        found = self._best_open()
        for _ in range(_CLIMBS):
            if found is None:
                return None
            self.explore(start := found)
            if (found := self._best_open()) is start:
                break
        return (found, self._gains[found]) if found else None

    def _best_open(self) -> EncodedCandidate | None:
        return next(
            filter(self.is_open, sorted(self._gains, key=self._gains.__getitem__, reverse=True)), None
        )

    def _combined(self, start: EncodedCandidate) -> Iterator[EncodedCandidate]:
        if not (moves := start.region.neighbours(start)):
            return
        spots = [spot for _, spot in moves]
        # A move that is refused takes the others with it, so its risk counts as a loss.
        worths = self.surrogate.leads(spots, start)[0] + np.log(
            self.risks.soundness(spots) / self.risks.soundness([start])
        )
        reached, moved = start, set[str]()
        for place in np.argsort(-worths)[: min(_MOST_COMBINED, int((worths > 0).sum()))]:
            move = moves[place][0]
            if (
                moved.isdisjoint(move)
                and not (joined := start.region.spot({**reached.candidate.knobs, **move})).misfit
            ):
                yield (reached := joined)
                moved |= move.keys()


def unlearnt_acquisition(
    start: EncodedCandidate, is_open: Callable[[EncodedCandidate], bool]
) -> ExpectedImprovement:
    """By the prediction and the priors alone."""
    encoded_space = start.region.encoded_space
    surrogate = Surrogate(encoded_space, Effects.remembered(encoded_space, ()), start.candidate, ())
    risks = Risks.remembered(encoded_space, ())
    return ExpectedImprovement(surrogate, risks, start, math.log(LEAST_LEAD), is_open)


def first_guess(acquisition: ExpectedImprovement) -> EncodedCandidate | None:
    """The first moves and what the prediction favours, all at once."""
    start = acquisition.leader
    acquisition.explore(start)
    if (best := acquisition.best()) is None:
        return None
    guess, region = best[0], start.region
    listed = {setting for move in region.first_moves for setting in move.items()}
    # Expected improvement also takes in a change for being uncertain, and one that harms spoils the rest.
    for name, value in best[0].candidate.knobs.items():
        without = region.spot({**guess.candidate.knobs, name: start.candidate.knobs.get(name)})
        is_a_gamble = (name, value) not in listed and acquisition.surrogate.leads([without], guess)[0][0] > 0
        if is_a_gamble and acquisition.is_open(without):
            guess = without
    return guess


def first_trials(encoded_space: EncodedSpace) -> list[EncodedCandidate]:
    """The incumbent, the trial that a search would begin with, and each first move alone, by its promise."""
    start = encoded_space.spot(encoded_space.incumbent)

    def is_open(spot: EncodedCandidate) -> bool:
        return spot is not start and not spot.misfit

    acquisition = unlearnt_acquisition(start, is_open)
    moves = [start.region.spot(start.candidate.knobs | move) for move in start.region.first_moves]
    moves.sort(key=lambda spot: -acquisition.gains([spot])[0])
    return list(dict.fromkeys([start, first_guess(acquisition) or start, *moves]))
