"""Options that several commands take. One that is left out is None, so that each default has one home."""

from pathlib import Path
from typing import Annotated, Any

import typer

TRAFFIC_HELP = "Files, a folder, a YAML shape, or a preset: coding-agent, chat, rag or batch."


def option(metavar: str, description: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=description, show_default=False)


SloTerms = Annotated[
    list[str] | None,
    option("TERM=LIMIT", "As in ttft_p95=2s; may be repeated. 8x is eight times the unloaded latency."),
]
TrafficFormat = Annotated[str | None, option("NAME", "The traffic's format, if not as detected.", "--format")]
TrafficModel = Annotated[str | None, option("NAME", "Keep only the requests made to this model.")]
Shrink = Annotated[int | None, option("N", "Divide the lengths of traffic without text by this.")]
Text = Annotated[Path | None, option("FILE", "Real text for the prompts of traffic that has none.")]
PrefixHitRatio = Annotated[
    float | None, option("SHARE", "Prompt tokens that repeat a prefix, if the traffic does not show it.")
]
MaxWait = Annotated[str | None, option("TIME", "The cap on waits between turns; 10s by default.")]
Seed = Annotated[int | None, option("N", "Seeds every random choice; 0 by default.")]
Engines = Annotated[
    list[str] | None,
    option("NAME", "vllm, sglang, tensorrt-llm or llama-server; may be repeated.", "--engine"),
]
SpaceFile = Annotated[Path | None, option("FILE", "YAML that fixes, excludes or widens knobs.")]
Checkpoints = Annotated[
    list[str] | None, option("MODEL", "The model in another format; may be repeated.", "--checkpoint")
]
DraftModel = Annotated[str | None, option("MODEL", "A small model or an EAGLE head, to try for speculation.")]
Context = Annotated[int | None, option("TOKENS", "The context length that requests need.", "--context")]
ToolParser = Annotated[str | None, option("NAME", "The format of tool calls, such as hermes or llama3.")]
Images = Annotated[int | None, option("N", "The most images in one prompt.")]
