"""Finding the engines, fetching the model, and settling what the run compares."""

from collections.abc import Iterator, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from deployer.deployments import CONFIGURATION
from deployer.installs import get_build
from deployer.models import declared_context
from deployer.recipe import RECIPE, Recipe
from deployer.tenants import tenants_of
from profiler.meters import EnergyCounter
from profiler.replay.workload import Workload
from profiler.slo import Slo
from search_space.candidate import Candidate
from search_space.common.errors import BadInputError
from search_space.engines import check_searched, get_engine
from search_space.engines.base import Target
from search_space.gpus import visible_gpus
from search_space.kernels.offer import Kernels
from search_space.knob import Kind
from search_space.repairs import Repair
from store.tables import Deployment
from tuner.endpoints.proof import (
    as_incumbent,
    fixed_knobs,
    hardware_of,
    keeps_baseline,
    mismatch,
    ran_with,
    spelled,
)
from tuner.endpoints.rollout import current_deployment
from tuner.endpoints.run_events import add_event, warn_of_schedule
from tuner.endpoints.workloads import load_workload, profile_of
from tuner.fleet.matching import hardware_name
from tuner.kernels.tuning import tune_kernels, tuned_before, work_of
from tuner.measure.machine_site import holding
from tuner.schemas.run_state import SETUP, Setup
from tuner.schemas.workers import NEEDS, JobRequirements, PodRequest
from tuner.search.contenders import Contenders, builds_to_try
from tuner.search.ideas import with_ideas
from tuner.worker.job import JobContext
from tuner.worker.steps import upgrade
from tuner.worker.steps.prepare_calibration import calibration_for
from tuner.worker.steps.prepare_gpus import gpu_notes, group_chooser, price_of, request_for
from tuner.worker.steps.prepare_pods import pod_contenders, pod_notes
from tuner.worker.steps.prepare_stock import (
    command_notes,
    commands_of,
    earlier_repairs,
    features_of,
    repair_note,
)

_UNSHOWN: dict[Kind, str] = {
    "speculation": "Speculation was left as it is: only real text can show it. Record text, or give --text.",
    "cache": "The cache knobs were left as they are: the prefix sharing is unknown. Give --prefix-hit-ratio.",
}


async def prepare(job: JobContext) -> None:
    with job.write() as (session, run):
        warn_of_schedule(session, run)  # Before minutes go into downloads.
    setup = await make_setup(job, earlier_repairs(job))
    builds = ", ".join(f"{t.build.name} {t.build.version} ({t.build.origin})" for t in setup.targets)
    same_flags = upgrade.same_flags_trial(job, setup, job.state.upgrade) if job.state.upgrade else None
    with job.finish() as (session, run):
        run.setup, run.needs = SETUP.dump(setup), NEEDS.dump(needs_of(job, setup))
        if same_flags:
            upgrade.begin(session, run, setup, same_flags)
        else:
            add_event(session, run, f"Tuning {builds}, on {setup.target.device.name}.")
        for note in setup.notes:
            add_event(session, run, note)
        warn_of_schedule(session, run)


def needs_of(job: JobContext, setup: Setup) -> JobRequirements:
    """From here on only workers like this one take part, or their results could not be compared."""
    if pod := setup.pod:
        request = PodRequest(namespace=pod.namespace, gpus=pod.gpus)
        return NEEDS.patched(job.state.row, {"hardware": setup.hardware, "pods": request})
    builds = {target.build.name: target.build.version for target in setup.targets}
    found = {"hardware": setup.hardware, "accelerator": setup.target.build.accelerator, "builds": builds}
    occupancy = max(map(setup.occupancy, (setup.incumbent, setup.stock.candidate)))
    return NEEDS.patched(
        job.state.row, found | {"occupancy": occupancy, "gpus": request_for(job, setup.target)}
    )


async def make_setup(
    job: JobContext, repairs: Sequence[Repair] = (), *, may_tune_kernels: bool = True
) -> Setup:
    found, pod = await pod_contenders(job) if job.spec.pods else (_contenders(job, repairs), None)
    hardware = f"pods with {pod.hardware}" if pod else hardware_name(job.settings)
    workload = load_workload(job.lease.db, job.spec, found.targets[0].context)
    with job.lease.db.read() as session:
        serving = current_deployment(session, job.spec.name)
    calibrated = await calibration_for(job, found, workload, RECIPE.readable(serving) if serving else None)
    if calibrated.calibration:
        found.offer(calibrated.calibration)
    stock, target = found.recipe, found.targets[0]
    with job.lease.db.read() as session:
        live = _live_candidate(job, session, serving, found, hardware) if serving else None
        barred = _rolled_back(session, stock, found.targets)
    incumbent = live or stock.candidate
    kernels, kernel_notes = await _kernels(job, found, incumbent, tunes=may_tune_kernels and job.spec.kernels)
    if serving and live:
        kernels = kernels.merged(RECIPE.of(serving).kernels)
    with_kernels = {"kernels": kernels}
    stock = stock.model_copy(update=with_kernels)
    shown = {"speculation": workload.is_real_text, "cache": workload.knows_prefixes}
    unshown = [kind for kind in _UNSHOWN if not shown[kind]]
    knobs = [knob for target in found.targets for knob in get_engine(target.build.engine).declared]
    setup = Setup(
        targets=tuple(target.model_copy(update=with_kernels) for target in found.targets),
        stock=stock,
        incumbent=incumbent,
        servers=[],
        hardware=hardware,
        pod=pod,
        serving=serving.id if serving else None,
        held=tuple({knob.name: None for knob in knobs if knob.kind in unshown}),
        barred=barred,
        repairs=tuple(repairs),
        calibrated_on=calibrated.sessions,
        turns_per_task=workload.turns_per_session,
        price_per_hour=price_of(job, target.device),
        notes=(
            *_engine_notes(found, searches=not job.state.upgrade),
            *(() if pod else gpu_notes(job, found.targets)),
            *command_notes(job.spec, stock, target),
            *kernel_notes,
            *calibrated.notes,
            *_traffic_notes(job, workload),
            *(_UNSHOWN[kind] for kind in unshown),
        ),
    )
    # A run that Trimtab starts by itself would only repeat the trials that the ideas have had.
    setup = with_ideas(setup, job.spec, job.spec.tries if job.state.row.cause == "request" else ())
    notes = (*setup.notes, *(repair_note(repair) for repair in repairs), *_serving_notes(job, setup, serving))
    setup = setup.model_copy(update={"servers": job.launcher_for(setup).servers(incumbent)})
    return setup.model_copy(update={"notes": (*notes, *(pod_notes(job, setup) if pod else ()))})


def _check_machine(job: JobContext) -> None:
    if Slo.parse(job.spec.slo).has("watts") and EnergyCounter(visible_gpus()).joules() is None:
        raise BadInputError("the SLO limits watts, and neither NVML nor RAPL reports energy on this machine")


def _contenders(job: JobContext, repairs: Sequence[Repair]) -> Contenders:
    _check_machine(job)
    spec, models, commands = job.spec, job.state.models, commands_of(job)
    first = next(iter(commands.values()), None)
    context = spec.context or min((repair.context for repair in repairs if repair.context), default=None)
    # The traffic's own faults are told before minutes go into installing.
    expected = (
        context or (first and first.context) or declared_context(models.model, job.settings.cache, job.say)
    )
    workload = load_workload(job.lease.db, spec, expected)
    workload.split(spec.seed)
    recipe = Recipe(
        name=spec.name,
        models=models,
        context=context,
        candidate=Candidate(engine=""),
        features=features_of(job, first, workload),
        overrides=spec.space,
    )
    repaired = {name: value for repair in repairs for name, value in repair.knobs.items()}
    takes = first.cards if first else int(repaired.get("tensor_parallel", 0)) or None
    found = Contenders(job.settings, job.say, recipe, commands, group_chooser(job, takes))
    names = builds_to_try(spec, models, commands, job.settings)
    if check := job.state.upgrade:
        names = upgrade.builds_to_compare(names, check)
    for name in names:
        found.consider(name)
    if len(found.left_out) == 1 and not found.targets:
        raise next(iter(found.left_out.values()))
    if not found.targets or ((spec.engines or check) and found.left_out):
        raise BadInputError("; ".join(f"{name}: {error}" for name, error in found.left_out.items()))
    check_searched(found.targets)
    stock = found.recipe.candidate
    knobs = get_engine(stock.engine).space(found.targets[0]).normalize(stock.knobs | repaired)
    found.recipe = found.recipe.model_copy(update={"candidate": stock.with_knobs(knobs)})
    return found


def _live_candidate(
    job: JobContext, session: Session, serving: Deployment, found: Contenders, hardware: str
) -> Candidate | None:
    """None where the user has since given another baseline, or the run cannot launch what serves."""
    if not keeps_baseline(job.spec, ran_with(session, serving)):
        return None
    if hardware_of(session, serving) != hardware:
        return None
    if CONFIGURATION.readable(serving).cards != len(found.targets[0].device.gpu_ids):
        return None
    return as_incumbent(RECIPE.of(serving), found.recipe, found.targets)


def _serving_notes(job: JobContext, setup: Setup, serving: Deployment | None) -> Iterator[str]:
    if fixed := fixed_knobs(setup.target_of(setup.incumbent)):
        yield f"`space` fixes {spelled(fixed)} for every candidate, and for stock and the incumbent too."
    if serving is None:
        return
    with job.lease.db.read() as session:
        why = mismatch(session, setup, serving)
    if why:
        yield f"This run does not measure what serves now: {why}."


def _rolled_back(session: Session, stock: Recipe, targets: Sequence[Target]) -> tuple[Candidate, ...]:
    versions = {target.build.name: target.build.version for target in targets}
    undone = select(Deployment).where(
        Deployment.endpoint == stock.name, Deployment.rolled_back_at.is_not(None)
    )
    return tuple(
        recipe.candidate
        for row in session.scalars(undone)
        if stock.models.model.has_files_of((recipe := RECIPE.of(row)).models.model)
        and versions.get(recipe.candidate.build) == CONFIGURATION.readable(row).version
    )


async def _kernels(
    job: JobContext, found: Contenders, incumbent: Candidate, *, tunes: bool
) -> tuple[Kernels, list[str]]:
    kernels, notes = Kernels(), []
    for target in () if job.spec.pods else found.targets:  # A pod cannot see the worker's kernels.
        with job.lease.db.read() as session:
            tenants = tenants_of(session, target.device)
        if tunes and tenants:
            notes.append(f"The kernels were not tuned, since that would slow down {tenants[0].endpoint}.")
        elif tunes:
            knobs = (
                incumbent.knobs
                if incumbent.build == target.build.name
                else get_engine(target.build.engine).stock(target).knobs
            )
            listing = work_of(target, profile_of(job.lease.db, job.spec), knobs).listing()
            entry = get_build(target.build.name, job.settings, job.say).entry
            async with holding(target.device, job.say):
                notes += tune_kernels(target, entry, listing, knobs, job.settings, job.say).notes
        kernels = kernels.merged(tuned_before(target, job.settings))
    return kernels, notes


def _engine_notes(found: Contenders, *, searches: bool) -> Iterator[str]:
    yield from (f"{name} was left out: {error}" for name, error in found.left_out.items())
    for target in found.targets:
        yield from target.build.notices
        engine = get_engine(target.build.engine)
        lacking = [knob.name for knob in engine.knobs(target) if knob.values and engine.lacks(knob, target)]
        if lacking and searches:
            yield f"This {target.build.name} has no flag for {', '.join(lacking)}; they were not searched."
    parser = found.recipe.features.tool_parser
    if parser and not all(get_engine(target.build.engine).loads_gguf for target in found.targets):
        yield f"Tool calls are parsed as {parser}; --tool-parser changes that."


def _traffic_notes(job: JobContext, workload: Workload) -> Iterator[str]:
    if job.spec.traffic is None:
        who = (
            "one person chatting, and tunes for latency" if job.spec.goal == "latency" else "people chatting"
        )
        yield f"No traffic was given, so the run assumes {who}."
    if len(workload.sessions) < 2:
        yield "The traffic has one session, so none is held out: the confirmation replays it with new text."
    yield from workload.notes
