"""Which of this machine's builds compete in a run, and which gives stock."""

from dataclasses import dataclass, field

from deployer.installs import installed_names
from deployer.models import ModelFiles, same_tokenizer
from deployer.models.calibration import Calibration, with_static_fp8
from deployer.recipe import Models, Recipe, Resolved
from search_space.candidate import Candidate
from search_space.common.errors import BadInputError, SetupError
from search_space.common.progress import Say
from search_space.engines import ENGINES, by_preference, get_engine
from search_space.engines.base import Target
from search_space.hardware import detect_device
from store.settings import Settings
from tuner.schemas.spec import TuneSpec
from tuner.search.baseline_command import Readings
from tuner.search.group_size import GroupChooser

_PADDING_TOKENS = 1024


def builds_to_try(spec: TuneSpec, models: Models, commands: Readings, settings: Settings) -> list[str]:
    """In the order in which they may give stock, which must be the baseline's engine."""
    names, owners, accelerator = spec.engines, list(commands or ENGINES), detect_device().accelerator

    def loads_it(name: str) -> bool:
        return get_engine(name).loads_gguf or not models.model.stock.is_gguf

    if not names:
        names = list(filter(loads_it, by_preference(installed_names(settings), accelerator)))
    if not any(get_engine(name).name in owners for name in names):
        # The best for a GPU is too large to install unasked, so there the run says how to get it.
        names.insert(0, by_preference(list(filter(loads_it, owners)) or owners, accelerator)[0])
    return sorted(names, key=lambda name: get_engine(name).name not in owners)


@dataclass
class Contenders:
    settings: Settings
    report: Say
    recipe: Recipe
    """Stock's, once a build has been admitted."""
    commands: Readings
    chooser: GroupChooser = field(default_factory=GroupChooser)
    targets: list[Target] = field(default_factory=list)
    left_out: dict[str, Exception] = field(default_factory=dict)

    def consider(self, name: str) -> None:
        engine, command = get_engine(name), self.recipe.command
        if self.commands and not self.targets and (command := self.commands.get(engine.name)) is None:
            return  # The team's command could not be measured, and nothing can be proved against it.
        plain = Candidate(engine=engine.name, label=name.partition("@")[2])
        context = self.recipe.context or (command.context if command else None)
        recipe = self.recipe.model_copy(update={"candidate": plain, "command": command, "context": context})
        try:
            target = self._admitted(recipe)
        except (BadInputError, SetupError) as error:
            self.left_out[name] = error
            return
        if not self.targets:
            self.recipe = recipe.model_copy(
                update={"context": target.context, "candidate": engine.stock(target)}
            )
        self.targets.append(target)

    def offer(self, calibration: Calibration) -> None:
        """Adds the weights that have these scales to those that the builds may choose from."""
        self.recipe = self.recipe.model_copy(update={"calibration": calibration})
        self.targets = [
            target
            if get_engine(target.build.engine).loads_gguf
            else target.model_copy(update={"model": with_static_fp8(target.model)})
            for target in self.targets
        ]

    def _admitted(self, recipe: Recipe) -> Target:
        found = recipe.resolve(
            self.settings, self.report, self.targets[0].device.gpu_ids if self.targets else ()
        )
        target, engine = found.target, get_engine(recipe.candidate.engine)
        if not self.targets:
            target = target.model_copy(update={"device": self.chooser.choose(recipe.candidate, target)})
        if self.targets and target.device.id != (device := self.targets[0].device).id:
            raise BadInputError(f"it would run on {target.device.name}, and stock on {device.name}")
        if refusal := engine.refusal(target):
            raise BadInputError(refusal)
        stock = engine.stock(target)
        if conflict := engine.conflict(stock, target):
            raise BadInputError(conflict)
        if shortage := engine.misfit(stock, target):  # It is never said of the team's command.
            raise BadInputError(
                f"the model does not fit on {target.device.name}: {shortage}; pass a smaller --context"
            )
        if recipe.models.draft and not _can_draft(found):
            raise BadInputError(
                f"{recipe.models.draft.label} cannot draft for this model: their tokenizers differ"
            )
        for format in engine.space(target)["weights"].values if not engine.loads_gguf else ():
            found.files.weights(str(format), self.report)  # Downloads are not to use up the budget.
        return target


def _can_draft(found: Resolved) -> bool:
    files, draft = found.files, found.draft
    if isinstance(files, ModelFiles) and isinstance(draft, ModelFiles):
        return same_tokenizer(files, draft)
    return draft is None or abs(draft.facts.vocabulary - files.facts.vocabulary) <= _PADDING_TOKENS
