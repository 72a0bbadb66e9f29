import math
import random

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
