"""Whether two profiles differ by enough to matter to a tuning. It goes by the size of a change."""

from collections.abc import Iterator

from pydantic import BaseModel

from profiler.traffic.distribution import Distribution
from profiler.traffic.profile import Profile

FEWEST_REQUESTS = 200
_LENGTH_FACTOR = 1.5
_RATE_FACTOR = 2.0
_SHARE_POINTS = 0.15
_DAY_S = 23 * 3600


class Drift(BaseModel):
    drifted: bool
    reasons: list[str]
    notes: list[str] = []
    """What could not be compared."""


def compare(old: Profile, new: Profile) -> Drift:
    if (fewest := min(old.requests, new.requests)) < FEWEST_REQUESTS:
        return Drift(
            drifted=False, reasons=[], notes=[f"{fewest} requests are too few; {FEWEST_REQUESTS} are needed."]
        )
    reasons, notes = [*_lengths(old, new), *_shares(old, new)], []
    if min(old.duration_s or 0, new.duration_s or 0) < _DAY_S:
        notes.append("Rates were not compared: in less than a day, a change may be the daily cycle.")
    elif reason := _moved("the rate", old.requests_per_s, new.requests_per_s, _RATE_FACTOR, "requests/s"):
        reasons.append(reason)
    return Drift(drifted=bool(reasons), reasons=reasons, notes=notes)


def _lengths(old: Profile, new: Profile) -> Iterator[str]:
    def own(profile: Profile, name: str) -> Distribution | None:
        found: Distribution | None = getattr(profile, name) or getattr(profile, f"estimated_{name}", None)
        return found

    named = (
        ("input_tokens", "prompt", "tokens"),
        ("output_tokens", "answer", "tokens"),
        ("turns_per_session", "session", "turns"),
    )
    for name, called, unit in named:
        if (before := own(old, name)) and (after := own(new, name)):
            mean = _moved(f"the mean {called}", before.mean, after.mean, _LENGTH_FACTOR, unit)
            # A tail of whole turns jumps by half with a single turn.
            tail = unit == "tokens" and _moved(
                f"the p90 {called}", before.p90, after.p90, _LENGTH_FACTOR, unit
            )
            yield from filter(None, [mean or tail or None])


def _shares(old: Profile, new: Profile) -> Iterator[str]:
    shares = {"prefix sharing": (old.prefix_hit_ratio, new.prefix_hit_ratio)}
    if old.models and new.models and old.models.keys() & new.models.keys():
        shares |= {
            f"the share of {m}": (old.models.get(m, 0), new.models.get(m, 0)) for m in old.models | new.models
        }
    for called, (before, after) in shares.items():
        if before is not None and after is not None and abs(after - before) >= _SHARE_POINTS:
            yield f"{called} went from {before:.0%} to {after:.0%}"


def _moved(called: str, before: float | None, after: float | None, factor: float, unit: str) -> str | None:
    if not before or not after or max(before / after, after / before) < factor:
        return None
    return f"{called} went from {round(before, 2):,g} to {round(after, 2):,g} {unit}"
