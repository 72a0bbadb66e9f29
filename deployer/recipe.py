"""All that is needed to start a candidate's engine on any machine."""

from collections.abc import Callable
from dataclasses import dataclass, field

from pydantic import BaseModel, ConfigDict

from deployer.installs import ensure_llama_server
from deployer.models import PinnedModel, prepare_model
from search_space.candidate import Candidate
from search_space.engines import get_engine
from search_space.engines.base import Placement, Target
from search_space.hardware import detect_device
from store.settings import Settings


@dataclass(frozen=True)
class Launch:
    command: list[str]
    ready_path: str
    env: dict[str, str] = field(default_factory=dict)


class Recipe(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    model: PinnedModel
    draft_model: PinnedModel | None = None
    context: int
    candidate: Candidate

    def launch(self, settings: Settings, *, port: int, report: Callable[[str], None]) -> Launch:
        """Installs, downloads and quantizes whatever the cache lacks."""
        engine = get_engine(self.candidate.engine)
        build = ensure_llama_server(settings, report)
        files = prepare_model(self.model, settings, build, report)
        draft = prepare_model(self.draft_model, settings, build, report) if self.draft_model else None
        target = Target(
            build=build,
            model=files.facts,
            device=detect_device(build.accelerator),
            context=self.context,
            draft=draft.facts if draft else None,
        )
        placement = Placement(
            weights=files.weights(
                str(self.candidate.knobs.get("weights", files.facts.stock_weights)), report
            ),
            draft_weights=draft.weights(draft.facts.stock_weights, report) if draft else None,
            name=self.name,
            port=port,
        )
        return Launch(engine.command(self.candidate, target, placement), engine.ready_path)
