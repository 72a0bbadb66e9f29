"""Changing what serves an endpoint, and exporting it."""

from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import PlainTextResponse

from api.rest.context import Asker, Given
from api.rest.endpoints import Named, deployment_view
from api.schemas import DeploymentView, Promotion, Reason
from deployer.exports import Export, Format
from search_space.engines import get_engine
from store.tables import Deployment
from tuner import rollout
from tuner.errors import ConflictError, NotFoundError

router = APIRouter(prefix="/endpoints/{name}", tags=["rollout"])


@router.post("/promote", status_code=202)
def promote(endpoint: Named, context: Given, caller: Asker, body: Promotion | None = None) -> DeploymentView:
    """Approve the latest run's recommendation. It takes over once its canary has passed."""
    body = body or Promotion()
    new = rollout.promote(
        context.db, endpoint.name, actor=caller.actor, reason=body.reason, run_id=body.run, adopt=False
    )
    return deployment_view(new)


@router.post("/adopt")
def adopt(endpoint: Named, context: Given, caller: Asker, body: Promotion | None = None) -> DeploymentView:
    """Record that you now serve the recommendation yourself. The next run measures against it."""
    body = body or Promotion()
    new = rollout.promote(
        context.db, endpoint.name, actor=caller.actor, reason=body.reason, run_id=body.run, adopt=True
    )
    return deployment_view(new)


@router.post("/rollback", status_code=202)
def roll_back(endpoint: Named, context: Given, caller: Asker, body: Reason | None = None) -> DeploymentView:
    """End a canary, or go back to what served before. Answers with what is to serve."""
    return deployment_view(
        rollout.roll_back(context.db, endpoint.name, actor=caller.actor, reason=(body or Reason()).reason)
    )


@router.get("/deployments/{deployment_id}")
def get_deployment(endpoint: Named, deployment_id: str, context: Given) -> DeploymentView:
    """To follow a promotion or a rollback."""
    with context.db.read() as session:
        if (row := session.get(Deployment, deployment_id)) is None or row.endpoint != endpoint.name:
            raise NotFoundError(f"{endpoint.name} has no deployment {deployment_id!r}.")
    return deployment_view(row)


@router.get("/export", response_class=PlainTextResponse)
def export(
    endpoint: Named,
    context: Given,
    format: Format = "command",
    image: Annotated[
        str | None, Query(pattern=r"^[A-Za-z0-9][A-Za-z0-9._/:@-]{0,299}$", description="The engine's image.")
    ] = None,
) -> str:
    """The recommendation if one waits, else what serves."""
    with context.db.read() as session:
        if (row := rollout.to_export(session, endpoint.name)) is None:
            raise ConflictError(f"{endpoint.name} has nothing to export until a run has finished")
    own = rollout.Deployed.model_validate(row.configuration)
    engine = get_engine(own.serving.engine).name
    return Export(endpoint.name, engine, own.version, own.servers, own.cards, own.accelerator, image).render(
        format
    )
