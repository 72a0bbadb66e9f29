"""A candidate's speed from the model's shape. It orders trials and plans, and is never reported as a result.

A step reads the weights and its requests' KV caches once, and multiplies each of its tokens through the
model. Prompts and answers share the device's time.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from profiler.card_costs import CardCosts, Constants, Number, Replica, fitted_constants
from profiler.card_costs import Floats as Floats
from profiler.core_costs import CoreCosts
from profiler.demand import LOOKUP_MATCH, Demand
from profiler.traffic.profile import hit_ratios
from search_space.engines.base import Target
from search_space.traits import Traits

Costs = CardCosts | CoreCosts
_DRAFT_ACCURACY = {"model": 0.6, "head": 0.7}
_HEAD_SIZE = 0.05
_WAITS_IN_THE_TAIL = 1.5
_COPY_MEMORY = 6
"""Fitted to the accepted shares of drafts of 4, 12 and 48 tokens in code editing."""
_USUAL_SLO = 8
_BATCHES = np.geomspace(0.25, 4096, 85)


@dataclass(frozen=True)
class PredictedLatencies:
    """Means over the requests. Four in five published runs lay within such intervals; a CPU has none."""

    ttft_s: float
    tpot_s: float
    ttft_interval_s: tuple[float, float] | None
    tpot_interval_s: tuple[float, float] | None


@dataclass(frozen=True)
class Predictor:
    target: Target
    demand: Demand
    memory_scale: float = 1.0
    compute_scale: float = 1.0
    constants: Constants = field(default_factory=fitted_constants)

    def calibrated(self, stock: Traits) -> "Predictor":
        """Scaled so that it gives stock's measured times at no load."""
        if (pace := self.demand.pace) is None:
            return self
        costs, prompt = self.costs(stock), self.demand.prompt_tokens
        reading_s = max(pace.output_token_s - pace.prompt_token_s, pace.output_token_s / 2)
        return replace(
            self,
            compute_scale=pace.prompt_token_s * prompt / float(costs.alone_s(costs.prefill_s(prompt, 0))),
            memory_scale=reading_s / float(costs.reading_s(1, 1)),
        )

    def latencies(self, traits: Traits, in_flight: float) -> PredictedLatencies:
        """With that many requests always in flight, on all of the device."""
        demand, copies = self.demand, self.copies(traits)
        batch = max(1.0, in_flight / copies)
        running = min(batch, self.room(traits))
        step_s = float(self.token_s(traits, np.array([running]))[0])
        times = in_closed_loop(
            self.costs(traits),
            batch,
            running,
            self._prefill_s(traits, running),
            step_s,
            demand.output_tokens,
        )
        ttft_s, tpot_s = map(float, times)
        if self.target.device.card is None:
            return PredictedLatencies(ttft_s, tpot_s, None, None)
        (first_low, first_high), (low, high) = self.constants.ttft_interval, self.constants.tpot_interval
        return PredictedLatencies(
            ttft_s, tpot_s, (first_low * ttft_s, first_high * ttft_s), (low * tpot_s, high * tpot_s)
        )

    def capacity(self, traits: Traits, stock: Traits) -> float:
        """Output tokens a second, on all of the device."""
        demand, copies = self.demand, self.copies(traits)
        # A cache the size of one prompt hits what all prompts have in common. In a recording of few
        # sessions it also hits their histories, so this may rank candidates but must not size a fleet.
        common = float(hit_ratios(demand.hit_curve, demand.prompt_tokens)) if traits.shares_prefixes else 0.0
        room = self.room(traits, common)
        # The same sizes for every candidate, or one would seem faster for a size nearer to the edge.
        batches = np.append(np.extract(room > _BATCHES, _BATCHES), room)
        token_s = self.token_s(traits, np.maximum(batches, 1))
        # What running requests have computed for themselves is no cache for anyone else.
        unshared_tokens = (
            demand.prompt_tokens * (1 - hit_ratios(demand.hit_curve, math.inf)) + demand.output_tokens
        )
        prefill_s = self._prefills_s(traits, batches * copies * unshared_tokens, batches)
        rate = batches / (demand.output_tokens * token_s + batches * prefill_s)
        free = 1 - rate * prefill_s
        first_s = (
            self.costs(traits).alone_s(prefill_s)
            + prefill_s * _WAITS_IN_THE_TAIL * (1 - free) / free
            + token_s
        )
        limits = {term.metric: term.limit for term in demand.slo.terms if not term.relative}
        if not limits:
            idle_s = float(self.costs(stock).alone_s(self._prefill_s(stock)))
            limits = {"ttft": _USUAL_SLO * idle_s, "tpot": _USUAL_SLO * self.stream_s(stock)}
        times = {
            "ttft": first_s,
            "tpot": token_s / free,
            "e2e": first_s + demand.output_tokens * token_s / free,
        }
        pressures = (times[metric] / limit for metric, limit in limits.items() if metric in times)
        pressure = np.max([np.ones(len(batches)), *pressures], 0)
        return float((rate / pressure**2).max()) * demand.output_tokens * copies

    def request_s(self, traits: Traits, in_flight: float) -> float:
        batch = max(1.0, in_flight / self.copies(traits))
        running = min(batch, traits.sequences)
        token_s = float(self.token_s(traits, np.array([running]))[0])
        prefill_s = self._prefill_s(traits, running)
        prefills_s = float(self.costs(traits).alone_s(prefill_s)) + (running - 1) * prefill_s
        return (prefills_s + self.demand.output_tokens * token_s) * batch / running

    def stream_s(self, traits: Traits) -> float:
        """The time of one token for a lone request."""
        return float(self.token_s(traits, np.ones(1))[0])

    def copies(self, traits: Traits) -> float:
        return max(1.0, self.target.device.count / (traits.tensor_parallel * traits.pipeline_parallel))

    def room(self, traits: Traits, common_share: float = 0.0) -> float:
        """The most mean requests that one copy runs at once, if they share that much of their prompts."""
        tokens = self.demand.prompt_tokens * (1 - common_share) + self.demand.output_tokens
        return max(1.0, min(traits.sequences, traits.kv_tokens / self.copies(traits) / tokens))

    def uncached_prefills_s(self, traits: Traits, prompt_tokens: float, batches: Floats) -> Floats:
        """Of a prompt of that length, beside batches of these sizes."""
        demand = self.demand.model_copy(update={"prompt_tokens": prompt_tokens, "hit_curve": ()})
        return replace(self, demand=demand)._prefills_s(traits, np.zeros(len(batches)), batches)

    def _prefill_s(self, traits: Traits, running: float = 1) -> float:
        return float(self._prefills_s(traits, np.zeros(1), np.array([running]))[0])

    def _prefills_s(self, traits: Traits, held_tokens: Floats, batches: Floats) -> Floats:
        cached = np.maximum(0.0, traits.cached_tokens - held_tokens)
        hits, curve = hit_ratios(self.demand.hit_curve, cached), self.demand.hit_curve
        # What the smallest cache hits is common to all sessions. A session's history is found only on a
        # copy that served it before. The root, which allows for older turns, is an assumption.
        common = np.minimum(hits, curve[0].hit_ratio if curve else 0.0)
        hits = common + (hits - common) / math.sqrt(traits.unrouted_caches)
        computed = self.demand.prompt_tokens * (1 - hits)
        arrivals = np.maximum(0.0, batches - 1) / self.demand.output_tokens
        prefill_s = self.costs(traits).prefill_s(np.maximum(1.0, computed), arrivals)
        return np.asarray(self.compute_scale * prefill_s / traits.pipeline_parallel)

    def token_s(self, traits: Traits, batches: Floats) -> Floats:
        """The time of one token in batches of these sizes, with no prompts among them."""
        steps, rows = self._drafting(traits)
        costs, tokens = self.costs(traits), batches * rows / steps
        reading_s = self.memory_scale * costs.reading_s(batches, tokens)
        step_s = costs.step_s(reading_s, self.compute_scale * tokens * costs.token_s())
        if traits.drafter in _DRAFT_ACCURACY:
            draft = self.target.draft if traits.drafter == "model" else None
            size = draft.parameters / self.target.model.parameters if draft else 0.0
            step_s = step_s + traits.draft_tokens * (_HEAD_SIZE + size) * reading_s
        return np.asarray(steps * step_s)

    def _drafting(self, traits: Traits) -> tuple[float, float]:
        """The steps, and the tokens passed through the model, for each token of output."""
        if traits.drafter == "none":
            return 1.0, 1.0
        if traits.counted:
            return 1 / traits.counted.tokens_per_step, traits.counted.verified_per_token
        chance, accuracy = 1.0, _DRAFT_ACCURACY.get(traits.drafter, 0.0)
        if traits.drafter == "lookup":
            # A longer match is found less often, and is more often right.
            copying, longer = self.demand.copying, traits.lookup_match / LOOKUP_MATCH
            chance = min(1.0, copying.chance * copying.accuracy ** (traits.lookup_match - LOOKUP_MATCH))
            accuracy = max(0.0, 1 - (1 - copying.accuracy) / math.sqrt(longer))
        gained = _tokens_of_a_draft(accuracy, traits.draft_tokens, traits.drafter == "lookup")
        return 1 - chance + chance / gained, 1 - chance + chance * (traits.draft_tokens + 1) / gained

    def costs(self, traits: Traits) -> Costs:
        target, prompt, output = self.target, self.demand.prompt_tokens, self.demand.output_tokens
        if target.device.card is None:
            return CoreCosts(target, traits, round(prompt + output / 2))
        replica = Replica.of(target, traits, prompt, output)
        return CardCosts.of(replica, self.constants, target.build.engine, target.device.accelerator)


def in_closed_loop(
    costs: Costs, in_flight: Number, running: Number, prefill_s: Number, step_s: Number, output_tokens: Number
) -> tuple[Number, Number]:
    """A replica's TTFT and TPOT. Each answer is held up by the prompts of all the others that run."""
    tpot_s = step_s + (running - 1) * prefill_s / output_tokens
    queued_s = (in_flight / running - 1) * (prefill_s + output_tokens * tpot_s)
    return costs.first_token_s(prefill_s, running, step_s) + queued_s, tpot_s


@cache
def _tokens_of_a_draft(accuracy: float, length: int, is_copied: bool) -> float:
    """The model's own token, and those that it accepts. A copy that has held is likelier to hold on."""
    held = np.arange(length) * is_copied
    return 1 + float(np.cumprod((accuracy * _COPY_MEMORY + held) / (_COPY_MEMORY + held)).sum())
