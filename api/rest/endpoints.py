"""Submitting and reading endpoints."""

import hmac
from typing import Annotated

from fastapi import APIRouter, Depends, Header, HTTPException, Query, Request
from sqlalchemy import select
from sqlalchemy.orm import Session

from api.rest.context import Given
from api.schemas import TOKEN_HEADER, EndpointView, LiveDeployment, Submitted
from store.tables import Deployment, Endpoint, Run
from tuner import submission, views
from tuner.report import Progress
from tuner.spec import TuneSpec

router = APIRouter(prefix="/endpoints", tags=["endpoints"])


def _gateway_url(request: Request, context: Given) -> str:
    """The gateway listens on the API's address, so the name that reached the one reaches the other."""
    return str(request.base_url.replace(scheme="http", port=context.gateway_port, path="/v1"))


def _is_trusted(context: Given, token: Annotated[str, Header(alias=TOKEN_HEADER)] = "") -> bool:
    return hmac.compare_digest(token.encode(), context.token.encode())


GatewayUrl = Annotated[str, Depends(_gateway_url)]


@router.post("", status_code=202)
def submit_endpoint(
    spec: TuneSpec,
    context: Given,
    url: GatewayUrl,
    trusted: Annotated[bool, Depends(_is_trusted)],
    replace: Annotated[bool, Query(description="Cancel an unfinished run that has another spec.")] = False,
) -> Submitted:
    """Start a run, or resume the unfinished one that has the same spec."""
    accepted = submission.submit(context.db, context.settings, spec, trusted=trusted, replace=replace)
    endpoint = get_endpoint(spec.name, context, url)
    run = views.progress(context.db, accepted.run_id)
    return Submitted(**dict(endpoint), run=run, resumed=accepted.resumed)


@router.get("")
def list_endpoints(context: Given, url: GatewayUrl) -> list[EndpointView]:
    with context.db.read() as session:
        endpoints = session.scalars(select(Endpoint).order_by(Endpoint.name)).all()
        return [_view(session, endpoint, url) for endpoint in endpoints]


@router.get("/{name}")
def get_endpoint(name: str, context: Given, url: GatewayUrl) -> EndpointView:
    with context.db.read() as session:
        return _view(session, _find(session, name), url)


@router.get("/{name}/runs")
def list_runs(name: str, context: Given) -> list[Progress]:
    """The newest first."""
    with context.db.read() as session:
        _find(session, name)
        ids = session.scalars(
            select(Run.id).where(Run.endpoint == name).order_by(Run.created_at.desc())
        ).all()
    return [views.progress(context.db, run_id) for run_id in ids]


def _find(session: Session, name: str) -> Endpoint:
    if (endpoint := session.get(Endpoint, name)) is None:
        raise HTTPException(404, f"There is no endpoint {name!r}.")
    return endpoint


def _view(session: Session, endpoint: Endpoint, url: str) -> EndpointView:
    live = session.scalars(
        select(Deployment)
        .where(Deployment.endpoint == endpoint.name, Deployment.state == "live")
        .order_by(Deployment.created_at.desc())
    ).first()
    return EndpointView(
        name=endpoint.name,
        url=url,
        spec=TuneSpec.model_validate(endpoint.spec),
        deployment=LiveDeployment.model_validate(live, from_attributes=True) if live else None,
    )
