"""All that is needed to start a candidate's engine on any machine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from deployer.installs import Installed, get_build
from deployer.installs.cpu_kernels import ensure_variant
from deployer.launch import Launch, engine_key, launch_of
from deployer.models import ModelFiles, PinnedModel, prepare_model
from deployer.models.calibration import Calibration
from deployer.models.checkpoint_files import CheckpointFiles, checkpoint_facts, fetch
from deployer.processes import free_port
from deployer.retention import mark_used
from search_space.candidate import Candidate
from search_space.command import Command
from search_space.common.progress import Say
from search_space.engines import get_engine
from search_space.engines.base import Placement, Target
from search_space.features import Features
from search_space.hardware import detect_device
from search_space.kernels.offer import Kernels
from search_space.model import FP8_STATIC
from search_space.overrides import Overrides
from store.json_columns import JsonColumn
from store.settings import Settings
from store.tables import Deployment

Files = ModelFiles | CheckpointFiles


class Models(BaseModel, frozen=True):
    model: PinnedModel
    draft: PinnedModel | None = None
    checkpoints: tuple[PinnedModel, ...] = ()
    """The model in other formats."""
    adapters: dict[str, PinnedModel] = {}

    @property
    def all(self) -> list[PinnedModel]:
        return [self.model, *filter(None, [self.draft]), *self.checkpoints, *self.adapters.values()]

    def folders(self, cache: Path) -> list[Path]:
        return [pin.folder(cache) for pin in self.all]

    def offers_all_of(self, earlier: "Models") -> bool:
        """The same model, with the draft and the checkpoints that a configuration of it may use."""
        drafts = earlier.draft is None or (self.draft is not None and self.draft.has_files_of(earlier.draft))
        checkpoints = all(
            any(new.has_files_of(old) for new in self.checkpoints) for old in earlier.checkpoints
        )
        return self.model.has_files_of(earlier.model) and drafts and checkpoints

    def has_adapters_of(self, earlier: "Models") -> bool:
        return self.adapters.keys() == earlier.adapters.keys() and all(
            adapter.has_files_of(earlier.adapters[name]) for name, adapter in self.adapters.items()
        )

    def keeping(self, known: Sequence[PinnedModel]) -> "Models":
        """With the first known pin in place of each that has its files, so nothing is fetched anew."""

        def kept(pin: PinnedModel) -> PinnedModel:
            return next((old for old in known if pin.has_files_of(old)), pin)

        return Models(
            model=kept(self.model),
            draft=self.draft and kept(self.draft),
            checkpoints=tuple(map(kept, self.checkpoints)),
            adapters={name: kept(adapter) for name, adapter in self.adapters.items()},
        )


@dataclass(frozen=True)
class Resolved:
    """What a recipe comes to on this machine."""

    installed: Installed
    files: Files
    draft: Files | None
    target: Target


class Recipe(BaseModel, frozen=True):
    name: str
    models: Models
    context: int | None
    """None for the model's own."""
    candidate: Candidate
    command: Command | None = None
    """The team's, of which the candidate is an edit."""
    features: Features = Features()
    overrides: Overrides = {}
    kernels: Kernels = Kernels()
    calibration: Calibration | None = None

    def serving(self, candidate: Candidate) -> "Recipe":
        """Without what it does not use, so that equal configurations have equal recipes."""
        used = {
            "kernels": self.kernels.used_by(candidate.knobs),
            "calibration": self.calibration if candidate.knobs.get("weights") == FP8_STATIC else None,
        }
        return self.model_copy(update={"candidate": candidate} | used)

    def folders(self, cache: Path) -> list[Path]:
        """Those that hold its weights."""
        calibrated = [self.calibration.folder(cache)] if self.calibration else []
        return [*self.models.folders(cache), *calibrated]

    def resolve(self, settings: Settings, report: Say, gpu_ids: Sequence[str] = ()) -> Resolved:
        """On the GPUs with these ids, or else on all."""
        installed = get_build(self.candidate.build, settings, report)
        build, models, cache = installed.build, self.models, settings.cache
        files: Files
        draft: Files | None
        contained = bool(installed.entry.launcher)
        if get_engine(build.engine).loads_gguf:
            files = prepare_model(models.model, settings, build, report, contained=contained)
            whole = models.draft if models.draft and _is_whole_model(models.draft, settings, report) else None
            draft = prepare_model(whole, settings, build, report, contained=contained) if whole else None
        else:
            files = CheckpointFiles(
                models.model,
                models.checkpoints,
                cache,
                report,
                contained=contained,
                calibration=self.calibration,
            )
            loadable = models.draft if models.draft and not models.draft.stock.is_gguf else None
            draft = CheckpointFiles(loadable, (), cache, report, contained=contained) if loadable else None
        target = Target(
            build=build,
            model=files.facts,
            device=detect_device(build.accelerator, gpu_ids),
            context=self.context or files.facts.context_length,
            draft=draft.facts if draft else None,
            features=self.features,
            overrides=self.overrides,
            kernels=self.kernels,
            fixed_flags=(*installed.entry.flags, *self.candidate.fixed_flags),
            command=self.command,
        )
        mark_used(self.folders(cache))
        return Resolved(installed, files, draft, target)

    def weights(self, settings: Settings, report: Say) -> Path:
        """The file or folder that its candidate loads."""
        found = self.resolve(settings, report)
        values = get_engine(self.candidate.engine).space(found.target).complete(self.candidate.knobs)
        return found.files.weights(str(values["weights"]), report)

    def launch(
        self,
        settings: Settings,
        *,
        port: int,
        report: Say,
        gpu_ids: Sequence[str] = (),
        to_show: bool = False,
    ) -> Launch:
        """Downloads and quantizes whatever the cache lacks. One `to_show` has the same ports every time."""
        found, engine = self.resolve(settings, report, gpu_ids), get_engine(self.candidate.engine)
        files, draft, target = found.files, found.draft, found.target
        values = engine.space(target).complete(self.candidate.knobs)
        variant = values.get("cpu_kernels")
        placement = Placement(
            weights=files.weights(str(values["weights"]), report),
            program=ensure_variant(target.build, str(variant), settings.cache, report) if variant else None,
            draft_weights=draft.weights(draft.facts.stock_weights, report) if draft else None,
            name=self.name,
            port=port,
            adapters={
                name: fetch(adapter, settings.cache, report, contained=bool(found.installed.entry.launcher))
                for name, adapter in self.models.adapters.items()
            },
            projector=files.projector(report)
            if self.features.needs_vision and isinstance(files, ModelFiles)
            else None,
            settings_folder=settings.cache / "engines",
            spare_ports=iter(range(port + 1, 2**16)) if to_show else _free_ports(port),
            to_show=to_show,
        )
        servers = engine.servers(self.candidate, target, placement)
        return launch_of(
            engine,
            servers,
            found.installed.entry,
            port=port,
            cache=settings.cache,
            key=engine_key(settings, self.name),
            gpu_ids=target.device.gpu_ids,
        )


RECIPE = JsonColumn(Deployment, "recipe", Recipe, name="", context=None, candidate=Candidate(engine=""))


def has_same_recipe(one: Deployment, other: Deployment) -> bool:
    """One that an earlier version stored lacks the newer fields, so they are compared as they are read."""
    try:
        return RECIPE.of(one) == RECIPE.of(other)
    except ValidationError:
        return one.recipe == other.recipe


def _is_whole_model(draft: PinnedModel, settings: Settings, report: Say) -> bool:
    return draft.stock.is_gguf or checkpoint_facts(draft, settings.cache, report).draft_head is None


def _free_ports(taken: int) -> Iterator[int]:
    given = {taken}
    while True:
        if (port := free_port()) not in given:
            given.add(port)
            yield port
