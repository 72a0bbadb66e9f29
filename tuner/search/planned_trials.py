"""The trials that are put in the study's queue, rather than sampled."""

from collections.abc import Iterator

from search_space.model import FP8_STATIC
from tuner.schemas.run_state import Aim
from tuner.search.encoded_space import EncodedCandidate
from tuner.search.expected_improvement import LEAST_PROMISE, first_guess, unlearnt_acquisition
from tuner.search.search_state import SearchState

PlannedTrial = tuple[EncodedCandidate, Aim]

_COARSEST_ABLATION = 0.06
"""A trial that is noisier than this would drop a change by luck as often as by merit."""


def opening_trials(state: SearchState) -> Iterator[PlannedTrial]:
    """Those not yet tried of the user's ideas, the other builds as they come, and the engine's defaults."""
    outlook, encoded_space = state.outlook, state.outlook.encoded_space
    for idea in map(encoded_space.spot, outlook.ideas):
        if idea not in state.tried:
            yield idea, Aim(origin="idea")
    for region in encoded_space.regions.values():
        if all(spot.region is not region for spot in state.tried) and region.stock not in outlook.barred:
            yield region.spot(region.stock.knobs), Aim(origin="build")
    region = state.spot(state.incumbent).region
    defaults = region.spot(region.held)
    if outlook.doubts_incumbent and state.is_open(defaults):
        yield defaults, Aim(origin="defaults")


def first_guesses(state: SearchState, *, one_by_one: bool) -> Iterator[PlannedTrial]:
    """What the prediction and the engine's first moves favour, all at once and before anything is learnt.

    With `one_by_one` each move follows by itself, for a sampler that cannot weigh them.
    """
    leader, aim = state.spot(state.leader), Aim(origin="first_guess")
    guessed = [trial for trial in state.trials if trial.aim.origin == "first_guess"]
    if not state.outlook.encoded_space.first_guesses or (guessed and not one_by_one):
        return

    def is_open(spot: EncodedCandidate) -> bool:
        adds_lookups = _looks_up_drafts(spot) and not _looks_up_drafts(leader)
        return state.is_open(spot) and not (adds_lookups and state.outlook.lookups_do_not_pay)

    acquisition = unlearnt_acquisition(leader, is_open)
    if not guessed:
        if guess := first_guess(acquisition):
            yield guess, aim
        return
    spots = [
        leader.region.spot(leader.candidate.knobs | move)
        for move in leader.region.first_moves
        if not any(move.items() <= _settings(state.spot(trial)).items() for trial in guessed[1:])
    ]
    gains = {spot: float(acquisition.gains([spot])[0]) for spot in spots if is_open(spot)}
    for spot in sorted(gains, key=gains.__getitem__, reverse=True):
        if gains[spot] >= LEAST_PROMISE:
            yield spot, aim


def counted_drafter(state: SearchState) -> Iterator[PlannedTrial]:
    """The leader with the drafter that did best on stock's answers, once."""
    leader, move = state.spot(state.leader), state.outlook.counted_move
    was_tried = any(trial.aim.origin == "counted" for trial in state.trials)
    if move and not was_tried and leader.region is state.spot(state.incumbent).region:
        spot = leader.region.spot(leader.candidate.knobs | move)
        if state.is_open(spot):
            yield spot, Aim(origin="counted")


def calibrated_weights(state: SearchState) -> Iterator[PlannedTrial]:
    """The leader with static FP8, once. The prediction cannot tell it from FP8 that is made on load."""
    leader = state.spot(state.leader)
    was_tried = any(spot.candidate.knobs.get("weights") == FP8_STATIC for spot in state.tried)
    if FP8_STATIC in leader.region.choices.get("weights", ()) and not was_tried:
        spot = leader.region.spot(leader.candidate.knobs | {"weights": FP8_STATIC})
        if state.is_open(spot):
            yield spot, Aim(origin="calibrated")


def ablations(state: SearchState) -> list[PlannedTrial]:
    """The leader with one change undone. The change that seems worth least comes first."""
    if not state.leader.number or not state.leader.result or state.leader.result.status != "passed":
        return []
    leader, incumbent = state.spot(state.leader), state.spot(state.incumbent)
    region, knobs = leader.region, leader.candidate.knobs
    before = incumbent.candidate.knobs if incumbent.region is region else region.stock.knobs
    done = {trial.aim.undoes for trial in state.trials}
    undone = {}
    for name in knobs | before:
        spot = region.spot({**knobs, name: before.get(name)})
        can_tell = state.outlook.noise <= _COARSEST_ABLATION or state.shows_in_a_heat(spot)
        if name not in done and spot not in (leader, incumbent) and can_tell and state.may_try(spot):
            undone[name] = spot
    leads = state.surrogate.leads(list(undone.values()), leader)[0].tolist() if undone else []
    order = sorted(zip(leads, undone, strict=True), reverse=True)
    return [(undone[name], Aim(origin="ablation", undoes=name)) for _, name in order]


def _looks_up_drafts(spot: EncodedCandidate) -> bool:
    return spot.region.engine.traits(spot.candidate, spot.region.target).drafter == "lookup"


def _settings(spot: EncodedCandidate) -> dict[str, object]:
    return dict(spot.region.space.complete(spot.candidate.knobs))
