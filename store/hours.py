"""The hours in which a worker may be used."""

import re
from datetime import datetime

_DAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_DAY, _WEEK = 24 * 60, 7 * 24 * 60
_NAMES = "|".join(_DAYS)
_SPAN = re.compile(
    rf"(?:({_NAMES})(?:-({_NAMES}))?)? *(?:(\d\d?)(?::([0-5]\d))? *- *(\d\d?)(?::([0-5]\d))?)?"
)


def parse_hours(text: str) -> list[tuple[int, int]]:
    """`mon-fri 22:00-06:00, sat-sun` as starts in minutes of the week, with lengths."""
    spans = []
    for part in text.lower().split(","):
        found = _SPAN.fullmatch(part.strip()) if part.strip() else None
        start, end = (int(found[n] or 0) * 60 + int(found[n + 1] or 0) for n in (3, 5)) if found else (0, 0)
        if not found or start >= _DAY or end > _DAY:
            raise ValueError(f"{part.strip()!r} is not as in 'mon-fri 22:00-06:00, sat-sun'")
        first, last = (_DAYS.index(day) for day in (found[1] or "mon", found[2] or found[1] or "sun"))
        days = range(first, first + (last - first) % 7 + 1)
        spans += [(day % 7 * _DAY + start, (end - start) % _DAY or _DAY) for day in days]
    return spans


def checked_hours(text: str | None) -> str | None:
    if text:
        parse_hours(text)
    return text


def is_within(text: str, moment: datetime) -> bool:
    minute = moment.weekday() * _DAY + moment.hour * 60 + moment.minute
    return any((minute - start) % _WEEK < length for start, length in parse_hours(text))
