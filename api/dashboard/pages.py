"""The pages."""

from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from sqlalchemy import select
from sqlalchemy.orm import undefer

from api.dashboard import charts, reports
from api.dashboard.choices import Choices
from api.dashboard.form import form_values
from api.dashboard.rendering import asset, page
from api.rest import endpoints, workers
from api.rest.context import Context, Given
from api.rest.endpoints import GatewayUrl, Named
from api.rest.paging import Pager, Paging
from api.rest.runs import Known
from api.schemas import EndpointView
from profiler.traffic.profile import Profile
from search_space.common.errors import BadInputError, NotFoundError
from store.states import Phase
from store.tables import Run
from tuner.live.attainment import attainment
from tuner.live.drift import recent_traffic
from tuner.live.status import all_standings
from tuner.reporting.cache import priced_options
from tuner.reporting.gain_history import track_record
from tuner.schemas.run_state import RUN_PROFILE, SETUP
from tuner.schemas.spec import TuneSpec
from tuner.schemas.status import SEVERITIES

_ENDPOINTS_ON_A_PAGE, _LATEST_CHANGES = 25, 8
_SCRIPTS = ("charts.js", "page.js", "live.js", "actions.js", "form.js")


class _Page(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def or_missing(request: Request) -> Response:
            try:
                return await handle(request)
            except NotFoundError as error:
                return _page(request.app.state.context, "missing.html", 404, message=str(error))

        return or_missing


router = APIRouter(include_in_schema=False, route_class=_Page)


def _page(context: Context, template: str, status: int = 200, **values: object) -> Response:
    return page(template, status, is_keyed=bool(context.settings.api_key), **values)


def _endpoint_page(context: Context, template: str, endpoint: EndpointView, **values: object) -> Response:
    with context.db.read() as session:
        choices = Choices.of(session, endpoint)
    return _page(context, template, 200, endpoint=endpoint, choices=choices, **values)


@router.get("/")
def overview(context: Given, url: GatewayUrl, paging: Paging) -> Response:
    paging.limit = _ENDPOINTS_ON_A_PAGE
    listed = endpoints.list_endpoints(context, url, paging)
    listed.sort(key=lambda row: SEVERITIES.index(row.status.severity))
    # Of all endpoints, so that nothing urgent hides on a later page.
    found = all_standings(context.db, context.days)
    concerns = [(name, concern) for name, standing in found.items() for concern in standing.concerns]
    concerns.sort(key=lambda entry: SEVERITIES.index(entry[1].severity))
    with context.db.read() as session:
        rows = [(row, track_record(session, row.name), context.days.of(session, row.name)) for row in listed]
    return _page(context, "overview.html", rows=rows, concerns=concerns, following=paging.following)


@router.get("/static/dashboard.js")
def scripts() -> Response:
    """In one request, since a browser that has just started is slow to open each."""
    return Response("\n".join(map(asset, _SCRIPTS)), media_type="text/javascript")


@router.get("/new")
def new_endpoint(context: Given) -> Response:
    return _page(context, "new.html", fields=TuneSpec.model_fields, values={})


@router.get("/workers")
def worker_list(context: Given, paging: Paging) -> Response:
    return _page(
        context, "workers.html", workers=workers.list_workers(context, paging), following=paging.following
    )


@router.get("/endpoints/{name}")
def summary(
    endpoint: Named, context: Given, url: GatewayUrl, request: Request, response: Response
) -> Response:
    latest = endpoints.list_history(endpoint, context, Pager(request, response, _LATEST_CHANGES))
    with context.db.read() as session:
        record, live = track_record(session, endpoint.name), attainment(session, endpoint.name)
    view = endpoints.get_endpoint(endpoint, context, url)
    return _endpoint_page(
        context, "endpoint.html", view, record=record, gains=charts.gains(record), live=live, history=latest
    )


@router.get("/endpoints/{name}/runs")
def run_list(endpoint: Named, context: Given, url: GatewayUrl, paging: Paging) -> Response:
    view, runs = (
        endpoints.get_endpoint(endpoint, context, url),
        endpoints.list_runs(endpoint, context, paging),
    )
    return _endpoint_page(context, "runs.html", view, runs=runs, following=paging.following)


@router.get("/endpoints/{name}/history")
def history(endpoint: Named, context: Given, url: GatewayUrl, paging: Paging) -> Response:
    view, entries = (
        endpoints.get_endpoint(endpoint, context, url),
        endpoints.list_history(endpoint, context, paging),
    )
    return _endpoint_page(context, "history.html", view, history=entries, following=paging.following)


@router.get("/endpoints/{name}/settings")
def settings(endpoint: Named, context: Given, url: GatewayUrl) -> Response:
    view = endpoints.get_endpoint(endpoint, context, url)
    return _endpoint_page(
        context, "settings.html", view, fields=TuneSpec.model_fields, values=form_values(view.spec)
    )


@router.get("/endpoints/{name}/traffic")
def traffic(endpoint: Named, context: Given, url: GatewayUrl) -> Response:
    view = endpoints.get_endpoint(endpoint, context, url)
    profiles = _profiles(context, view)
    options = []
    if profiles and view.run:
        with context.db.read() as session:
            setup = SETUP.get(session.get_one(Run, view.run.id))
        options = priced_options(setup, view.spec, [*profiles.values()][-1])
    return _endpoint_page(
        context,
        "traffic.html",
        view,
        profiles=profiles,
        charts=list(charts.traffic(profiles)),
        cache_options=options,
    )


def _profiles(context: Context, endpoint: EndpointView) -> dict[str, Profile]:
    """What it was tuned on, beside live traffic that has drifted, or else that before its last drift."""
    newest = select(Run).filter_by(endpoint=endpoint.name).where(Run.profile.is_not(None))
    newest = newest.options(undefer(Run.profile)).order_by(Run.id.desc()).limit(1)
    with context.db.read() as session:
        finished = newest.where(Run.phase == Phase.FINISHED)
        tuned, drifted = session.scalar(finished), session.scalar(finished.where(Run.cause == "drift"))
        before = drifted and session.scalar(finished.where(Run.id < drifted.id))
        if tuned is None:
            submitted = session.scalar(newest)
            return {"submitted": RUN_PROFILE.of(submitted)} if submitted else {}
    profile = RUN_PROFILE.of(tuned)
    if endpoint.drift and endpoint.drift.drifted:
        with suppress(BadInputError):
            if live := recent_traffic(
                context.db, context.settings, endpoint.name, endpoint.spec.drift_window
            ):
                return {"tuned on": profile, "live now": live.profile}
    if before:
        return {"before the last drift": RUN_PROFILE.of(before), "tuned on since": profile}
    return {"tuned on": profile}


@router.get("/runs/{run_id}")
def run(run: Known, context: Given) -> Response:
    return _page(context, "run.html", 200, **reports.run_values(context.db, run.id))
