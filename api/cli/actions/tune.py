"""One tuning as the command line sees it: check, upload, submit, follow, report."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, get_args

import typer

from api.cli.actions.order import Order, unscheduled, validated
from api.cli.actions.traffic import watching
from api.cli.actions.uploads import count_cases, read_uploads
from api.cli.client import NameBusyError, path
from api.cli.connection import Connection, connect
from api.cli.fail_on import FOUND, conditions, exit_if_found
from api.cli.terminal import console, print_json, say
from api.cli.views.progress import showing_progress
from api.cli.views.reply import stream_reply
from api.cli.views.report import show_next_step, show_report, show_usage
from api.schemas import EndpointView, Resumption, Submitted
from deployer.gpu_groups import GpuRequest
from deployer.gpu_locks import gpu_states
from deployer.installs import get_build
from search_space.common.errors import BadInputError, ServiceError
from search_space.engines import DEFAULT_ENGINE
from store.settings import Settings
from store.states import Phase
from tuner.endpoints.pod_trials import settled
from tuner.endpoints.submission import check
from tuner.fleet.matching import hardware_name
from tuner.gates.task import require_enough_cases
from tuner.schemas.report import CheckResult, Outcome, Report
from tuner.schemas.spec import TuneSpec

if TYPE_CHECKING:
    from api.service.running import Service

INTERRUPTED = 130
_CHECK_STATUS: dict[CheckResult | None, int] = {"passed": 0, "failed": FOUND, "inconclusive": 4}


def outcomes(fail_on: Sequence[str] | None) -> frozenset[str]:
    return conditions(fail_on, get_args(Outcome))


def carry_out(
    order: Order, *, serve: bool, as_json: bool, failing: Collection[str] = (), question: str | None = None
) -> None:
    """`question` is put to the endpoint once it is live."""
    settings = Settings()
    check_order(order, settings)
    with ExitStack() as stack:
        with read_uploads(order) as uploads:
            connection = stack.enter_context(connect(settings))
            check_this_machine(connection, order.spec, settings)
            if connection.embedded and not serve:
                order = unscheduled(order, connection.client)
            submitted = _submit(connection, order, uploads.send(connection.client))
        see_through(
            connection, submitted, settings, serve=serve, as_json=as_json, failing=failing, question=question
        )


def carry_on(
    which: str, budget: str | None, *, serve: bool, as_json: bool, fail_on: Sequence[str] = ()
) -> None:
    settings, body = Settings(), validated(Resumption, budget=budget)
    failing = outcomes(fail_on)
    with connect(settings) as connection:
        run_id = connection.client.run_id(which)
        answer = connection.client.call("POST", path("runs", run_id, "resume"), json=body.model_dump())
        submitted = Submitted.model_validate(answer)
        see_through(connection, submitted, settings, serve=serve, as_json=as_json, failing=failing)


def see_through(
    connection: Connection,
    submitted: Submitted,
    settings: Settings,
    *,
    serve: bool,
    as_json: bool,
    failing: Collection[str] = (),
    question: str | None = None,
) -> None:
    report = _follow(connection, submitted)
    endpoint = connection.client.endpoint(report.endpoint)
    _present(report, endpoint, settings, as_json)
    if report.upgrade:
        raise typer.Exit(_CHECK_STATUS[report.upgrade.result])
    exit_if_found(failing, {str(report.outcome): f"that is the outcome of run {report.id}"})
    if endpoint.deployment and endpoint.deployment.state == "live":
        if question:
            stream_reply(endpoint, question, settings, console(stderr=as_json))
        _serve_or_leave(connection, serve)
    elif serve and connection.embedded and (what := watched(endpoint.spec, settings)):
        _stay(
            connection.embedded, f"Watching {what} until Ctrl-C. Afterwards, `trimtab serve` goes on with it."
        )


def watched(spec: TuneSpec, settings: Settings) -> str:
    """What a service follows of an endpoint that is served elsewhere. Empty if nothing."""
    sources = {
        "its metrics": spec.prometheus,
        "its rollouts": settings.kubeconfig and spec.origin and spec.origin.is_in_cluster,
    }
    return " and ".join(name for name in sources if sources[name]) if spec.policy == "recommend" else ""


def check_order(order: Order, settings: Settings) -> None:
    """Finds bad input before a service starts."""
    if order.spec.evaluation is None:  # Else it is an upload, which the service counts.
        require_enough_cases(order.spec, count_cases(order))
    if not (order.spec.origin and order.spec.origin.is_in_cluster):  # Only the service knows if pods run it.
        check(order.spec, settings, trusted=True)


def check_this_machine(connection: Connection, spec: TuneSpec, settings: Settings) -> None:
    """A fleet's run waits for a worker that fits. To an embedded service no other will come."""
    if not connection.embedded or settings.database_url or settled(spec, settings).pods:
        return
    if spec.goal == "cost" and settings.price_per_hour is None:
        raise BadInputError("the cost objective needs this machine's price; set TRIMTAB_PRICE_PER_HOUR")
    if spec.hardware not in (None, hardware := hardware_name(settings)):
        raise BadInputError(f"--hardware: this machine is {hardware!r}")
    gpus, request = gpu_states(None), GpuRequest(count=spec.gpu_count or 1, names=spec.gpus)
    if (spec.gpus or spec.gpu_count) and (reason := request.unmet(gpus)):
        raise BadInputError(f"this machine cannot run it: {reason}")
    if gpus and not request.groups(gpus):
        say(f"Nothing can be measured on a GPU yet: {request.why_held(gpus)}. The run waits for them.")
    for name in spec.engines:
        if name != DEFAULT_ENGINE:
            get_build(name, settings, say)


def _follow(connection: Connection, submitted: Submitted) -> Report:
    try:
        verb = "Resuming" if submitted.resumed else "Started"
        page = f"{connection.client.url}/runs/{submitted.run.id}"
        say(f"{verb} run {submitted.run.id} of {submitted.name}. Its page is {page}")
        if submitted.room.case not in ("spare", "no_worker"):
            say(submitted.room.message)
        with showing_progress(console(stderr=True)) as show:
            for news in connection.client.follow(submitted.run.id):
                show(news)
                if connection.embedded:
                    connection.embedded.keeper.check()
    except KeyboardInterrupt:
        state = (
            "Stopping; finished trials are kept" if connection.embedded else "The run goes on in the service"
        )
        say(f"Interrupted. {state}. The same command resumes it.")
        raise typer.Exit(INTERRUPTED) from None
    return connection.client.report(submitted.run.id)


def _submit(connection: Connection, order: Order, uploads: dict[str, str]) -> Submitted:
    def submit(replace: bool) -> Submitted:
        spec = order.spec.model_copy(update=uploads)
        return watching(order, spec, partial(connection.client.submit, replace=replace))

    return starting(connection, submit, replace=order.replace)


def starting(connection: Connection, start: Callable[[bool], Submitted], *, replace: bool) -> Submitted:
    """`start` is told whether to cancel the endpoint's unfinished run."""
    try:
        return start(replace)
    except NameBusyError as error:
        if not connection.embedded:  # The run may be someone else's.
            raise BadInputError(f"{error} (`--replace` cancels it)") from None
        say("Cancelling the endpoint's unfinished run, which had other options.")
        return start(True)


def _present(report: Report, endpoint: EndpointView, settings: Settings, as_json: bool) -> None:
    if report.failure and report.failure.bad_input:
        raise BadInputError(report.failure.message)
    if as_json:
        print_json({**report.model_dump(mode="json"), "url": endpoint.url})
    if report.phase != Phase.FINISHED:
        raise ServiceError(
            report.failure.message if report.failure else f"run {report.id} was {report.phase}"
        )
    if not as_json:
        show_report(console(), report)
        if endpoint.notice:
            say(endpoint.notice)
        if endpoint.deployment and endpoint.deployment.state == "live" and not report.upgrade:
            show_usage(console(), endpoint, keyed=settings.gateway_key is not None)
        show_next_step(console(), report)


def _stay(service: "Service", message: str) -> None:
    with suppress(KeyboardInterrupt):
        say(message)
        service.keep_tuned.set()
        service.keeper.check(wait_s=None)


def _serve_or_leave(connection: Connection, serve: bool) -> None:
    if not connection.embedded:
        say(f"The service at {connection.client.url} keeps serving the endpoint.")
    elif serve:
        _stay(
            connection.embedded, "Serving until Ctrl-C. Afterwards, `trimtab serve` brings the endpoint back."
        )
    else:
        say("The endpoint stops with this command. `trimtab serve` brings it back.")
