"""Static FP8 for a run: with the scales of what serves, or with new ones from the search's sessions."""

from collections.abc import Sequence
from dataclasses import dataclass

from deployer.engine_environment import gpu_variables
from deployer.models.calibration import Calibration, calibrate, ensure_checkpoint
from deployer.models.checkpoint_files import fetch
from deployer.recipe import Recipe
from deployer.tenants import tenants_of
from profiler.replay.workload import Workload
from profiler.traffic.session import Session
from search_space.common.errors import SetupError
from search_space.engines import get_engine
from search_space.engines.base import Target
from search_space.engines.checkpoint import CheckpointEngine
from search_space.gpus import gpus_by_id
from search_space.model import FP8_STATIC
from tuner.measure.machine_site import holding
from tuner.search.contenders import Contenders
from tuner.worker.job import JobContext

_FEWEST_SESSIONS, _MOST_SESSIONS = 8, 256
_MOST_SHARE = 0.25
"""Of the search's half. The trials need the rest."""


@dataclass(frozen=True)
class Calibrated:
    calibration: Calibration | None = None
    sessions: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


async def calibration_for(
    job: JobContext, found: Contenders, workload: Workload, live: Recipe | None
) -> Calibrated:
    model = found.recipe.models.model
    if job.spec.pods:
        return Calibrated()
    # New scales are no faster than the old, so those that serve are kept.
    if live and live.calibration and model.has_files_of(live.models.model):
        return Calibrated(live.calibration)
    if (earlier := job.state.setup) and earlier.calibrated_on:  # Before a repair, or on other hardware.
        return Calibrated(earlier.stock.calibration, earlier.calibrated_on)
    # Each calibration writes a whole checkpoint, which is too much for every night.
    if not job.spec.calibrate or job.state.row.cause != "request" or job.state.upgrade:
        return Calibrated()
    sessions, device = _sessions_for(workload, job.seed), found.targets[0].device
    if reason := _why_not(job, found.targets, sessions):
        return Calibrated(notes=(f"FP8 was not calibrated: {reason}.",))
    cache, requests = job.settings.cache, [session.turns[-1].body or {} for session in sessions]
    stock_folder, first_gpu = fetch(model, cache, job.say), gpus_by_id(device.gpu_ids[:1])
    try:
        async with holding(device, job.say):
            calibration = calibrate(model, stock_folder, requests, cache, job.say, gpu_variables(first_gpu))
        ensure_checkpoint(calibration, model, stock_folder, cache, job.say)  # It is not to use up the budget.
    except SetupError as error:
        return Calibrated(notes=(f"FP8 was not calibrated. {error}",))
    note = f"The weights {FP8_STATIC} were calibrated on {len(sessions)} sessions, which are not replayed."
    return Calibrated(calibration, tuple(session.id for session in sessions), (note,))


def _sessions_for(workload: Workload, seed: int) -> Sequence[Session]:
    search = workload.split(seed)[0].sessions
    with_text = [session for session in search if session.turns[-1].body]
    return with_text[: min(_MOST_SESSIONS, int(_MOST_SHARE * len(search)))]


def _why_not(job: JobContext, targets: Sequence[Target], sessions: Sequence[Session]) -> str | None:
    obstacles = [obstacle(target) for target in targets]
    if all(obstacles):
        return obstacles[0]
    if job.spec.traffic is None or len(sessions) < _FEWEST_SESSIONS:
        return f"it needs traffic of at least {round(2 * _FEWEST_SESSIONS / _MOST_SHARE)} sessions with text"
    with job.lease.db.read() as session:
        tenants = tenants_of(session, targets[0].device)
    return f"{tenants[0].endpoint} serves on these GPUs" if tenants else None


def obstacle(target: Target) -> str | None:
    engine, model = get_engine(target.build.engine), target.model
    if not (isinstance(engine, CheckpointEngine) and engine.loads_static_fp8):
        return "only vLLM and SGLang load it"
    if target.device.accelerator != "cuda" or "FP8" not in target.device.formats:
        return "it needs an NVIDIA card that computes in FP8"
    if model.stock_weights not in ("F16", "BF16"):
        return f"it is made from 16-bit weights, and these are {model.stock_weights}"
    if model.experts or model.has_vision or model.cacheless_layers or model.mtp_layers:
        return "it is only for models without experts, vision, recurrent layers and MTP"
    if not engine.space(target)["weights"].values:
        return "the weights are not searched"
    return None
