"""Installing the engine, fetching the model, and settling what the run compares."""

from collections.abc import Iterator

from sqlalchemy import select

from deployer.installs import ensure_llama_server
from deployer.models import declared_context, prepare_model, same_tokenizer
from deployer.recipe import Recipe
from profiler.meters import EnergyCounter
from profiler.replay.script import Script
from profiler.slo import Slo
from search_space.candidate import Candidate
from search_space.engines import get_engine
from search_space.engines.base import Target
from search_space.errors import BadInputError
from search_space.hardware import detect_device, visible_gpus
from search_space.knob import Kind
from store.tables import Deployment, Run
from tuner.job import Job, add_event
from tuner.records import Setup, document
from tuner.scripts import load_script
from tuner.submission import own_flags

_UNSHOWN: dict[Kind, str] = {
    "speculation": "Speculation was left as it is: only real text can show it. Record text, or give --text.",
    "cache": "The cache knobs were left as they are: the prefix sharing is unknown. Give --prefix-hit-ratio.",
}


async def prepare(job: Job) -> None:
    spec, flags, engine = job.spec, own_flags(job.spec), get_engine(job.spec.engine)
    _check_machine(job)
    context = spec.context or flags.context
    # The traffic's own faults are told before minutes go into installing.
    expected = context or declared_context(job.state.models.model, job.settings.cache, job.say)
    load_script(job.lease.db, job.settings, spec, expected).split(spec.seed)
    target = _target(job, context)
    script = load_script(job.lease.db, job.settings, spec, target.context)
    stock = Recipe(
        name=spec.name,
        model=job.state.models.model,
        draft_model=job.state.models.draft,
        context=target.context,
        candidate=flags.candidate.model_copy(update={"knobs": {}}),
    )
    space = engine.space(target)
    incumbent = _serving(job, stock) or flags.candidate.model_copy(
        update={"knobs": space.normalize(flags.candidate.knobs)}
    )
    if misfit := engine.misfit(stock.candidate, target):
        raise BadInputError(
            f"the model does not fit on {target.device.name}: {misfit}; pass a smaller --context"
        )
    shown = {"speculation": script.is_real_text, "cache": script.knows_prefixes}
    unshown = [kind for kind in _UNSHOWN if not shown[kind]]
    rig = job.rig_for(stock, target.device)
    setup = Setup(
        target=target,
        stock=stock,
        incumbent=incumbent,
        commands={"stock": rig.command(stock.candidate), "incumbent": rig.command(incumbent)},
        held=tuple(knob.name for knob in space if knob.kind in unshown),
        turns_per_task=script.turns_per_session,
        price_per_hour=job.settings.price_per_hour,
        notes=(*_notes(job, target, script), *(_UNSHOWN[kind] for kind in unshown)),
    )
    with job.finish() as (session, run):
        run.setup = document(setup)
        add_event(
            session,
            run,
            f"Engine: {engine.name} {target.build.version} ({target.build.origin}), on {target.device.name}.",
        )
        for note in setup.notes:
            add_event(session, run, note)


def _check_machine(job: Job) -> None:
    if job.spec.goal == "cost" and job.settings.price_per_hour is None:
        raise BadInputError("the cost objective needs the worker's price; set TRIMTAB_PRICE_PER_HOUR")
    if Slo.parse(job.spec.slo).has("watts") and EnergyCounter(visible_gpus()).joules() is None:
        raise BadInputError("the SLO limits watts, and neither NVML nor RAPL reports energy on this machine")


def _target(job: Job, context: int | None) -> Target:
    models = job.state.models
    build = ensure_llama_server(job.settings, job.say)
    files = prepare_model(models.model, job.settings, build, job.say)
    draft = prepare_model(models.draft, job.settings, build, job.say) if models.draft else None
    if draft and not same_tokenizer(files, draft):
        raise BadInputError(
            f"{job.spec.draft_model} cannot draft for {job.spec.model}: their tokenizers differ"
        )
    return Target(
        build=build,
        model=files.facts,
        device=detect_device(build.accelerator),
        context=context or files.facts.context_length,
        draft=draft.facts if draft else None,
    )


def _serving(job: Job, stock: Recipe) -> Candidate | None:
    """What is live now, unless the user has since asked for another model, context or baseline."""
    with job.lease.db.read() as session:
        live = session.execute(
            select(Deployment.recipe, Run.spec)
            .join(Run, Run.id == Deployment.run_id)
            .where(Deployment.endpoint == job.spec.name, Deployment.state == "live")
        ).first()
    if live is None or live.spec.get("baseline") != job.spec.baseline:
        return None
    recipe = Recipe.model_validate(live.recipe)
    return recipe.candidate if recipe.model_copy(update={"candidate": stock.candidate}) == stock else None


def _notes(job: Job, target: Target, script: Script) -> Iterator[str]:
    yield from target.build.notices
    engine = get_engine(job.spec.engine)
    if lacking := [knob.name for knob in engine.knobs(target) if knob.values and engine.lacks(knob, target)]:
        yield f"This {engine.name} has no flag for {', '.join(lacking)}; they were not searched."
    if job.spec.traffic is None:
        who = (
            "one person chatting, and tunes for latency" if job.spec.goal == "latency" else "people chatting"
        )
        yield f"No traffic was given, so the run assumes {who}."
    if len(script.sessions) < 2:
        yield "The traffic has one session, so none is held out: the confirmation replays it with new text."
    yield from script.notes
