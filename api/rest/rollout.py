"""Changing what serves an endpoint, and exporting it."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from fastapi.responses import PlainTextResponse

from api.patches import PatchedFile, PatchPlan, PatchRequest, evidence_of, patched_file
from api.rest.context import Asker, Given
from api.rest.endpoints import Named, deployment_view
from api.schemas import EXPORTED_HEADER, RUN_HEADER, DeploymentView, Promotion, Reason
from deployer.deployments import CONFIGURATION
from deployer.exports import Export, Format, corpus_reminders
from deployer.manifests.origin import IMAGE_PATTERN
from deployer.manifests.surroundings import Surroundings
from deployer.recipe import RECIPE
from search_space.common.errors import BadInputError, NotFoundError
from search_space.engines import get_engine
from store.tables import Deployment
from tuner.endpoints import rollout, winners
from tuner.endpoints.patches import baseline_spec, patch_for
from tuner.endpoints.reports import report_of

router = APIRouter(prefix="/endpoints/{name}", tags=["rollout"])


@router.post("/promote", status_code=202)
def promote(endpoint: Named, context: Given, caller: Asker, body: Promotion | None = None) -> DeploymentView:
    """Approve the winner that waits. It takes over once its canary has passed."""
    body = body or Promotion()
    new = winners.promote(
        context.db, endpoint.name, actor=caller.actor, reason=body.reason, run_id=body.run, adopt=False
    )
    return deployment_view(new)


@router.post("/adopt")
def adopt(endpoint: Named, context: Given, caller: Asker, body: Promotion | None = None) -> DeploymentView:
    """Record that you now serve the recommendation yourself. The next run measures against it."""
    body = body or Promotion()
    new = winners.promote(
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
    response: Response,
    format: Format | Literal["patch"] = "command",
    image: Annotated[str | None, Query(pattern=IMAGE_PATTERN, description="The engine's image.")] = None,
    run: Annotated[str | None, Query(max_length=100, description="Export this run's result.")] = None,
    serving: Annotated[bool, Query(description="Export what serves, even if a winner waits.")] = False,
) -> str:
    """The winner that waits, else what serves. Two headers name its run, and say which of these it is."""
    if format == "patch":
        raise BadInputError("a manifest is not stored, as it may hold secrets; POST its text to ./patch")
    if serving and run:
        raise BadInputError("ask for `serving` or for a `run`, not for both")
    row, kind = winners.export(context.db, endpoint.name, run, serving=serving)
    response.headers.update({RUN_HEADER: row.run_id, EXPORTED_HEADER: kind})
    deployed, recipe = CONFIGURATION.of(row), RECIPE.readable(row)
    with context.db.read() as session:
        origin = baseline_spec(session, row).origin
    return Export(
        endpoint.name,
        get_engine(deployed.serving.engine).name,
        deployed.version,
        deployed.servers,
        deployed.cards,
        deployed.accelerator,
        image,
        deployed.command,
        deployed.left_out,
        recipe.models,
        origin if deployed.command else None,
    ).render(format)


@router.get("/patch")
def get_patch(
    endpoint: Named,
    context: Given,
    run: Annotated[str | None, Query(max_length=100, description="Patch for this run's result.")] = None,
) -> PatchPlan:
    """The flags that a manifest has to change, and the evidence. The command line applies them itself."""
    row, kind = winners.export(context.db, endpoint.name, run)
    with context.db.read() as session:
        patch = patch_for(session, row)
    report, deployed = report_of(context.db, row.run_id), CONFIGURATION.of(row)
    # What serves after a rollback is the incumbent of its run.
    was_proved = report.winner is not None and report.winner.knobs == deployed.serving.knobs
    return PatchPlan(
        run=row.run_id,
        exported=kind,
        origin=patch.spec.origin,
        manifest_path=patch.spec.manifest_path,
        changes=patch.changes,
        command=list(patch.words),
        evidence=evidence_of(report, is_winner=was_proved and report.outcome in ("promoted", "recommended")),
        reminders=corpus_reminders(endpoint.name, deployed.servers),
    )


@router.post("/patch")
def patch_manifest(endpoint: Named, context: Given, body: PatchRequest) -> PatchedFile:
    """The manifest with only the winning flags changed, and a summary for a pull request."""
    return patched_file(get_patch(endpoint, context, body.run), body.manifest, body.workload, Surroundings())
