"""How quickly a replay's requests were answered, and how two replays compare in that."""

import statistics

from profiler.sample import Sample


def promptness(sample: Sample) -> float:
    """One over a request's mean time, and far less where requests failed."""
    times = sample.latencies["e2e"]
    if not times.values:
        return 1e-9
    return (times.count / times.size) ** 4 / statistics.fmean(times.values)


def lead_at_one_length(challenger: Sample, rival: Sample) -> float:
    """Other numerics choose other words, and among a few answers their length is luck.

    It is for ranking. A confirmation takes the answers as they come, since users do wait for longer ones.
    """
    tokens = statistics.fmean(map(_answer_tokens, (challenger, rival)))
    ours, theirs = (promptness(sample) / _lengthened(sample, tokens) for sample in (challenger, rival))
    return ours / theirs


def _answer_tokens(sample: Sample) -> float:
    return sample.output_tokens / max(1, sample.latencies["e2e"].count)


def _lengthened(sample: Sample, tokens: float) -> float:
    """How many times as long its requests would have taken with answers of that many tokens."""
    whole_s, first_s = (sample.latencies[metric].mean() for metric in ("e2e", "ttft"))
    if not (whole_s and first_s) or _answer_tokens(sample) <= 1:
        return 1.0
    return (first_s + (whole_s - first_s) * (tokens - 1) / (_answer_tokens(sample) - 1)) / whole_s
