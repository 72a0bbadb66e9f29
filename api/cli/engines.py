"""`trimtab engines`."""

from typing import TYPE_CHECKING, Annotated

import typer

from api.cli.terminal import JsonFlag, console, print_json, say
from search_space.errors import BadInputError

if TYPE_CHECKING:
    from search_space.build import Build

app = typer.Typer(help="List and install engines.", no_args_is_help=True)


@app.command("list")
def list_builds(as_json: JsonFlag = False) -> None:
    """Show the builds that this machine has."""
    from deployer.installs import installed_builds
    from store.settings import Settings

    builds = installed_builds(Settings())
    if as_json:
        print_json({"builds": [_summary(build) for build in builds]})
        return
    for build in builds:
        _show(build)
    if not builds:
        print("No engine is installed. The first run installs one, as does `trimtab engines install`.")


@app.command()
def install(
    engine: Annotated[str, typer.Argument(metavar="ENGINE")] = "llama-server", as_json: JsonFlag = False
) -> None:
    """Install an engine, unless this machine has it."""
    from deployer.installs import ensure_llama_server
    from store.settings import Settings

    if engine != "llama-server":
        raise BadInputError(f"cannot install {engine!r}; the engine that can be installed is llama-server")
    build = ensure_llama_server(Settings(), say)
    if as_json:
        print_json(_summary(build))
    else:
        _show(build)


def _summary(build: "Build") -> object:
    return build.model_dump(mode="json", exclude={"flags"})


def _show(build: "Build") -> None:
    out = console()
    out.print(f"{build.engine} {build.version} ({build.origin}, {build.accelerator})", style="bold")
    for line in (str(build.executable), *build.notices):
        out.print(f"  {line}", soft_wrap=True)
