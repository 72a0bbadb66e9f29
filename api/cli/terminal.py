"""The two output streams: results on one, progress on the other."""

import json
import re
import sys
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from rich.console import Console

JsonFlag = Annotated[bool, typer.Option("--json", help="Write the result to standard output as JSON.")]

_CONTROL = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def console(*, stderr: bool = False) -> "Console":
    """Text is shown as it is, never read as markup: much of it comes from users and engines."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def printable(text: str) -> str:
    """Without the control characters by which a log or a model's reply could drive the terminal."""
    return _CONTROL.sub("", text)


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def print_json(result: object) -> None:
    print(json.dumps(result, indent=2), flush=True)
