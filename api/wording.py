"""Numbers and knobs as they are shown."""

import json

from pydantic import JsonValue

from search_space.candidate import KnobValue

_LONGEST_SETTING = 300


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}"


def clock(seconds: float) -> str:
    minutes, rest = divmod(max(0, round(seconds)), 60)
    return f"{minutes}:{rest:02}" if minutes < 60 else f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def knob_value(value: KnobValue | None) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "default" if value is None else str(value)


def flag_value(value: str | None) -> str:
    return "not set" if value is None else value or "set"


def words(name: str) -> str:
    return name.replace("_", " ").replace("slo ", "SLO ")


def setting_value(value: JsonValue) -> str:
    if value is None or value == []:
        return "not set"
    if isinstance(value, float):
        return f"{value:.12g}"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_SETTING else f"{text[:_LONGEST_SETTING]}... (the JSON has all of it)"
