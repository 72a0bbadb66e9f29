"""`trimtab tune`: its options."""

from pathlib import Path
from typing import Annotated

import typer

from api.cli import options
from api.cli.options import option
from api.cli.terminal import JsonFlag


def tune(
    context: typer.Context,
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A Hugging Face name (repo:Q8_0 picks a GGUF), a folder or a GGUF file."
        ),
    ],
    traffic: Annotated[
        list[str] | None, option("FILE...", f"{options.TRAFFIC_HELP} Else one person chats.")
    ] = None,
    slo: options.SloTerms = None,
    name: Annotated[str | None, option("TEXT", "The endpoint's name. By default the model's.")] = None,
    objective: Annotated[str | None, option("TEXT", "throughput (the default), latency or cost.")] = None,
    engine: options.Engines = None,
    budget: Annotated[str | None, option("TIME", "Time for measuring; 30m by default.")] = None,
    baseline: Annotated[str | None, option("'FLAGS'", "The engine flags that you run today.")] = None,
    serve: Annotated[
        bool, typer.Option("--serve", help="Stay in the foreground afterwards, serving.")
    ] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Cancel this name's unfinished run if its options differ.")
    ] = False,
    policy: Annotated[str | None, option("TEXT", "automatic (the default), approval or recommend.")] = None,
    hardware: Annotated[
        str | None, option("NAME", "The kind of worker, as `trimtab workers` names it.")
    ] = None,
    webhooks: Annotated[
        list[str] | None, option("URL", "Told of what happens; may be repeated.", "--webhook")
    ] = None,
    fallback_url: Annotated[str | None, option("URL", "A server that answers while no engine runs.")] = None,
    store_text: Annotated[
        bool, typer.Option(help="Without it, only lengths, times and sharing are sent.")
    ] = True,
    traffic_format: options.TrafficFormat = None,
    traffic_model: options.TrafficModel = None,
    shrink: options.Shrink = None,
    text: options.Text = None,
    prefix_hit_ratio: options.PrefixHitRatio = None,
    max_wait: options.MaxWait = None,
    space: options.SpaceFile = None,
    checkpoints: options.Checkpoints = None,
    draft_model: options.DraftModel = None,
    adapters: Annotated[
        list[str] | None, option("NAME=MODEL", "A LoRA adapter to serve; may be repeated.", "--adapter")
    ] = None,
    tool_parser: options.ToolParser = None,
    images: options.Images = None,
    context_length: options.Context = None,
    window: Annotated[
        str | None, option("TIME", "The length of a replay. By default from the budget.")
    ] = None,
    max_trials: Annotated[int | None, option("N", "End the search after this many trials.")] = None,
    pairs: Annotated[int | None, option("N", "Pairs of launches in the confirmation; 5 by default.")] = None,
    min_gain: Annotated[float | None, option("SHARE", "The least gain to promote; 0.03 by default.")] = None,
    max_tail_growth: Annotated[
        float | None, option("SHARE", "How much worse a tail outside the SLO may get; 0.25 by default.")
    ] = None,
    max_kl: Annotated[float | None, option("NATS", "The fidelity gate's mean KL; 0.01 by default.")] = None,
    min_agreement: Annotated[
        float | None, option("SHARE", "The fidelity gate's top-1 agreement; 0.95 by default.")
    ] = None,
    seed: options.Seed = None,
    as_json: JsonFlag = False,
) -> None:
    """Tune a model for its traffic and SLO, and serve the winner."""
    from api.cli.order import Order, make_spec, read_space
    from api.cli.tuning import carry_out

    if context.args and not traffic:
        context.fail(f"Got unexpected extra argument ({context.args[0]})")
    spec = make_spec(
        model,
        slo or [],
        name=name,
        draft_model=draft_model,
        objective=objective,
        engine=",".join(engine or []),
        space=space and read_space(space),
        checkpoints=checkpoints or [],
        adapters=adapters or [],
        tool_parser=tool_parser,
        images=images,
        policy=policy,
        hardware=hardware,
        webhooks=webhooks,
        fallback_url=fallback_url,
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
    order = Order(spec, sources, traffic_format, traffic_model, text, replace, store_text)
    carry_out(order, serve=serve, as_json=as_json)
