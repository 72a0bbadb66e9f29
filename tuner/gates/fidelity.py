"""The fidelity gate: does a candidate predict the same tokens as the reference?"""

import math
import statistics
from collections.abc import Callable, Sequence

import numpy as np
from pydantic import TypeAdapter

from profiler.concurrency import together
from profiler.replay.client import Body, Client, ServerError
from tuner.gates import reasoning, scoring
from tuner.gates.batching import at_once
from tuner.gates.comparison import Comparison
from tuner.gates.evidence import MOST_FAULTS, fault
from tuner.gates.limits import NOISIEST, Limits
from tuner.gates.scoring import GreedyAnswer, Score
from tuner.schemas.report import Fault, GateResult, GateVerdict

NAME = "fidelity"
TOKENS = 32
FEWEST_POSITIONS = 100
REFERENCE = TypeAdapter(list[GreedyAnswer])
_WAVE = 8
_CLEAR_SIGMAS, _FEW_TOKENS_SIGMAS = 3.0, 2.0


async def ask(client: Client, prompts: Sequence[Body], kv_tokens: int | None = None) -> list[GreedyAnswer]:
    """The reference's texts. Several are asked at a time, since batching is among what can go wrong.

    Of a model that reasons, the first wave is followed to where its answers begin.
    """
    recording = (scoring.record(client, prompt, TOKENS) for prompt in prompts)
    answers = await together(recording, limit=at_once(prompts, kv_tokens, TOKENS))
    unfinished = [answer for answer in answers if answer.can_be_continued and len(answer.steps) == TOKENS]
    chosen = [answer for answer in unfinished if answer.reasoned][:_WAVE]
    if unfinished and not chosen and await reasoning.reasons_by_default(client):
        chosen = unfinished[:_WAVE]
    longer = await together(
        (scoring.record_past_reasoning(client, answer, TOKENS) for answer in chosen),
        limit=at_once([answer.prompt for answer in chosen], kv_tokens, reasoning.ROOM_TOKENS),
    )
    return [*longer, *(answer for answer in answers if not any(answer is first for first in chosen))]


def reasoning_tokens(reference: Sequence[GreedyAnswer]) -> float:
    """How long the model reasons on average; 0 if it does not."""
    lengths = [len(answer.steps) + len(answer.skipped_ids) for answer in reference if answer.after_reasoning]
    if lengths:
        return statistics.fmean(lengths)
    return reasoning.ROOM_TOKENS if any(answer.reasoned for answer in reference) else 0


async def check(
    client: Client,
    reference: Sequence[GreedyAnswer],
    limits: Limits,
    *,
    whole: bool,
    kv_tokens: int | None = None,
) -> GateResult:
    """Unless `whole`, it stops as soon as the verdict is beyond doubt."""
    try:
        is_enough = None if whole else lambda scores: _is_clear(scores, limits)
        return judge(await _scores(client, reference, kv_tokens, is_enough), limits)
    except ServerError as error:
        return _refusal(error)


async def noise_floor(
    client: Client, reference: Sequence[GreedyAnswer], limits: Limits, kv_tokens: int | None = None
) -> GateResult:
    """The reference against itself, for `Limits.above`. It passes if it is quiet enough to judge against."""

    def is_quiet(scores: Sequence[Score]) -> bool:
        floor = floor_of(scores, limits)
        return floor.verdict == "passed" and not limits.above(floor).is_raised and _is_clear(scores, limits)

    try:
        return floor_of(await _scores(client, reference, kv_tokens, is_quiet), limits)
    except ServerError as error:
        return _refusal(error)


def floor_of(scores: Sequence[Score], limits: Limits) -> GateResult:
    result = judge(scores, limits.or_wider(NOISIEST))
    if result.verdict != "passed":
        return result
    # One wild prompt must not buy room for every candidate.
    noise = sum(sorted(map(_whole, scores), key=lambda found: found.divergence)[:-1], Comparison())
    evidence = result.evidence | {"noise_kl": noise.mean_kl, "noise_agreement": noise.agreement}
    result = result.model_copy(update={"evidence": evidence})
    raised = limits.above(result)
    if not raised.is_raised:
        return result
    room = f"a KL of {raised.allowed_kl:.3g} and an agreement of {raised.needed_agreement:.3g}"
    summary = f"{result.summary}; it is not reproducible, so candidates are held to {room}"
    return result.model_copy(update={"summary": summary})


def judge(scores: Sequence[Score], limits: Limits, *, has_few_tokens: bool = False) -> GateResult:
    """With `has_few_tokens`, agreement is allowed its sampling error. KL never is."""
    unscorable = _unscorable(scores)
    if unscorable:
        return unscorable
    total = sum(map(_whole, scores), Comparison())
    holds, summary = _measured(total, limits, has_few_tokens=has_few_tokens)
    summary += f" of {len(scores)} prompts"
    # Judged apart as well, or the sound reasoning before it would dilute a broken answer.
    after = sum((score.after_reasoning for score in scores), Comparison())
    if after.positions:
        after_holds, after_summary = _measured(after, limits, has_few_tokens=True)
        holds, summary = holds and after_holds, f"{summary}; after the reasoning, {after_summary}"
    elif any(score.expected.reasoned for score in scores):
        summary += "; nothing after the reasoning could be scored"
    if total.unscored:
        summary += f"; {total.unscored} came without log-probabilities and were scored on the reference's"
    verdict: GateVerdict = "passed" if holds else "failed"
    if total.positions < FEWEST_POSITIONS and (holds or not _is_clear(scores, limits)):
        verdict, summary = "inconclusive", f"too few tokens to judge: {summary}"
    evidence = {"mean_kl": total.mean_kl, "agreement": total.agreement}
    evidence |= {"tokens": total.positions, "prompts": len(scores)}
    if after.positions:
        evidence |= {"answer_mean_kl": after.mean_kl, "answer_agreement": after.agreement}
    faults = [] if verdict == "passed" else _faults(scores, limits)
    return GateResult(gate=NAME, verdict=verdict, summary=summary, evidence=evidence, faults=faults)


async def _scores(
    client: Client,
    reference: Sequence[GreedyAnswer],
    kv_tokens: int | None,
    is_enough: Callable[[Sequence[Score]], bool] | None,
) -> list[Score]:
    scores: list[Score] = []
    wave = _WAVE if is_enough else len(reference)
    for start in range(0, len(reference), wave):
        answers = reference[start : start + wave]
        longest = 2 * TOKENS + max(len(answer.skipped_ids) for answer in answers)
        limit = at_once([answer.prompt for answer in answers], kv_tokens, longest)
        scores += await together((scoring.score(client, answer, TOKENS) for answer in answers), limit=limit)
        if is_enough and is_enough(scores):
            break
    return scores


def _refusal(error: ServerError) -> GateResult:
    summary = f"it refused a prompt that the reference answered: {error}"
    return GateResult(gate=NAME, verdict="failed", summary=summary)


def _unscorable(scores: Sequence[Score]) -> GateResult | None:
    if any(score.expected.is_broken for score in scores):
        summary = "the reference gives log-probabilities that are not numbers, so nothing can be scored on it"
        return GateResult(gate=NAME, verdict="inconclusive", summary=summary)
    broken = [score for score in scores if score.is_broken]
    if broken:
        why = "its log-probabilities are not numbers"
        summary = f"{why} for {len(broken)} of {len(scores)} prompts"
        faults = [_fault(score, why) for score in broken[:MOST_FAULTS]]
        return GateResult(gate=NAME, verdict="failed", summary=summary, faults=faults)
    if not any(step.top for score in scores for step in score.expected.steps):
        summary = "the reference gives no log-probabilities, so nothing can be scored on it"
        return GateResult(gate=NAME, verdict="inconclusive", summary=summary)
    return None


def _measured(found: Comparison, limits: Limits, *, has_few_tokens: bool) -> tuple[bool, str]:
    """Whether it is within the limits, and its figures in words."""
    needed = limits.needed_agreement
    if has_few_tokens:
        error = math.sqrt(needed * (1 - needed) / max(FEWEST_POSITIONS, found.positions))
        needed -= _FEW_TOKENS_SIGMAS * error
    summary = (
        f"mean KL {found.mean_kl:.4f} (limit {limits.allowed_kl:.3g}), top-1 agreement {found.agreement:.4f} "
        f"(at least {needed:.3g}), on {found.positions} tokens"
    )
    return found.mean_kl <= limits.allowed_kl and found.agreement >= needed, summary


def _faults(scores: Sequence[Score], limits: Limits) -> list[Fault]:
    faults = []
    for score in sorted(scores, key=lambda score: -_whole(score).divergence)[:MOST_FAULTS]:
        is_later = score.after_reasoning.divergence > score.opening.divergence
        found = score.after_reasoning if is_later else score.opening
        if found.differed or found.mean_kl > limits.allowed_kl:
            why = f"KL {found.mean_kl:.3f} a token; {found.differed} of {found.positions} tokens differ"
            faults.append(_fault(score, f"after the reasoning, {why}" if is_later else why))
    return faults


def _fault(score: Score, why: str) -> Fault:
    return fault(score.expected.prompt, score.expected.text or "", score.text or "", why)


def _whole(score: Score) -> Comparison:
    return score.opening + score.after_reasoning


def _is_clear(scores: Sequence[Score], limits: Limits) -> bool:
    comparisons = list(map(_whole, scores))
    total = sum(comparisons, Comparison())
    if not total.positions or len(scores) < _WAVE:
        return False
    # Tokens of one prompt go wrong together, so the prompt is the unit of the error.
    residuals = [found.divergence - total.mean_kl * found.positions for found in comparisons]
    kl_margin = _CLEAR_SIGMAS * float(np.linalg.norm(residuals)) / total.positions
    allowed = (1 - limits.needed_agreement) * total.positions
    margin = _CLEAR_SIGMAS * math.sqrt(allowed)
    if total.mean_kl - kl_margin > limits.allowed_kl or total.differed > allowed + margin:
        return True
    return (
        total.positions >= FEWEST_POSITIONS
        and total.mean_kl + kl_margin < limits.allowed_kl
        and total.differed < allowed - margin
    )
