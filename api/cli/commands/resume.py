"""`trimtab resume`."""

from typing import Annotated

import typer

from api.cli import options
from api.cli.commands.manage import NameOrRun
from api.cli.options import option
from api.cli.terminal import JsonFlag


def resume(
    which: NameOrRun,
    budget: Annotated[str | None, option("TIME", "Time for measuring; by default that run's.")] = None,
    serve: Annotated[bool, typer.Option("--serve", help="Go on serving afterwards.")] = False,
    fail_on: options.FailOnOutcome = None,
    as_json: JsonFlag = False,
) -> None:
    """Go on with a run's undecided finalist."""
    from api.cli.actions.tune import carry_on

    carry_on(which, budget, serve=serve, fail_on=fail_on or (), as_json=as_json)
