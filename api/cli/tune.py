"""`trimtab tune`: its options."""

from pathlib import Path
from typing import Annotated, Any

import typer

from api.cli.terminal import JsonFlag


def _option(metavar: str, description: str) -> Any:
    return typer.Option(metavar=metavar, help=description, show_default=False)


# An option that is left out is None here, so that the defaults live in TuneSpec alone.
def tune(
    context: typer.Context,
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A Hugging Face name (repo:Q8_0 picks a GGUF), a folder or a GGUF file."
        ),
    ],
    traffic: Annotated[
        list[str] | None,
        _option(
            "FILE...",
            "Files, a folder, or a preset: coding-agent, chat, rag or batch. Else one person chats.",
        ),
    ] = None,
    slo: Annotated[
        list[str] | None,
        _option(
            "TERM=LIMIT", "As in ttft_p95=2s; may be repeated. 8x is eight times stock's unloaded latency."
        ),
    ] = None,
    name: Annotated[str | None, _option("TEXT", "The endpoint's name. By default the model's.")] = None,
    objective: Annotated[str | None, _option("TEXT", "throughput (the default), latency or cost.")] = None,
    engine: Annotated[str | None, _option("NAME", "The engine to tune.")] = None,
    budget: Annotated[str | None, _option("TIME", "Time for measuring; 30m by default.")] = None,
    baseline: Annotated[str | None, _option("'FLAGS'", "The engine flags that you run today.")] = None,
    serve: Annotated[
        bool, typer.Option("--serve", help="Stay in the foreground afterwards, serving.")
    ] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Cancel this name's unfinished run if its options differ.")
    ] = False,
    traffic_format: Annotated[
        str | None,
        typer.Option("--format", metavar="NAME", help="The traffic's format, if not the detected one."),
    ] = None,
    traffic_model: Annotated[
        str | None, _option("NAME", "Keep only the requests made to this model.")
    ] = None,
    shrink: Annotated[int | None, _option("N", "Divide the lengths of traffic without text by this.")] = None,
    text: Annotated[
        Path | None, _option("FILE", "Real text for the prompts of traffic that has none.")
    ] = None,
    prefix_hit_ratio: Annotated[
        float | None, _option("SHARE", "Prompt tokens that repeat a prefix, if the traffic does not show it.")
    ] = None,
    max_wait: Annotated[
        str | None, _option("TIME", "The cap on waits between turns; 10s by default.")
    ] = None,
    draft_model: Annotated[str | None, _option("MODEL", "A small model to try for speculation.")] = None,
    context_length: Annotated[
        int | None, typer.Option("--context", metavar="TOKENS", help="The context length that requests need.")
    ] = None,
    window: Annotated[
        str | None, _option("TIME", "The length of a replay. By default from the budget.")
    ] = None,
    max_trials: Annotated[int | None, _option("N", "End the search after this many trials.")] = None,
    pairs: Annotated[int | None, _option("N", "Pairs of launches in the confirmation; 5 by default.")] = None,
    min_gain: Annotated[float | None, _option("SHARE", "The least gain to promote; 0.03 by default.")] = None,
    max_tail_growth: Annotated[
        float | None, _option("SHARE", "How much worse a tail outside the SLO may get; 0.25 by default.")
    ] = None,
    max_kl: Annotated[float | None, _option("NATS", "The fidelity gate's mean KL; 0.01 by default.")] = None,
    min_agreement: Annotated[
        float | None, _option("SHARE", "The fidelity gate's top-1 agreement; 0.95 by default.")
    ] = None,
    seed: Annotated[int | None, _option("N", "Seeds the search and the replays; 0 by default.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Tune a model for its traffic and SLO, and serve the winner."""
    from api.cli.order import Order, make_spec
    from api.cli.tuning import carry_out

    if context.args and not traffic:
        context.fail(f"Got unexpected extra argument ({context.args[0]})")
    spec = make_spec(
        model,
        slo or [],
        name=name,
        draft_model=draft_model,
        objective=objective,
        engine=engine,
        budget=budget,
        baseline=baseline,
        context=context_length,
        shrink=shrink,
        prefix_hit_ratio=prefix_hit_ratio,
        max_wait=max_wait,
        window=window,
        max_trials=max_trials,
        pairs=pairs,
        min_gain=min_gain,
        max_tail_growth=max_tail_growth,
        max_kl=max_kl,
        min_agreement=min_agreement,
        seed=seed,
    )
    # A shell spreads `--traffic *.jsonl` over one value and further arguments.
    sources = [Path(source) for source in (*(traffic or []), *context.args)]
    order = Order(spec, sources, traffic_format, traffic_model, text, replace)
    carry_out(order, serve=serve, as_json=as_json)
