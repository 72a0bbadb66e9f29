"""Proposing the next candidate of one build.

Trials live in our own tables, and the Optuna study is rebuilt from them for each proposal. A proposal is a
move away from the leader: first the moves that the engine knows to pay often, then Optuna's, cut down to a
few knobs. With tens of trials for dozens of knobs, one that changes everything at once nearly always loses.
"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from search_space.candidate import Candidate, Knobs, KnobValue
from search_space.engines import get_engine
from search_space.engines.base import Target
from search_space.knob import Values
from search_space.space import Space
from tuner.lessons import Lessons
from tuner.records import TrialResult, Tried

_MOST_CHANGES = 3
_ATTEMPTS = 60
_WORST_SCORE = 0.1
_REMEDY_HEAD_START = 2

optuna.logging.set_verbosity(optuna.logging.WARNING)


@dataclass(frozen=True)
class Moves:
    target: Target
    held: Knobs
    """Values that every candidate keeps."""
    held_names: Sequence[str]
    trials: Sequence[Tried]
    """Of this build, with the incumbent among them if it is of this build."""
    leader: Candidate
    concurrency: float
    remedies: Sequence[str]
    """The knobs that the diagnosis points to."""
    seed: int
    barred: Sequence[Candidate] = ()

    def propose(self) -> Candidate | None:
        """None when nothing new can be found."""
        engine, lessons = get_engine(self.leader.engine), Lessons(self.target, self.trials, self.leader)
        known = [*self.barred, *(trial.candidate for trial in self.trials)]
        for knobs in self._proposals():
            candidate = self.leader.with_knobs(self._space.normalize(knobs))
            if not (
                candidate in known or lessons.rule_out(candidate) or engine.conflict(candidate, self.target)
            ):
                return candidate
        return None

    @cached_property
    def _space(self) -> Space:
        return get_engine(self.leader.engine).space(self.target)

    @cached_property
    def _choices(self) -> dict[str, list[KnobValue | None]]:
        """Of every knob that is searched, in order. They include every value that was tried."""
        choices = {}
        for knob in self._space:
            own = [knob.default, *(t.candidate.knobs.get(knob.name, knob.default) for t in self.trials)]
            values: list[KnobValue | None] = [
                *knob.values,
                *dict.fromkeys(v for v in own if v not in knob.values),
            ]
            if knob.values and len(values) > 1 and knob.name not in self.held_names:
                choices[knob.name] = sorted(values, key=float) if _are_numbers(values) else values  # type: ignore[arg-type]
        return choices

    def _proposals(self) -> Iterator[Values]:
        yield self.held  # Stock is a candidate too where the user runs something else.
        # Trials that ran side by side may each have beaten the same earlier leader.
        for tried in self.trials:
            if (
                tried.number
                and tried.result
                and tried.result.status == "passed"
                and (tried.result.score or 0) > 1
            ):
                yield tried.candidate.knobs | self.leader.knobs
        for move in self._first_moves():
            if not any(
                move.items() <= self._space.complete(t.candidate.knobs).items()
                for t in self.trials
                if t.number
            ):
                yield self.leader.knobs | move
        # A study that is rebuilt with the same seed would repeat its suggestions.
        seed = self.seed + len(self.trials)
        study, rng, current = self._study(seed), random.Random(seed), self._space.complete(self.leader.knobs)
        for _ in range(_ATTEMPTS):
            trial = study.ask(self._distributions())
            suggested = {name: self._choices[name][index] for name, index in trial.params.items()}
            differing = [name for name in suggested if suggested[name] != current[name]]
            differing.sort(key=lambda name: rng.expovariate(3 if name in self.remedies else 1))
            yield current | {name: suggested[name] for name in differing[: rng.randint(1, _MOST_CHANGES)]}

    def _first_moves(self) -> list[Knobs]:
        moves = get_engine(self.leader.engine).first_moves(self.target, self.concurrency)
        # A move stands or falls with its first knob; the others only go well with it.
        kept = [
            {k: value for k, value in move.items() if value in self._choices.get(k, ())} for move in moves
        ]
        allowed = [own for own, move in zip(kept, moves, strict=True) if next(iter(move)) in own]
        lossy = {knob.name for knob in self._space if knob.changes_outputs}
        stock = self._space.complete({})

        def is_ready(move: Knobs) -> bool:
            # A harsher format is worth its trial only once the milder one has proved faster and sound.
            milder = [
                m for m in allowed[: allowed.index(move)] if m.keys() == move.keys() and m.keys() <= lossy
            ]
            return (
                not milder
                or self.leader.knobs.items() >= milder[-1].items()
                or stock.items() >= milder[-1].items()
            )

        ready = [move for move in allowed if is_ready(move)]
        return sorted(
            ready,
            key=lambda move: ready.index(move) - _REMEDY_HEAD_START * bool(move.keys() & set(self.remedies)),
        )

    def _distributions(self) -> dict[str, BaseDistribution]:
        return {
            name: IntDistribution(0, len(values) - 1)
            if _are_numbers(values)
            else CategoricalDistribution(range(len(values)))
            for name, values in self._choices.items()
        }

    def _study(self, seed: int) -> optuna.Study:
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=4)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for candidate, result in ((t.candidate, t.result) for t in self.trials if t.result):
            values = self._space.complete(candidate.knobs)
            study.add_trial(
                optuna.trial.create_trial(
                    params={name: choices.index(values[name]) for name, choices in self._choices.items()},
                    distributions=self._distributions(),
                    value=math.log(max(result.score or 0, _WORST_SCORE)),
                    constraints=constraints(result),
                )
            )
        return study


def constraints(result: TrialResult) -> dict[str, float]:
    """At most zero is feasible. All are always set, since Optuna takes a missing one as met."""
    return {
        "runs": float(result.status in ("crashed", "unfit")),
        "gate": float(result.status == "gate_failed"),
        "slo": max(0.0, (result.pressure or 1.0) - 1),
    }


def _are_numbers(values: Sequence[KnobValue | None]) -> bool:
    return all(isinstance(value, int | float) and not isinstance(value, bool) for value in values)
