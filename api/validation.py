"""Validation errors as one line."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

Location = Sequence[str | int]


def explain(errors: Iterable[Mapping[str, Any]], name_of: Callable[[Location], str]) -> str:
    """Each error under the name that the user knows its field by. Inputs are left out: they may be secret."""
    told = (f"{name_of(error['loc'])}: {error['msg'].removeprefix('Value error, ')}" for error in errors)
    return "; ".join(dict.fromkeys(told))
