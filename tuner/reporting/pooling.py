"""One gain from those that several runs measured of the same configuration."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri

from tuner.measure.decision import ERROR_RATE
from tuner.measure.gain import log_margin
from tuner.schemas.report import Gain

_SIGMAS = float(ndtri(1 - ERROR_RATE))
_USUAL_FREEDOM = 8
"""The runs' own bounds tell much of the noise, so a few runs are not taken as a sample of a few."""


def pooled_gain(gains: Sequence[Gain]) -> Gain:
    """DerSimonian and Laird's random-effects mean, since each run's traffic has a true gain of its own.

    A run's bounds are taken for normal ones. They are wider than those, so the result errs on the wide side.
    """
    if len(gains) == 1:
        return gains[0]
    ratios = np.log([gain.estimate for gain in gains])
    variances = np.maximum(1e-8, (np.log([gain.high / gain.low for gain in gains]) / (2 * _SIGMAS)) ** 2)
    weights = 1 / variances
    scatter = float(weights @ (ratios - np.average(ratios, weights=weights)) ** 2)
    between = max(0.0, (scatter - len(gains) + 1) / float(weights.sum() - weights @ weights / weights.sum()))
    weights = 1 / (variances + between)
    mean = float(np.average(ratios, weights=weights))
    margin = log_margin(1 / math.sqrt(weights.sum()), _USUAL_FREEDOM + len(gains), ERROR_RATE)
    return Gain(
        estimate=math.exp(mean),
        low=math.exp(mean - margin),
        high=math.exp(mean + margin),
        pairs=sum(gain.pairs for gain in gains),
    )
