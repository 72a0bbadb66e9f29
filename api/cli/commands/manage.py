"""The commands that read and change what a service holds. Each is one of its routes."""

import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from api.cli.options import WorkloadName, option
from api.cli.terminal import JsonFlag, console, print_json, printable, say
from search_space.common.errors import BadInputError, ServiceError

if TYPE_CHECKING:
    from api.cli.connection import Connection

Name = Annotated[str, typer.Argument(metavar="NAME", help="The endpoint.")]
NameOrRun = Annotated[
    str, typer.Argument(metavar="NAME|RUN", help="An endpoint, for its latest run, or a run's id.")
]
Why = Annotated[str, option("TEXT", "Why, for the history.")]
WhichRun = Annotated[
    str | None, option("RUN", "The run whose result is meant. By default the winner that waits.")
]
Wait = Annotated[bool, typer.Option(help="Stay until it is live.")]
_EXPORTED = {
    "winner": "This is the winner of run {run}.",
    "serving": "No winner waits. This is what serves, from run {run}.",
    "incumbent": "Run {run} proved no winner. This is the configuration that it began with.",
}


def list_all(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="List this endpoint's runs.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the endpoints, or one endpoint's runs."""
    _list("runs" if name else "endpoints", name, as_json)


def history(name: Name, as_json: JsonFlag = False) -> None:
    """Show who changed what, and why."""
    _list("history", name, as_json)


def workers(as_json: JsonFlag = False) -> None:
    """List the workers, with what they offer and do."""
    _list("workers", None, as_json)


def show(
    which: NameOrRun,
    study: Annotated[Path | None, option("FILE", "Also save its search there, as an Optuna study.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a run's report, as far as it has come."""
    from api.cli.client import path
    from api.cli.views.report import show_next_step, show_report

    with _connection() as connection:
        report = connection.client.report(connection.client.run_id(which))
        if study:
            study.write_bytes(connection.client.request("GET", path("runs", report.id, "study.db")).content)
            say(f"Saved the study. To open it: {shlex.join(['optuna-dashboard', f'sqlite:///{study}'])}")
    if as_json:
        print_json(report.model_dump(mode="json"))
    else:
        show_report(console(), report)
        show_next_step(console(), report)


def compare(first: NameOrRun, second: NameOrRun, as_json: JsonFlag = False) -> None:
    """Show what two runs found, and what differed in how they were measured."""
    from api.cli.client import path
    from api.cli.views.comparison import show_comparison
    from tuner.endpoints.run_comparison import RunComparison

    with _connection() as connection:
        one, other = (connection.client.run_id(which) for which in (first, second))
        found = connection.client.call("GET", path("runs", one, "compare", other))
    if as_json:
        print_json(found)
    else:
        show_comparison(console(), RunComparison.model_validate(found))


def cancel(which: NameOrRun, as_json: JsonFlag = False) -> None:
    """Cancel a run. What serves goes on serving."""
    from api.cli.client import path

    with _connection() as connection:
        run = connection.client.call("POST", path("runs", connection.client.run_id(which), "cancel"))
    _tell(run, f"Run {run['id']} is {run['phase']}.", as_json)


def promote(
    name: Name, run: WhichRun = None, reason: Why = "", wait: Wait = True, as_json: JsonFlag = False
) -> None:
    """Approve the winner that waits."""
    _deploy(name, "promote", {"reason": reason, "run": run}, wait, as_json)


def rollback(name: Name, reason: Why = "", wait: Wait = True, as_json: JsonFlag = False) -> None:
    """Go back to what served before."""
    _deploy(name, "rollback", {"reason": reason}, wait, as_json)


def adopt(name: Name, run: WhichRun = None, reason: Why = "", as_json: JsonFlag = False) -> None:
    """Record that you now serve the recommendation yourself."""
    _deploy(name, "adopt", {"reason": reason, "run": run}, False, as_json)


def export(
    name: Name,
    format: Annotated[
        str, option("FORMAT", "command (the default), patch, compose, kubernetes or systemd.")
    ] = "command",
    image: Annotated[str | None, option("IMAGE", "The engine's container image.")] = None,
    run: WhichRun = None,
    manifest: Annotated[
        Path | None, option("FILE", "The file to patch. By default the one that was tuned.", "--from")
    ] = None,
    workload: WorkloadName = None,
    write: Annotated[
        bool, typer.Option("--write", help="Patch the file in place, and print the summary.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Print the recommendation, or what serves, for running it yourself."""
    from api.cli.client import path
    from api.schemas import EXPORTED_HEADER, RUN_HEADER

    if format == "patch":
        if image:
            raise BadInputError("a patch keeps the file's image, so it takes no --image")
        _export_patch(name, run, manifest, workload, write, as_json)
        return
    if manifest or workload or write:
        raise BadInputError("--from, --workload and --write are for --format patch")
    given = {"format": format, "image": image, "run": run}
    asked = {key: value for key, value in given.items() if value is not None}
    with _connection() as connection:
        answer = connection.client.request("GET", path("endpoints", name, "export"), params=asked)
    run, kind = answer.headers[RUN_HEADER], answer.headers[EXPORTED_HEADER]
    say(_EXPORTED[kind].format(run=run))
    result = {"format": format, "text": answer.text, "run": run, "exported": kind}
    _tell(result, answer.text.rstrip("\n"), as_json)


def delete(name: Name, as_json: JsonFlag = False) -> None:
    """Stop serving an endpoint, and delete its runs and traffic."""
    from api.cli.client import path

    with _connection() as connection:
        connection.client.request("DELETE", path("endpoints", name))
    _tell({"deleted": name}, f"Deleted {name}.", as_json)


@contextmanager
def _connection() -> Iterator["Connection"]:
    from api.cli.connection import connect
    from store.settings import Settings

    with connect(Settings(), api_only=True) as connection:
        yield connection


def _export_patch(
    name: str, run: str | None, manifest: Path | None, workload: str | None, write: bool, as_json: bool
) -> None:
    from api.cli.actions.export import export_patch
    from api.cli.actions.manifests import ManifestFile
    from api.cli.client import path
    from api.patches import PatchPlan

    with _connection() as connection:
        answer = connection.client.call(
            "GET", path("endpoints", name, "patch"), params={"run": run} if run else {}
        )
    plan = PatchPlan.model_validate(answer)
    say(_EXPORTED[plan.exported].format(run=plan.run))
    export_patch(plan, ManifestFile(manifest, workload), write=write, as_json=as_json)


def _list(kind: str, name: str | None, as_json: bool) -> None:
    from api.cli.client import path
    from api.cli.views.lists import show_list

    with _connection() as connection:
        items = list(connection.client.items(path("endpoints", name, kind) if name is not None else kind))
    if as_json:
        print_json({kind: items})
    else:
        show_list(console(), kind, items)


def _deploy(name: str, action: str, body: dict[str, str | None], wait: bool, as_json: bool) -> None:
    from api.cli.client import path
    from deployer.history import Serving

    with _connection() as connection:
        client = connection.client
        new = client.call("POST", path("endpoints", name, action), json=body)
        if new["state"] == "starting" and connection.embedded:
            say("No service runs, so it goes live with the next `trimtab serve`.")
        elif new["state"] == "starting" and wait:
            say("Waiting for its engine and its canary. Ctrl-C leaves them running.")
            while new["state"] in ("starting", "canary"):
                time.sleep(0.5)
                new = client.call("GET", path("endpoints", name, "deployments", new["id"]))
    if new["state"] in ("failed", "draining", "retired"):
        raise ServiceError(f"it did not go live: {new['error']}")
    what = f"{Serving.model_validate(new).describe()} is {new['state']}"
    _tell(new, f"{name}: {what}. It is from run {new['run_id']}.", as_json)


def _tell(result: object, line: str, as_json: bool) -> None:
    if as_json:
        print_json(result)
    else:
        print(printable(line))
