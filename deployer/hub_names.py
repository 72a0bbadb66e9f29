"""A server's command with the hub's names for the models that its worker had in a cache."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from deployer.models import PinnedModel
from deployer.recipe import Models, Recipe
from search_space.command import Command
from search_space.engines.base import Engine, Server
from search_space.engines.command_line import CommandLine
from search_space.engines.translation import line_in

_SPECULATION = "--speculative-config"
_DRAFT_REVISION = "--speculative-draft-model-revision"


def with_hub_names(engine: Engine, server: Server, models: Models, command: Command | None) -> Server:
    """A file that Trimtab converted or quantized is on no hub, and keeps its path."""
    line = _line(engine, server)
    on_hub = [pin for pin in models.all if not pin.is_local]
    if engine.loads_gguf:
        _name_ggufs(line, on_hub)
    else:
        _name_checkpoints(engine, line, on_hub, command)
    return replace(server, command=[server.command[0], *line.words[1:]], env=line.variables)


def at_revision(engine: Engine, server: Server, model: PinnedModel, *, in_place_of_path: bool) -> Server:
    """So that it serves the files that were measured, wherever the branch moves."""
    line = _line(engine, server)
    named = engine.model_of(line)
    if model.is_local or not engine.grammar.revision or not named:
        return server
    if in_place_of_path:
        if engine.grammar.served_names and not line.find(*engine.grammar.served_names):
            line.set(engine.grammar.served_names[0], named)
        _name_model(line, model.location)
    if engine.model_of(line) == model.location:
        line.set(engine.grammar.revision[0], model.revision)
    return replace(server, command=[server.command[0], *line.words[1:]])


def cached_paths(words: Sequence[str], recipe: Recipe) -> list[str]:
    """Those that still lead into a worker's cache."""
    patterns = list(map(_cached, recipe.models.all))
    if recipe.calibration:
        patterns.append(_within(recipe.calibration.folder(Path()).name))
    return [found[0] for pattern in patterns for word in words for found in re.finditer(pattern, word)]


def _line(engine: Engine, server: Server) -> CommandLine:
    return line_in(engine, replace(server, files={}))


def _cached(pin: PinnedModel) -> str:
    """In Trimtab's cache, or in Hugging Face's."""
    return _within(pin.folder(Path()).name, f"snapshots/{pin.revision}")


def _within(*folders: str) -> str:
    return rf"""/[^"=]*?(?:{"|".join(map(re.escape, folders))})[^"]*"""


def _name_checkpoints(
    engine: Engine, line: CommandLine, pins: Sequence[PinnedModel], command: Command | None
) -> None:
    grammar = engine.grammar
    for pin in pins:
        if re.fullmatch(_cached(pin), engine.model_of(line) or ""):
            # As the team names theirs, so that a patch changes one word.
            if command and command.engine == engine.name and not engine.line_of(command).bare_words:
                line.bare_words = []
            _name_model(line, pin.location)
            line.set(grammar.revision[0], pin.revision)
        for argument in list(line.arguments):
            values = [re.sub(_cached(pin), pin.location, value) for value in argument.values]
            was_cached, argument.values = values != argument.values, values
            if was_cached and argument.flag == _SPECULATION:
                line.put(_SPECULATION, "revision", pin.revision)
            elif was_cached and argument.flag in grammar.draft:
                line.set(_DRAFT_REVISION, pin.revision)


def _name_model(line: CommandLine, name: str) -> None:
    if line.bare_words or not line.grammar.model:
        line.bare_words = [name]
    else:
        line.set(line.grammar.model[0], name)


def _name_ggufs(line: CommandLine, pins: Sequence[PinnedModel]) -> None:
    """llama-server takes a repository and a file, and no revision."""
    path = line.value(*line.grammar.model) or ""
    for pin in pins:
        names = [weights.files[0].name for weights in (pin.stock, *pin.ready) if weights.is_gguf]
        name = next((name for name in names if path.endswith(f"/{name}")), None)
        if name and re.fullmatch(_cached(pin), path) and "/made-" not in path:
            line.remove(*line.grammar.model)
            line.set("--hf-repo", pin.location)
            line.set("--hf-file", name)
