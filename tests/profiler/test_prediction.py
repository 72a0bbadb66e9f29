import math
import random
from dataclasses import replace

import pytest

from profiler.demand import Copying, Demand, Pace
from profiler.prediction import Predictor
from profiler.traffic.profile import CurvePoint
from search_space.candidate import Candidate
from search_space.engines import ENGINES, get_engine
from tests.support.models import DENSE, MLA, MOE, sampled_candidates, target_for

CHAT = Demand(prompt_tokens=500, output_tokens=300)


def traits(target, **knobs):
    engine = get_engine(target.build.engine)
    return engine.traits(Candidate(engine=engine.name, knobs=knobs), target)


@pytest.mark.parametrize("name", ENGINES)
@pytest.mark.parametrize(("config", "hardware"), [(DENSE, "h100:2"), (MOE, "b200:4"), (MLA, "h200:8")])
def test_every_candidate_that_can_be_launched_has_a_prediction(name, config, hardware):
    predictor = Predictor(target := target_for(name, config, hardware), CHAT)
    for candidate in sampled_candidates(target, 10, random.Random(0)):
        own = traits(target, **candidate.knobs)
        assert 0 < predictor.capacity(own, traits(target)) < math.inf
        assert 0 < predictor.request_s(own, 8) < math.inf


def test_calibration_gives_back_what_was_measured():
    target = target_for("vllm", DENSE, "h100:1")
    measured = CHAT.model_copy(update={"pace": Pace(prompt_token_s=1e-4, output_token_s=0.02)})
    predictor = Predictor(target, measured).calibrated(traits(target))
    assert predictor.request_s(traits(target), 1) == pytest.approx(500 * 1e-4 + 300 * 0.02, rel=0.01)


def test_more_cache_pays_only_where_the_hit_curve_still_rises():
    target = target_for("vllm", DENSE, "h100:1")

    def gain(working_set):
        curve = (CurvePoint(kv_tokens=working_set, hit_ratio=0.9),)
        predictor = Predictor(target, Demand(prompt_tokens=6000, output_tokens=50, hit_curve=curve))
        before, after = (
            predictor.capacity(traits(target, **k), traits(target)) for k in ({}, {"host_cache_gib": 64})
        )
        return after / before

    assert gain(10_000) == pytest.approx(1) and gain(1_000_000) > 1.5


def test_copying_tells_an_edit_from_a_new_text():
    prompt = [f"word{n}" for n in range(50)]
    assert Copying.of([(prompt, prompt)]) == Copying(chance=1, accuracy=48 / 49)
    assert Copying.of([(prompt, prompt[::-1])]).chance == 0
    assert Copying.of([]) == Copying()


def latencies(name, config, hardware, in_flight, demand=CHAT, **knobs):
    target = target_for(name, config, hardware)
    return Predictor(target, demand).latencies(traits(target, **knobs), in_flight)


@pytest.mark.parametrize(
    ("hardware", "in_flight", "published_ms"),
    [
        ("h200:1", 4, 21.5),
        ("h200:1", 64, 37.6),
        ("h100:8", 4, 8.8),
        ("b200:8", 64, 11.7),
        ("mi300x:1", 4, 23.9),
    ],
)
def test_the_saved_constants_give_what_inferencemax_measured(hardware, in_flight, published_ms):
    """Llama 3.3 70B in FP8 on vLLM. These runs are among those that the constants were fitted to."""
    sizes = {
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
    }
    config = DENSE | sizes | {"quantization_config": {"quant_method": "fp8"}}
    demand, cards = Demand(prompt_tokens=920, output_tokens=920), int(hardware[-1])
    found = latencies("vllm", config, hardware, in_flight, demand, tensor_parallel=cards, kv_type="fp8")

    low, high = found.tpot_interval_s
    assert low < published_ms / 1000 < high < 2 * low


def test_more_cards_for_a_replica_gain_less_than_their_number_and_least_over_pcie():
    def gain(card):
        one, four = (latencies("vllm", DENSE, f"{card}:{n}", 64, tensor_parallel=n).tpot_s for n in (1, 4))
        return one / four

    assert 1 < gain("h200-nvl") < gain("h200") < 4


def test_a_batch_costs_a_moe_more_than_a_dense_model_since_it_touches_more_experts():
    dense, sparse = (
        latencies("vllm", config, "h200:1", 32).tpot_s / latencies("vllm", config, "h200:1", 1).tpot_s
        for config in (DENSE, MOE)
    )
    assert 1 < 1.5 * dense < sparse


def test_requests_beyond_the_batch_limit_wait_for_their_first_token():
    full, crowded = (latencies("vllm", DENSE, "h100:1", n, max_sequences=16) for n in (16, 32))
    assert crowded.tpot_s == full.tpot_s
    assert crowded.ttft_s - full.ttft_s == pytest.approx(300 * full.tpot_s, rel=0.05)


def test_a_cpu_has_no_interval_since_no_fit_saw_one():
    found = latencies("llama-server", DENSE, "cpu", 1)
    assert (found.ttft_interval_s, found.tpot_interval_s) == (None, None)


@pytest.mark.parametrize(
    ("name", "knobs"), [("sglang", {"attention_parallel": True}), ("vllm", {"tensor_parallel": 1})]
)
def test_data_parallel_attention_holds_more_and_wins_in_a_crowd_but_not_alone(name, knobs):
    target, demand = target_for(name, MLA, "b200:8"), Demand(prompt_tokens=8000, output_tokens=1000)
    whole, split = traits(target, tensor_parallel=8), traits(target, **{"tensor_parallel": 8} | knobs)
    predictor = Predictor(target, demand)
    assert (split.tensor_parallel, split.attention_ranks) == (8, 8)
    assert 4 < split.kv_tokens / whole.kv_tokens < 8
    assert predictor.request_s(split, 100) < predictor.request_s(whole, 100)
    alone, alone_split = (predictor.latencies(each, 1) for each in (whole, split))
    assert alone_split.tpot_s > alone.tpot_s and alone_split.ttft_s > 1.5 * alone.ttft_s


def test_more_memory_is_never_predicted_to_lose():
    target = target_for("vllm", DENSE, "h100:1")
    for prompt_tokens in (300, 1000, 3000, 10_000):
        predictor = Predictor(target, Demand(prompt_tokens=prompt_tokens, output_tokens=250))
        less, more = (
            predictor.capacity(traits(target, memory_share=share), traits(target)) for share in (0.92, 0.95)
        )
        assert more >= 0.999 * less


def test_running_requests_hold_a_common_prefix_once():
    target = target_for("vllm", DENSE, "h100:1")
    curve = (CurvePoint(kv_tokens=8000, hit_ratio=0.5),)
    predictor = Predictor(target, Demand(prompt_tokens=16_000, output_tokens=2000, hit_curve=curve))
    shared = traits(target)
    apart = replace(shared, shares_prefixes=False)
    assert predictor.capacity(shared, shared) > 1.05 * predictor.capacity(apart, shared)
