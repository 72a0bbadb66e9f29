"""Validation errors as one line."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from deployer.spec import NAME_PATTERN

Location = Sequence[str | int]


def explain(errors: Iterable[Mapping[str, Any]], name_of: Callable[[Location], str]) -> str:
    """Each error under the name that the user knows its field by. Inputs are left out: they may be secret."""

    def named(error: Mapping[str, Any]) -> str:
        # A check of the whole document names its fields itself.
        is_of_the_whole = error["type"] == "value_error" and tuple(error["loc"]) in ((), ("body",))
        return _in_words(error) if is_of_the_whole else f"{name_of(error['loc'])}: {_in_words(error)}"

    return "; ".join(dict.fromkeys(map(named, errors)))


def _in_words(error: Mapping[str, Any]) -> str:
    if error.get("ctx", {}).get("pattern") == NAME_PATTERN:
        return "use up to 63 letters, digits, dots, hyphens and underscores, and begin with a letter or digit"
    return str(error["msg"]).removeprefix("Value error, ")
