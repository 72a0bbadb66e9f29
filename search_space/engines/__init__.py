"""One adapter an engine."""

from search_space.engines.base import Engine, Signal
from search_space.engines.llama_server import LlamaServer
from search_space.errors import BadInputError

ENGINES: dict[str, Engine] = {engine.name: engine for engine in (LlamaServer(),)}

METRIC_NAMES: dict[str, Signal] = {
    **LlamaServer.metric_names,
    "vllm:num_requests_waiting": "queued",
    "vllm:num_requests_running": "running",
    "vllm:num_preemptions_total": "preemptions",
    "vllm:spec_decode_num_draft_tokens_total": "drafted",
    "vllm:spec_decode_num_accepted_tokens_total": "accepted",
    "sglang:num_queue_reqs": "queued",
    "sglang:num_running_reqs": "running",
    "sglang:num_retracted_requests_total": "preemptions",
}
"""For a server of unknown make."""


def get_engine(name: str | None) -> Engine:
    if name is None:
        return ENGINES[LlamaServer.name]
    if name not in ENGINES:
        raise BadInputError(f"unknown engine {name!r}; choose from {', '.join(ENGINES)}")
    return ENGINES[name]
