"""One adapter an engine."""

from search_space.engines.base import Engine
from search_space.engines.llama_server import LlamaServer
from search_space.errors import BadInputError

ENGINES: dict[str, Engine] = {engine.name: engine for engine in (LlamaServer(),)}


def get_engine(name: str | None) -> Engine:
    if name is None:
        return ENGINES[LlamaServer.name]
    if name not in ENGINES:
        raise BadInputError(f"unknown engine {name!r}; choose from {', '.join(ENGINES)}")
    return ENGINES[name]
