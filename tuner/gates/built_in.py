"""Small sets for an endpoint whose traffic has no tools or schemas, and whose user gave no evaluation set."""

from profiler.replay.client import Body
from tuner.gates.cases import Case

_CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Italy": "Rome",
    "Spain": "Madrid",
    "Germany": "Berlin",
    "Egypt": "Cairo",
    "Greece": "Athens",
    "Portugal": "Lisbon",
    "Kenya": "Nairobi",
    "Peru": "Lima",
    "Norway": "Oslo",
    "Canada": "Ottawa",
}
_SUMS = ((2, 5), (7, 6), (9, 8), (12, 11), (20, 15), (31, 12))
_CODES = ("4817", "9052", "3364", "7291", "6140", "2785")
_TRIP = {
    "type": "object",
    "properties": {"city": {"enum": list(_CAPITALS.values())}, "days": {"enum": list(range(1, 15))}},
    "required": ["city", "days"],
    "additionalProperties": False,
}


def task_cases() -> list[Case]:
    questions = {f"What is the capital of {country}?": city for country, city in _CAPITALS.items()}
    questions |= {f"What is {a} plus {b}? Give only the result.": str(a + b) for a, b in _SUMS}
    questions |= {f"The door's code is {code}. The door is green. What is the code?": code for code in _CODES}
    return [Case(prompt=_asking(text, 32), contains=[answer]) for text, answer in questions.items()]


def structured_prompts() -> list[Body]:
    schema = {"response_format": {"type": "json_schema", "json_schema": {"name": "trip", "schema": _TRIP}}}
    tool = {"name": "book_trip", "description": "Books a trip to a city.", "parameters": _TRIP}
    tools = {"tools": [{"type": "function", "function": tool}]}
    return [
        _asking(f"Book a trip to {city} for {days} days." + " Answer in JSON." * (days % 3 != 0), 64)
        | (schema if days % 3 else tools)
        for days, city in enumerate(_CAPITALS.values(), start=2)
    ]


def _asking(text: str, max_tokens: int) -> Body:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens}
