"""The batches that some traffic would make of an engine's steps. It is an estimate."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from scipy.special import gammaln

from profiler.demand import answer_tokens
from profiler.traffic.profile import Profile
from search_space.common.errors import BadInputError
from search_space.kernels.roofline import BatchStep


def batches(profile: Profile, concurrency: float, step_tokens: int) -> list[BatchStep]:
    """Token counts are rounded to powers of two. Decoding steps come first."""
    return [*_decoding(profile, concurrency), *_prefilling(profile, step_tokens)]


def _decoding(profile: Profile, concurrency: float) -> Iterator[BatchStep]:
    """A token finds a Poisson number of others in its step, and shares that step's cost with them."""
    others, answer = max(concurrency - 1, 1e-9), answer_tokens(profile)
    counts = np.arange(math.ceil(others + 6 * math.sqrt(others)) + 1)
    chances = np.exp(counts * math.log(others) - others - gammaln(counts + 1))
    steps: dict[int, float] = defaultdict(float)
    for count, chance in zip(counts.tolist(), chances.tolist(), strict=True):
        size = _power_of_two(count + 1)
        steps[size] += answer * chance / size
    context = sum(length * share for length, share in _prompts(profile)) + answer / 2
    yield from (BatchStep(size, size, context, n) for size, n in steps.items() if n * size > 1e-4 * answer)


def _prefilling(profile: Profile, step_tokens: int) -> Iterator[BatchStep]:
    steps: dict[int, float] = defaultdict(float)
    contexts: dict[int, float] = defaultdict(float)
    for length, share in _prompts(profile):
        new = max(1.0, length * (1 - (profile.prefix_hit_ratio or 0)))
        whole, rest = divmod(new, step_tokens)
        for tokens in (whole * step_tokens, rest):
            if tokens >= 1:
                size = min(step_tokens, _power_of_two(tokens))
                steps[size] += share * tokens / size
                contexts[size] += share * tokens / size * (length - new / 2)
    yield from (BatchStep(size, 1, contexts[size] / n, n) for size, n in sorted(steps.items()))


def _prompts(profile: Profile) -> list[tuple[float, float]]:
    """Lengths with their shares of the requests, scaled so that their mean is the true one."""
    if (prompts := profile.input_tokens or profile.estimated_input_tokens) is None or not prompts.total:
        raise BadInputError("the traffic has no prompt lengths")
    bins = [
        (bucket.up_to, bucket.count / prompts.count)
        for bucket in prompts.histogram
        if bucket.count and bucket.up_to
    ]
    scale = prompts.mean / sum(length * share for length, share in bins)
    return [(length * scale, share) for length, share in bins]


def _power_of_two(number: float) -> int:
    return 1 << round(math.log2(number))
