import math

import numpy as np
import pytest

from tuner.reporting.pooling import pooled_gain
from tuner.schemas.report import Gain


def measured(ratio, error):
    margin = math.exp(2.5 * error)
    return Gain(estimate=ratio, low=ratio / margin, high=ratio * margin, pairs=3)


def test_a_wide_run_hardly_moves_a_narrow_one():
    pooled = pooled_gain([measured(1.95, 0.7), measured(1.4, 0.03)])
    assert pooled.estimate == pytest.approx(1.4, abs=0.01) and pooled.high < 1.55 and pooled.pairs == 6


def test_runs_that_agree_narrow_the_bounds_and_runs_that_disagree_widen_them():
    one = measured(1.4, 0.05)
    assert pooled_gain([one]) == one
    assert pooled_gain([one] * 9).low > 1.32 > one.low
    assert pooled_gain([measured(1.1, 0.05), measured(1.8, 0.05)]).low < 1.1


@pytest.mark.parametrize("runs", [2, 5, 14])
@pytest.mark.parametrize("between_runs", [0.0, 0.04])
def test_each_bound_holds_the_mean_gain_about_as_often_as_it_claims(runs, between_runs):
    rng, trials, missed = np.random.default_rng(runs), 1000, 0
    for _ in range(trials):
        errors = rng.uniform(0.04, 0.12, runs)
        ratios = 1.4 * np.exp(rng.normal(0, np.hypot(errors, between_runs)))
        pooled = pooled_gain(list(map(measured, ratios, errors)))
        missed += not pooled.low < 1.4 < pooled.high
    assert missed / trials <= 0.025
