"""Proposing the next candidate: which build gets the trial.

Every build first runs as it comes. Then the leader's gets most trials, and those that tuning could still
carry past it take turns at the rest.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from search_space.candidate import Candidate
from search_space.engines.base import Target
from tuner.moves import Moves
from tuner.records import Setup, TrialResult, Tried

_RIVALS_TURN = 3
_WITHIN_REACH = 0.6


@dataclass(frozen=True)
class Search:
    setup: Setup
    trials: Sequence[Tried]
    leader: Candidate
    concurrency: float
    remedies: Sequence[str]
    """The knobs that the diagnosis points to."""
    incumbent_pressure: float
    seed: int

    def propose(self) -> Candidate | None:
        """None when nothing new can be found."""
        return next((own for own in self._proposals() if own and own not in self.setup.barred), None)

    def _proposals(self) -> Iterator[Candidate | None]:
        setup = self.setup
        yield from (setup.stock_of(target) for target in setup.targets if not self._trials_of(target))
        leading = setup.target_of(self.leader)
        reach = _WITHIN_REACH * self._best_score(leading)
        rivals = [t for t in setup.targets if t is not leading and self._best_score(t) >= reach]
        rivals.sort(key=lambda target: (len(self._trials_of(target)), -self._best_score(target)))
        is_rivals_turn = (len(self.trials) + 1) % _RIVALS_TURN == 0 and len(self.trials) >= len(setup.targets)
        for target in [*rivals, leading] if is_rivals_turn else [leading, *rivals]:
            yield self._moves(target, self.leader if target is leading else self._best_of(target)).propose()

    def _moves(self, target: Target, leader: Candidate) -> Moves:
        incumbent, held = self.setup.incumbent, self.setup.held
        own = incumbent.knobs if incumbent.build == target.build.name else {}
        kept = {name: value for name, value in own.items() if name in held}
        return Moves(
            target,
            kept,
            held,
            self._trials_of(target),
            leader,
            self.concurrency,
            self.remedies,
            self.seed,
            self.setup.barred,
        )

    def _trials_of(self, target: Target) -> list[Tried]:
        measured = TrialResult(status="passed", score=1.0, pressure=self.incumbent_pressure)
        trials = (Tried(0, self.setup.incumbent, measured), *self.trials)
        return [trial for trial in trials if trial.candidate.build == target.build.name]

    def _scores(self, target: Target) -> list[tuple[float, Candidate]]:
        """A stock that failed the gate stays in: another precision may mend it."""
        return [
            (result.score, trial.candidate)
            for trial in self._trials_of(target)
            if (result := trial.result) and result.score
            if result.status != "gate_failed" or not trial.candidate.knobs
        ]

    def _best_score(self, target: Target) -> float:
        return max((score for score, _ in self._scores(target)), default=0.0)

    def _best_of(self, target: Target) -> Candidate:
        return max(self._scores(target), key=lambda scored: scored[0])[1]
