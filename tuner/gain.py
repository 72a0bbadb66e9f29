"""A gain and its interval, from pairs of launches."""

import math
import statistics
from collections.abc import Sequence

from scipy.special import stdtrit

from tuner.report import Gain

CONFIDENCE = 0.99


def paired_gain(before: Sequence[float], after: Sequence[float]) -> Gain:
    """A t interval on the log ratios. Launches are the evidence: a launch's requests share its luck."""
    ratios = [math.log(new / old) for old, new in zip(before, after, strict=True)]
    mean, margin = statistics.fmean(ratios), log_margin(statistics.stdev(ratios), len(ratios))
    return Gain(
        estimate=math.exp(mean), low=math.exp(mean - margin), high=math.exp(mean + margin), pairs=len(ratios)
    )


def log_margin(deviation: float, pairs: int) -> float:
    return float(stdtrit(pairs - 1, CONFIDENCE)) * deviation / math.sqrt(pairs)
