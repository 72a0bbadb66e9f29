"""Naming what limits an endpoint."""

from pydantic import BaseModel

from profiler.sample import Sample
from search_space.engines.base import Bottleneck

_LONG_QUEUE = 0.25
_ADVICE: dict[Bottleneck, str] = {
    "kv_cache": "a larger KV or prefix cache, host offload, or a smaller KV type",
    "draft_acceptance": "shorter drafts, another drafter, or no speculation",
    "host_cpu": "more of the model on the GPU, graphs, or a faster host",
    "prefill": "the attention kernel, the weight format and the prefill batch size",
    "queueing": "more requests in a batch",
    "decode": "the weight format, speculation and the attention kernel",
}


class Diagnosis(BaseModel, frozen=True):
    bottleneck: Bottleneck
    finding: str
    knobs: tuple[str, ...] = ()

    def __str__(self) -> str:
        advice = ", ".join(self.knobs) or _ADVICE.get(self.bottleneck)
        return f"{self.finding} Try {advice}." if advice else self.finding


def diagnose(sample: Sample) -> Diagnosis:
    """Waste comes first, since it also shows as prefill, and prefill before the queue that it causes."""
    bottleneck, finding = _waste(sample) or _time_spent(sample)
    return Diagnosis(bottleneck=bottleneck, finding=finding)


def _waste(sample: Sample) -> tuple[Bottleneck, str] | None:
    signals = sample.readings.signals
    if sample.failed + sample.unfinished >= sample.requests:
        return "none", f"No request succeeded{f': {sample.first_error}' if sample.first_error else '.'}"
    if (preemptions := signals.get("preemptions", 0)) > 0.05 * sample.requests:
        return (
            "kv_cache",
            f"The KV cache limits it: {preemptions:.0f} preemptions in {sample.requests} requests.",
        )
    if sample.filled_by:
        return "kv_cache", f"The KV cache limits it: it was full with {sample.filled_by} requests."
    computed = max(1, sample.input_tokens - (sample.cached_tokens or 0))
    if (lost := (sample.lost_tokens or 0) / computed) > 0.3 and (sample.prefill_share or 0) > 0.25:
        return "kv_cache", (
            f"A prefix cache that is too small or off limits it: {lost:.0%} of the prompt tokens that it "
            "computed had been sent in the session's turn before."
        )
    drafted, accepted = signals.get("drafted", 0), signals.get("accepted", 0)
    if drafted > 0.5 * sample.output_tokens and accepted < 0.3 * drafted:
        return (
            "draft_acceptance",
            f"Poor drafts limit it: {accepted / drafted:.0%} of {drafted:.0f} were accepted.",
        )
    if signals.get("acceptance", 1) < 0.3:
        return "draft_acceptance", f"Poor drafts limit it: {signals['acceptance']:.0%} were accepted."
    if (gpu := sample.readings.gpu_busy) is not None and gpu < 0.6 * sample.busy_share:
        return "host_cpu", (
            f"The host CPU limits it: requests were in flight {sample.busy_share:.0%} of the time, "
            f"and the GPU worked {gpu:.0%} of it."
        )
    return None


def _time_spent(sample: Sample) -> tuple[Bottleneck, str]:
    prefill = sample.prefill_share or 0.0
    waiting, evidence = _queue(sample, prefill)
    # Slow prefill makes a queue too, but only where it takes most of the time is it the queue's cause.
    if prefill > (0.7 if waiting > _LONG_QUEUE else 0.5):
        computed = (sample.input_tokens - (sample.cached_tokens or 0)) / max(1, sample.output_tokens)
        return "prefill", (
            f"Prefill limits it: prompts took an estimated {prefill:.0%} of its busy time, "
            f"at {computed:.1f} uncached prompt tokens for each output token."
        )
    if waiting > _LONG_QUEUE:
        return "queueing", f"Queueing limits it: {evidence}."
    return (
        "decode",
        f"Decoding limits it: prompts took an estimated {prefill:.0%} of its busy time; {evidence}.",
    )


def _queue(sample: Sample, prefill: float) -> tuple[float, str]:
    """The share of the requests in flight that were waiting, and the evidence for it."""
    signals = sample.readings.signals
    if "queued" in signals and signals.get("running"):
        queued, running = signals["queued"], signals["running"]
        return queued / (queued + running), f"on average {queued:.1f} requests waited while {running:.1f} ran"
    queued = max(0.0, sample.in_flight - sample.streaming - prefill * sample.busy_share)
    evidence = f"an estimated {queued:.1f} of the {sample.in_flight:.1f} requests in flight were waiting"
    return queued / sample.in_flight, evidence
