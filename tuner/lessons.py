"""What failed trials rule out, so that no launch is spent on the same failure again."""

from collections.abc import Sequence

from search_space.candidate import Candidate, Knobs
from search_space.engines import get_engine
from search_space.engines.base import Target
from tuner.records import Tried


class Lessons:
    def __init__(self, target: Target, trials: Sequence[Tried], leader: Candidate) -> None:
        self._target, self._engine = target, get_engine(leader.engine)
        self._space = self._engine.space(target)
        results = [(trial.candidate, trial.result) for trial in trials if trial.result]
        started = [candidate for candidate, result in results if result.status not in ("crashed", "unfit")]
        # What the leader has passed the gate, and what any launch has run with did not crash it.
        self._damaging = [_beyond(c, [leader]) for c, result in results if result.status == "gate_failed"]
        self._crashing = [_beyond(c, started) for c, result in results if result.failure]
        fitted = max(map(self._memory, started), default=0.0)
        too_large = (self._memory(c) for c, result in results if result.failure == "out_of_memory")
        self._too_large = min((size for size in too_large if size > fitted), default=float("inf"))

    def rule_out(self, candidate: Candidate) -> bool:
        return (
            any(self._space.at_least_as_lossy(candidate.knobs, knobs) for knobs in self._damaging)
            or any(knobs and knobs.items() <= candidate.knobs.items() for knobs in self._crashing)
            or self._memory(candidate) >= self._too_large
        )

    def _memory(self, candidate: Candidate) -> float:
        return self._engine.fit(candidate, self._target).needed


def _beyond(candidate: Candidate, sound: Sequence[Candidate]) -> Knobs:
    return {k: value for k, value in candidate.knobs.items() if all(c.knobs.get(k) != value for c in sound)}
