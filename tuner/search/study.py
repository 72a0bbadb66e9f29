"""A run's search as an Optuna study. Every trial comes from `ask` and ends in `tell`.

The database holds the trials, so a step begins by asking and telling the stored ones again. A trial's
value is its speed over the incumbent's, and the incumbent is trial 0.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

import optuna
from optuna.samplers import BaseSampler, NSGAIISampler, RandomSampler, TPESampler
from optuna.trial import TrialState

from tuner.schemas.run_state import Aim, Duel, Stage, TrialRecord, TrialResult
from tuner.schemas.spec import SamplerName
from tuner.search.encoded_space import EncodedCandidate
from tuner.search.outlook import Outlook
from tuner.search.parameters import Parameters
from tuner.search.planned_trials import (
    PlannedTrial,
    ablations,
    calibrated_weights,
    counted_drafter,
    first_guesses,
    opening_trials,
)
from tuner.search.pruner import LeaderPruner
from tuner.search.sampler import NothingToGainError, SurrogateSampler
from tuner.search.search_state import SearchState

_ABLATIONS_SHARE = 1 / 3
_MOST_REFUSED = 100
"""A sampler has nothing left once so many of its proposals in a row were repeats, or were ruled out."""
_STEPS: tuple[Stage, ...] = ("heat", "replay", "capacity")
_OPTUNA_SAMPLERS: dict[SamplerName, Callable[[int], BaseSampler]] = {
    "tpe": lambda seed: TPESampler(seed=seed),
    "nsga2": lambda seed: NSGAIISampler(seed=seed, population_size=8),  # A run has tens of trials.
    "random": RandomSampler,
}

optuna.logging.set_verbosity(optuna.logging.WARNING)


class Search:
    def __init__(
        self,
        outlook: Outlook,
        trials: Sequence[TrialRecord] = (),
        seed: int = 0,
        sampler: SamplerName = "surrogate",
    ) -> None:
        self.state, self.seed, self._sampler = SearchState(outlook, []), seed, sampler
        known = [outlook.encoded_space.incumbent, *outlook.ideas, *(trial.candidate for trial in trials)]
        self.parameters = Parameters(outlook.encoded_space, known)
        self.study = optuna.create_study(
            direction="maximize",
            # With the same seed, a study that is made again would repeat its proposals.
            sampler=self._make_sampler(seed + len(trials)),
            pruner=LeaderPruner(lambda: self.state),
        )
        self._running: dict[int, optuna.Trial] = {}
        self._scores: dict[int, dict[Stage, float]] = {}
        for stored in (self.state.incumbent, *trials):
            self._begin(stored, self._ask_for(self.state.spot(stored))[0])
            if stored.result:
                for stage, score in _stage_scores(stored.result).items():
                    self._report(stored.number, stage, score)
                self._end(stored.number, stored.result)
        self.state = SearchState(outlook, list(trials))

    def ask(self, trials_left: int) -> TrialRecord | None:
        """None if nothing is worth a trial, or not before those that run have ended."""
        if trials_left < 1:
            return None
        trials, undoing = self.state.trials, ablations(self.state)
        reserved = min(len(undoing), int(_ABLATIONS_SHARE * (len(trials) + trials_left)))
        is_exploring = trials_left > reserved and not any(trial.aim.undoes for trial in trials)
        if is_exploring and (found := self._explore()):
            return found
        if not all(trial.result for trial in trials):
            return None
        if undoing:
            return self._enqueue(undoing[0])
        # The ablations may have taken fewer trials than were kept for them.
        return None if is_exploring else self._explore()

    def should_prune(self, number: int, stage: Stage, duel: Duel, *, met_slo: bool) -> bool:
        """Reports how a running trial stands after a stage, and asks whether it ends there."""
        asked, leading = self._running[number], self.state.leader.result
        assert leading and leading.score
        self._report(number, stage, leading.score * duel.lead)
        asked.set_user_attr("duel", duel.model_dump())
        asked.set_user_attr("met_slo", met_slo)
        return asked.should_prune()

    def tell(self, number: int, result: TrialResult) -> TrialResult:
        """Returns the result with the scores of its stages, to be stored."""
        result = result.model_copy(update={"stage_scores": self._scores[number]})
        self._end(number, result)
        record = next(trial for trial in self.state.trials if trial.number == number)
        self.state = self.state.with_trial(replace(record, result=result))
        return result

    def _make_sampler(self, seed: int) -> BaseSampler:
        if self._sampler == "surrogate":
            return SurrogateSampler(self.parameters, lambda: self.state)
        return _OPTUNA_SAMPLERS[self._sampler](seed)

    def _explore(self) -> TrialRecord | None:
        is_ours, queued = self._sampler == "surrogate", opening_trials(self.state)
        # After a warm start the surrogate knows better than the first guesses.
        if not (is_ours and self.state.outlook.has_warm_start):
            queued = chain(queued, first_guesses(self.state, one_by_one=not is_ours))
        planned = next(chain(queued, counted_drafter(self.state), calibrated_weights(self.state)), None)
        return self._enqueue(planned) if planned else self._sample()

    def _enqueue(self, planned: PlannedTrial) -> TrialRecord:
        return self._add(*self._ask_for(planned[0]), planned[1])

    def _ask_for(self, spot: EncodedCandidate) -> tuple[optuna.Trial, EncodedCandidate]:
        self.study.enqueue_trial(self.parameters.encode(spot))
        asked = self.study.ask()
        return asked, self.parameters.suggest(asked)

    def _sample(self) -> TrialRecord | None:
        """What is refused here costs no launch, and is not stored."""
        for _ in range(_MOST_REFUSED):
            asked = self.study.ask()
            try:
                spot = self.parameters.suggest(asked)
            except NothingToGainError:
                self.study.tell(asked, state=TrialState.FAIL)
                return None
            if self.state.is_open(spot):
                return self._add(asked, spot, Aim(origin=self._sampler))
            if self._sampler == "surrogate" and self._has_choice:
                return self._add(asked, spot, Aim(origin="rematch", rematch=True))
            asked.set_constraint("runs", 1.0)
            self.study.tell(asked, 0.0)
        return None

    @property
    def _has_choice(self) -> bool:
        """Without one, Optuna does not ask the sampler at all."""
        return not all(distribution.single() for distribution in self.parameters.distributions.values())

    def _add(self, asked: optuna.Trial, spot: EncodedCandidate, aim: Aim) -> TrialRecord:
        aim = aim.model_copy(update={"heat_only": self.state.outlook.heats_only})
        record = TrialRecord(len(self.state.trials) + 1, spot.candidate, None, aim)
        self._begin(record, asked)
        self.state = self.state.with_trial(record)
        return record

    def _begin(self, record: TrialRecord, asked: optuna.Trial) -> None:
        asked.set_user_attr("trial", record.number)
        asked.set_user_attr("origin", record.aim.origin if record.number else "incumbent")
        self._running[record.number], self._scores[record.number] = asked, {}

    def _report(self, number: int, stage: Stage, score: float) -> None:
        """A launch that is done again reaches a stage twice. Optuna keeps the first."""
        if stage not in self._scores[number]:
            self._running[number].report(score, _STEPS.index(stage))
        self._scores[number][stage] = score

    def _end(self, number: int, result: TrialResult) -> None:
        asked = self._running.pop(number)
        asked.set_user_attr("status", result.status)
        for name, violation in constraints(result).items():
            asked.set_constraint(name, violation)
        if result.status != "stopped_early" or result.worse_tail:
            self.study.tell(asked, result.score or 0.0)
        else:
            # Without a duel its time ran out or its rival died, which says nothing of it.
            self.study.tell(asked, state=TrialState.PRUNED if result.duel else TrialState.FAIL)


def constraints(result: TrialResult) -> dict[str, float]:
    """At most zero is feasible. All are always set, since Optuna takes a missing one as met."""
    # A sound trial is played past its edge too, so only one without a figure has missed the SLO.
    has_figure = result.reading is not None and result.reading.speed is not None
    missed_by = 0.0 if has_figure else max(0.0, (result.pressure or 1.0) - 1)
    if result.reading and not has_figure:
        missed_by = missed_by or 1.0
    return {
        "runs": float(result.status in ("crashed", "unfit")),
        "gate": float(result.status == "gate_failed"),
        "slo": missed_by,
        "tail": float(result.worse_tail is not None),
    }


def _stage_scores(result: TrialResult) -> dict[Stage, float]:
    """A score that belongs to no stage is the replay's."""
    return result.stage_scores or ({"replay": result.score} if result.duel and result.score else {})
