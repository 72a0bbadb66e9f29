"""`trimtab tune`: its options."""

from typing import Annotated

import typer

from api.cli import options
from api.cli.options import option
from api.cli.terminal import JsonFlag
from profiler.traffic.options import column_mapping


def tune(
    context: typer.Context,
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODEL]",
            help="A Hugging Face name (repo:Q8_0 picks a GGUF), a folder or a GGUF. Else the baseline's.",
        ),
    ] = None,
    spec: options.SpecFile = None,
    dry_run: options.DryRun = False,
    baseline: options.Baseline = None,
    manifest: options.Manifest = None,
    workload: options.WorkloadName = None,
    namespace: options.Namespace = None,
    tries: Annotated[
        list[str] | None, option("'FLAGS'", "An idea of yours, to race first; may be repeated.", "--try")
    ] = None,
    traffic: Annotated[
        list[str] | None, option("FILE...", f"{options.TRAFFIC_HELP} Else one person chats.")
    ] = None,
    prometheus: Annotated[
        str | None, option("URL", "A Prometheus to watch your own server by; by default that of --traffic.")
    ] = None,
    slo: options.SloTerms = None,
    name: Annotated[str | None, option("TEXT", "The endpoint's name. By default the model's.")] = None,
    aliases: Annotated[
        list[str] | None, option("NAME", "A further name that clients send; may be repeated.", "--alias")
    ] = None,
    objective: Annotated[str | None, option("TEXT", "throughput (the default), latency or cost.")] = None,
    engine: options.Engines = None,
    budget: Annotated[
        str | None,
        option("TIME", "Time for measuring. By default `auto`: what ten trials and a decision need."),
    ] = None,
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
    gpus: options.Gpus = None,
    gpu_count: Annotated[
        int | None, option("N", "GPUs for each launch; by default as the baseline or the model needs.")
    ] = None,
    pods: Annotated[
        bool | None,
        typer.Option(help="Whether trials are clones of the pod of --from; by default if allowed."),
    ] = None,
    webhooks: Annotated[
        list[str] | None, option("URL", "Told of what happens; may be repeated.", "--webhook")
    ] = None,
    fallback_url: Annotated[str | None, option("URL", "A server that answers while no engine runs.")] = None,
    store_text: Annotated[
        bool | None, typer.Option(help="With --no-store-text, only lengths, times and sharing are sent.")
    ] = None,
    traffic_format: options.TrafficFormat = None,
    traffic_model: options.TrafficModel = None,
    columns: options.Columns = None,
    block_tokens: options.BlockTokens = None,
    time_unit: options.TimeUnit = None,
    date_order: options.DateOrder = None,
    subagent_clock: options.SubagentClock = None,
    shrink: options.Shrink = None,
    text: options.Text = None,
    prefix_hit_ratio: options.PrefixHitRatio = None,
    replay_mended: Annotated[
        bool | None, typer.Option(help="Also measure what mending the cache misses would gain.")
    ] = None,
    max_wait: options.MaxWait = None,
    space: options.SpaceFile = None,
    kernels: Annotated[
        bool | None, typer.Option(help="Tune the kernels first, outside the budget; off by default.")
    ] = None,
    calibrate: Annotated[
        bool | None,
        typer.Option(help="Also try FP8 weights that are calibrated on the traffic; off by default."),
    ] = None,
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
    sampler: Annotated[
        str | None, option("NAME", "What chooses the trials: surrogate (the default), tpe, nsga2 or random.")
    ] = None,
    first_guesses: Annotated[
        bool | None, typer.Option(help="Begin with the settings that often pay; on by default.")
    ] = None,
    pairs: Annotated[
        int | None, option("N", "Pairs in the confirmation; by default until it is clear.")
    ] = None,
    min_gain: Annotated[float | None, option("SHARE", "The least gain to promote; 0.03 by default.")] = None,
    max_tail_growth: Annotated[
        float | None, option("SHARE", "How much worse a tail outside the SLO may get; 0.25 by default.")
    ] = None,
    max_kl: options.MaxKl = None,
    min_agreement: options.MinAgreement = None,
    evaluation: options.Evaluation = None,
    quality: options.Quality = None,
    task_tolerance: options.TaskTolerance = None,
    record_text: Annotated[
        bool | None, typer.Option(help="Keep the text of live requests; off by default.")
    ] = None,
    max_in_flight: Annotated[int | None, option("N", "Requests that the gateway passes on at once.")] = None,
    max_queue: Annotated[int | None, option("N", "Requests that may wait; further ones get 429.")] = None,
    canary: Annotated[str | None, option("TIME", "How long a new engine is a canary; 5m by default.")] = None,
    schedule: Annotated[
        str | None, option("CRON", "When to tune again, or off; '0 2 * * *' if it goes on serving.")
    ] = None,
    time_zone: Annotated[
        str | None, option("ZONE", "Of the schedule and the maintenance; UTC by default.")
    ] = None,
    maintenance: Annotated[
        str | None, option("HOURS", "When the engine may be stopped to make room, as in 'sun 02:00-05:00'.")
    ] = None,
    retune: Annotated[
        bool | None, typer.Option(help="Let drift and other changes start a run; on by default.")
    ] = None,
    retune_budget: Annotated[str | None, option("TIME", "For runs that start by themselves.")] = None,
    drift_window: Annotated[
        str | None, option("TIME", "The traffic that is compared; 1d by default.")
    ] = None,
    cool_down: Annotated[str | None, option("TIME", "From a run until drift may start another; 6h.")] = None,
    seed: options.Seed = None,
    fail_on: options.FailOnOutcome = None,
    as_json: JsonFlag = False,
) -> None:
    """Tune a model for its traffic and SLO, and serve the winner."""
    from api.cli.actions.choices import Choices
    from api.cli.actions.dry_run import rehearse
    from api.cli.actions.order import named_adapters, read_space, slo_terms
    from api.cli.actions.tune import carry_out, outcomes

    model, sources = options.model_and_traffic(context, model, traffic, baseline or manifest or spec)
    given = dict(  # noqa: C408
        model=model,
        slo=slo_terms(slo or []),
        name=name,
        aliases=aliases,
        draft_model=draft_model,
        objective=objective,
        engine=engine and ",".join(engine),
        space=space and read_space(space),
        kernels=kernels,
        calibrate=calibrate,
        checkpoints=checkpoints,
        adapters=named_adapters(adapters or []),
        tool_parser=tool_parser,
        images=images,
        policy=policy,
        hardware=hardware,
        gpus=gpus,
        gpu_count=gpu_count,
        pods=pods,
        webhooks=webhooks,
        fallback_url=fallback_url,
        prometheus=prometheus,
        budget=budget,
        baseline=baseline,
        manifest=manifest and str(manifest),
        workload=workload,
        namespace=namespace,
        tries=tries,
        context=context_length,
        shrink=shrink,
        prefix_hit_ratio=prefix_hit_ratio,
        replay_mended=replay_mended,
        max_wait=max_wait,
        window=window,
        max_trials=max_trials,
        sampler=sampler,
        first_guesses=first_guesses,
        pairs=pairs,
        min_gain=min_gain,
        max_tail_growth=max_tail_growth,
        max_kl=max_kl,
        min_agreement=min_agreement,
        quality=quality,
        task_tolerance=task_tolerance,
        record_text=record_text,
        max_in_flight=max_in_flight,
        max_queue=max_queue,
        canary=canary,
        schedule=schedule,
        time_zone=time_zone,
        maintenance=maintenance,
        retune=retune,
        retune_budget=retune_budget,
        drift_window=drift_window,
        cool_down=cool_down,
        seed=seed,
        traffic=list(map(str, sources)),
        text=text and str(text),
        evaluation=list(map(str, evaluation or [])),
        format=traffic_format,
        traffic_model=traffic_model,
        store_text=store_text,
        columns=column_mapping(columns),
        block_tokens=block_tokens,
        time_unit=time_unit,
        date_order=date_order,
        subagent_clock=subagent_clock,
    )
    order, failing = Choices.of(given, spec).order(replace=replace), outcomes(fail_on)
    if dry_run:
        rehearse(order, serve=serve, as_json=as_json)
    else:
        carry_out(order, serve=serve, failing=failing, as_json=as_json)
