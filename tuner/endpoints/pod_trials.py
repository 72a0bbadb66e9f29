"""Which endpoints have their trials as pods, and what a request for one may name."""

from deployer.kubernetes.client import Cluster, ClusterError
from deployer.kubernetes.model_probe import is_on_a_volume, pin_on_volume
from deployer.kubernetes.workloads import CLONED_KINDS, LiveWorkload
from deployer.manifests.origin import Origin
from deployer.models import PinnedModel, pin_model
from deployer.recipe import Models
from profiler.slo import Slo
from search_space.command import Command
from search_space.common.errors import BadInputError, SetupError
from search_space.engines import get_engine
from search_space.engines.command_line import CommandLine
from store.settings import Settings
from tuner.endpoints.allowances import check_baseline
from tuner.schemas.spec import TuneSpec
from tuner.search.baseline_command import loading_of

_OF_A_WORKERS_MACHINE = ("adapters", "kernels", "calibrate", "gpus", "gpu_count", "hardware")


def settled(spec: TuneSpec, settings: Settings) -> TuneSpec:
    """With `pods` decided. The cluster serves such an endpoint, so its winners can only be recommended."""
    is_usual = bool(settings.kube_gpus and spec.origin and spec.origin.is_in_cluster)
    if spec.pods or (spec.pods is None and is_usual):
        return spec.model_copy(update={"pods": True, "policy": "recommend"})
    return spec


def check_pod_options(spec: TuneSpec) -> None:
    """Refuses what only a launch on a worker's machine could do."""
    if not spec.pods:
        return
    if spec.policy != "recommend":
        raise BadInputError(
            "policy: the cluster serves an endpoint with trials as pods, so it is `recommend`"
        )
    if given := [name for name in _OF_A_WORKERS_MACHINE if getattr(spec, name)]:
        raise BadInputError(f"{given[0]}: a trial pod has the files and the GPUs of the team's pod")
    if Slo.parse(spec.slo).has("watts"):
        raise BadInputError("the SLO limits watts, and a pod's power cannot be read")


def check_pod_trials(spec: TuneSpec, commands: list[Command], settings: Settings, *, trusted: bool) -> Models:
    """Checks the baseline, and pins the models as a pod will find them."""
    if spec.origin is None or len(commands) != 1 or commands[0].model is None:
        raise BadInputError("pods: give a manifest whose command names its model, as with --from")
    if spec.origin.kind not in CLONED_KINDS:
        raise BadInputError(
            f"the pods of {spec.origin} cannot be cloned; set `pods` to false to use a worker"
        )
    if not settings.kube_gpus:
        raise BadInputError("pods: the service has no TRIMTAB_KUBE_GPUS, and so starts no pods")
    [command], has_other_models = commands, bool(spec.draft_model or spec.checkpoints)
    engine = get_engine(command.engine)
    check_pod_options(spec)
    if spec.engines not in ([], [command.engine]):
        raise BadInputError(f"engine: a trial pod has the team's image, and so only {command.engine}")
    if has_other_models and engine.loads_gguf:
        raise BadInputError(f"{command.engine} in a trial pod gets no draft model and no other checkpoints")
    granted = [] if trusted else engine.unlisted(_live_command(spec.origin, command, settings))
    # The team's flags may trust a model's code, and so are not granted for a model of the sender's choice.
    check_baseline(spec, commands, settings, trusted=trusted, granted=() if has_other_models else granted)
    return Models(
        model=_pinned(command, settings),
        draft=pin_model(spec.draft_model, settings, allow_local=False) if spec.draft_model else None,
        checkpoints=tuple(pin_model(name, settings, allow_local=False) for name in spec.checkpoints),
    )


def _live_command(origin: Origin, command: Command, settings: Settings) -> Command:
    cluster = Cluster.configured(settings)
    assert cluster is not None
    try:
        live = LiveWorkload.read(cluster, origin)
    except ClusterError as error:
        raise SetupError(str(error)) from error
    if live.command.engine != command.engine or _model_in(live.line) != _model_in(_line_of(command)):
        raise BadInputError(f"the live {origin} has another engine, model or config file than the manifest")
    return live.command


def _line_of(command: Command) -> CommandLine:
    return get_engine(command.engine).line_of(command)


def _model_in(line: CommandLine) -> list[list[str]]:
    """All that says which files are loaded. A pod keeps these words, where a local launch replaces them."""
    grammar = line.grammar
    flags = (*grammar.model, *grammar.revision, *grammar.config, *(s[0] for s in grammar.other_sources))
    naming = (argument for argument in line.in_effect() if argument.flag in flags and not argument.key)
    return [line.bare_words, *sorted([argument.flag, *argument.values] for argument in naming)]


def _pinned(command: Command, settings: Settings) -> PinnedModel:
    model = command.model or ""
    if is_on_a_volume(model):
        return pin_on_volume(model, is_gguf=get_engine(command.engine).loads_gguf)
    loading = loading_of(command).model_copy(update={"hub_cache": None})  # That folder is the pod's.
    return pin_model(model, settings, allow_local=False, loading=loading)
