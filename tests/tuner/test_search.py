from types import SimpleNamespace

import pytest

from search_space.candidate import Candidate
from search_space.engines import get_engine
from tests.support.builders import make_target
from tuner.records import TrialResult, Tried
from tuner.search import Search, constraints

STOCK = Candidate(engine="llama-server")
TARGET = make_target(without=("--cache-ram",), draft=True)


def search(judge, trials=30, *, incumbent=STOCK, held=(), remedies=(), seed=0) -> list[Candidate]:
    setup = SimpleNamespace(target=TARGET, incumbent=incumbent, held=held)
    tried, leader, best = [], incumbent, 1.0
    for number in range(trials):
        candidate = Search(setup, tried, leader, 4.0, remedies, 0.5, seed).propose()
        tried.append(Tried(number, candidate, result := judge(candidate.knobs)))
        if result.status == "passed" and result.score > best:
            leader, best = candidate, result.score
    return [trial.candidate for trial in tried]


def scored(score=0.9, status="passed"):
    return TrialResult(status=status, score=score)


@pytest.mark.parametrize("seed", range(3))
def test_proposals_are_new_valid_and_leave_held_knobs_alone(seed):
    incumbent = Candidate(engine="llama-server", knobs={"speculation": "ngram-mod", "slots": 5})
    held = ("speculation", "ngram_match", "ngram_draft", "draft_tokens")
    proposed = search(lambda knobs: scored(1 + len(knobs) / 10), incumbent=incumbent, held=held, seed=seed)
    space = get_engine(None).space(TARGET)
    assert len({tuple(sorted(c.knobs.items())) for c in [incumbent, *proposed]}) == 31
    for candidate in proposed:
        assert candidate.knobs == space.normalize(candidate.knobs)
        assert candidate.knobs["speculation"] == "ngram-mod"
        assert "host_cache_mib" not in candidate.knobs


def test_gains_are_combined_and_one_outside_the_first_moves_is_found():
    def judge(knobs):
        return scored((1.3 if knobs.get("flash_attention") else 1) * (1.2 if "threads" in knobs else 1))

    assert any({"flash_attention", "threads"} <= c.knobs.keys() for c in search(judge, 50))


def test_nothing_harsher_than_a_format_that_failed_the_gate_is_tried():
    proposed = search(lambda knobs: scored(2, "gate_failed") if "weights" in knobs else scored())
    assert [c.knobs["weights"] for c in proposed if "weights" in c.knobs] == ["Q8_0"]


def test_the_search_starts_from_the_diagnosis():
    [cache], [kernel] = (
        search(lambda _: scored(), 1, remedies=[k]) for k in ("slot_similarity", "flash_attention")
    )
    assert "slot_similarity" in cache.knobs
    assert "flash_attention" in kernel.knobs


def test_crashes_gates_and_the_slo_are_constraints():
    assert not any(constraints(TrialResult(status="passed", pressure=0.8)).values())
    assert constraints(TrialResult(status="crashed"))["runs"] > 0
    assert constraints(TrialResult(status="gate_failed"))["gate"] > 0
    assert constraints(TrialResult(status="slo_unmet", pressure=2))["slo"] > 0
