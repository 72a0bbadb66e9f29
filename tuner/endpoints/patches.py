"""What a team's manifest has to be told, to run a configuration."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from deployer.deployments import CONFIGURATION, Deployed
from deployer.hub_names import cached_paths, with_hub_names
from deployer.manifests.changes import Changes, changes_to
from deployer.recipe import RECIPE
from search_space.common.errors import ConflictError
from search_space.engines import get_engine
from search_space.engines.base import Server
from search_space.engines.command_line import CommandLine
from store.tables import Deployment, Run
from tuner.endpoints.rollout import served
from tuner.schemas.run_state import RUN_SPEC
from tuner.schemas.spec import TuneSpec

_OTHER_FORMATS = "a patch cannot say that; export it as a command"


@dataclass(frozen=True)
class Patch:
    changes: Changes
    words: Sequence[str]
    """The whole command that was measured."""
    spec: TuneSpec
    """That named the baseline, and so its manifest."""


def patch_for(session: Session, row: Deployment) -> Patch:
    """It holds whichever of the endpoint's configurations the file has now, the first or a later one."""
    deployed, spec = CONFIGURATION.of(row), baseline_spec(session, row)
    command, engine = deployed.command, get_engine(deployed.serving.engine)
    if command is None:
        raise ConflictError(f"run {row.run_id} began with no command of yours; tune with --from FILE")
    _require_one_plain_server(deployed, command.engine)
    server = _portable(row)
    earlier = [
        _portable(old)
        for old in served(session, row.endpoint)
        if (was := CONFIGURATION.readable(old)).command == command
        and get_engine(was.serving.engine) is engine
        and len(was.servers) == 1
    ]
    commands = [(command.words, command.variables), *((old.command, old.env) for old in earlier)]
    changes = changes_to(engine.name, server.command, server.env, commands)
    written = [word for words in changes.flags.values() for word in words or ()]
    paths = cached_paths(written, RECIPE.of(row))
    if paths and (spec.origin is None or spec.origin.is_contained):
        raise ConflictError(f"it loads {paths[0]}, which only its worker has, and {_OTHER_FORMATS}")
    counts = [
        engine.cards_of(CommandLine(engine.grammar, words, variables, command.config))
        for words, variables in ((server.command, server.env), *commands)
    ]
    cards = counts[0] if len(set(counts)) > 1 else None
    return Patch(changes.model_copy(update={"cards": cards}), server.command, spec)


def baseline_spec(session: Session, row: Deployment) -> TuneSpec:
    """A run without a baseline goes on from that of an earlier one."""
    with_baseline = select(Run).where(
        Run.endpoint == row.endpoint,
        Run.id <= row.run_id,
        RUN_SPEC.field("baseline").as_string().is_not(None),
    )
    run = session.scalar(with_baseline.order_by(Run.id.desc()).limit(1))
    return RUN_SPEC.readable(run or session.get_one(Run, row.run_id))


def _require_one_plain_server(deployed: Deployed, engine: str) -> None:
    if get_engine(deployed.serving.engine).name != engine:
        raise ConflictError(
            f"it runs on {deployed.serving.engine} in place of {engine}, and {_OTHER_FORMATS}"
        )
    if len(deployed.servers) != 1:
        raise ConflictError(f"it is several servers behind a router, and {_OTHER_FORMATS}")
    if deployed.servers[0].files:
        raise ConflictError(f"it needs files of settings or kernels written, and {_OTHER_FORMATS}")


def _portable(row: Deployment) -> Server:
    deployed = CONFIGURATION.of(row)
    engine = get_engine(deployed.serving.engine)
    return with_hub_names(engine, deployed.servers[0], RECIPE.of(row).models, deployed.command)
