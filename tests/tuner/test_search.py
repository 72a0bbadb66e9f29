from types import SimpleNamespace

import pytest

from search_space.candidate import Candidate
from search_space.engines import get_engine
from tests.support.builders import make_target
from tests.support.models import DENSE, target_for
from tuner.moves import constraints
from tuner.records import Setup, TrialResult, Tried
from tuner.search import Search

STOCK = Candidate(engine="llama-server")
TARGET = make_target(without=("--cache-ram", "-cram"), draft=True)


def search(
    judge, trials=30, *, incumbent=STOCK, held=(), remedies=(), seed=0, targets=(TARGET,)
) -> list[Candidate]:
    setup = Setup.model_construct(
        targets=targets, incumbent=incumbent, held=held, stock=SimpleNamespace(candidate=STOCK)
    )
    tried, leader, best = [], incumbent, 1.0
    for number in range(trials):
        candidate = Search(setup, tried, leader, 4.0, remedies, 0.5, seed).propose()
        tried.append(
            Tried(number, candidate, result := judge(candidate.knobs if len(targets) == 1 else candidate))
        )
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
    space = get_engine("llama-server").space(TARGET)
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


def test_a_value_that_crashed_the_engine_is_not_tried_again():
    def judge(knobs):
        return TrialResult(status="crashed", failure="bad_flag") if knobs.get("batch") == 256 else scored()

    assert sum(c.knobs.get("batch") == 256 for c in search(judge, 40)) == 1


def test_nothing_larger_than_what_ran_out_of_memory_is_launched():
    def needed(knobs):
        return get_engine("llama-server").fit(STOCK.with_knobs(knobs), TARGET).needed

    def judge(knobs):
        too_large = needed(knobs) > 1.2 * needed({})
        return TrialResult(status="crashed", failure="out_of_memory") if too_large else scored()

    crashed = [needed(c.knobs) for c in search(judge, 40) if judge(c.knobs).failure]
    assert crashed and crashed == sorted(set(crashed), reverse=True)


def test_every_build_runs_as_it_comes_and_only_those_within_reach_are_tuned():
    rivals = [target_for(name, DENSE, "h100:1") for name in ("vllm", "sglang", "tensorrt-llm")]
    speeds = {"llama-server": 1.0, "vllm": 3.0, "sglang": 2.8}

    def judge(candidate):
        if candidate.engine not in speeds:
            return TrialResult(status="crashed", failure="unsupported_model")
        return scored(speeds[candidate.engine] * (0.95 if candidate.knobs else 1))

    proposed = search(judge, 15, targets=(TARGET, *rivals))
    assert [(c.engine, c.knobs) for c in proposed[:3]] == [("vllm", {}), ("sglang", {}), ("tensorrt-llm", {})]
    assert [c.engine for c in proposed[3:]] == ["vllm", "vllm", "sglang"] * 4


def test_gains_that_were_found_side_by_side_are_tried_together():
    setup = Setup.model_construct(targets=(TARGET,), incumbent=STOCK, held=())
    lighter, wider = STOCK.with_knobs({"weights": "Q8_0"}), STOCK.with_knobs({"slots": 12})
    trials = [Tried(1, lighter, scored(1.3)), Tried(2, wider, scored(1.5))]
    assert Search(setup, trials, wider, 4.0, (), 0.5, 0).propose().knobs == lighter.knobs | wider.knobs
