"""What a user asks for."""

import time
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    field_validator,
    model_validator,
)

from deployer.manifests.baselines import baseline_of
from deployer.manifests.files import read_manifest
from deployer.manifests.origin import ObjectName
from deployer.manifests.surroundings import Surroundings
from deployer.spec import ModelName, ServingSpec
from profiler.prometheus.source import LONGEST_URL, PrometheusSource
from profiler.slo import Seconds, Slo
from search_space.common.errors import BadInputError
from search_space.engines import canonical_name, check_overrides
from search_space.features import ToolParser
from search_space.gpus import parse_gpu_names
from search_space.overrides import Overrides
from tuner.schemas.cron import next_firing

SamplerName = Literal["surrogate", "tpe", "nsga2", "random"]
ObjectiveName = Literal["throughput", "latency", "cost"]
Policy = Literal["automatic", "approval", "recommend"]
LEAST_AUTO_BUDGET_S = 1800.0
LARGEST_MANIFEST = 2**17
_Duration = Annotated[Seconds, Field(ge=10, le=7 * 86400)]
_DURATION: TypeAdapter[float] = TypeAdapter(_Duration)
Budget = Annotated[
    _Duration | Literal["auto"],
    # A union would report a bad duration once for each of its members.
    BeforeValidator(lambda value: value if value == "auto" else _DURATION.validate_python(value)),
]
_EXAMPLE: dict[str, Any] = {
    "name": "chat",
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "slo": {"ttft_p95": "2s", "tpot_p95": "100ms"},
    "budget": 1200,
}


class _Manifest(BaseModel):
    """The fields that are read before all others."""

    manifest: str = Field(max_length=LARGEST_MANIFEST)
    workload: str | None = Field(max_length=400)
    namespace: ObjectName | None


def _gpu_names(given: object) -> object:
    return parse_gpu_names(given) if isinstance(given, str | list | tuple) else given


class TuneSpec(ServingSpec):
    """Durations are seconds, or text such as `30m`."""

    model_config = ConfigDict(
        extra="forbid",
        hide_input_in_errors=True,
        allow_inf_nan=False,
        json_schema_extra={"examples": [_EXAMPLE]},
    )

    manifest: str | None = Field(default=None, max_length=LARGEST_MANIFEST, exclude=True)
    """The text of the file that you run the engine from, in place of `baseline`. It is read, not stored."""
    workload: str | None = Field(default=None, max_length=400, exclude=True)
    """Which of the manifest's engines, by its name or as `NAME/CONTAINER`."""
    namespace: ObjectName | None = Field(default=None, exclude=True)
    """Where the manifest is applied, if it does not say so itself."""
    traffic: str | None = None
    """The id of uploaded traffic. Without it, one person chatting is assumed."""
    prometheus: str | None = Field(default=None, min_length=1, max_length=LONGEST_URL)
    """The URL of a Prometheus that scrapes your engine. It is watched, and gives the traffic if none is."""
    slo: dict[str, str | float] = {}
    """Terms such as `{"ttft_p95": "2s"}`. A limit of `8x` is eight times stock's unloaded latency."""
    objective: ObjectiveName | None = None
    """`throughput` by default; `latency` when there is neither traffic nor an SLO."""
    engine: str | None = Field(default=None, max_length=400)
    """Builds to compare, with commas between; the first gives stock. By default all that are installed."""
    space: Overrides = Field(default={}, max_length=200)
    """Knobs to fix, exclude or widen: by name, as in `vllm.kv_type`, or as any flag of the engine's."""
    tries: tuple[Annotated[str, Field(min_length=1, max_length=4096)], ...] = Field(default=(), max_length=20)
    """Your own ideas, each as flags to put on top of the incumbent. They are the first trials."""
    kernels: bool = False
    """Tune the kernels first, outside the budget. Else a run tries those tuned before on its worker."""
    calibrate: bool = False
    """Also try static FP8 on vLLM and SGLang. It is calibrated on the traffic first, outside the budget."""
    checkpoints: tuple[ModelName, ...] = Field(default=(), max_length=10)
    """The model in other formats, such as FP8 or AWQ."""
    tool_parser: ToolParser | None = None
    """The model's format of tool calls. By default its family's, if the traffic offers tools."""
    images: int | None = Field(default=None, ge=0, le=1000)
    """The most images in one prompt. By default as the baseline or the engine has it."""
    hardware: str | None = Field(default=None, min_length=1, max_length=100)
    """The kind of worker. By default the one that serves now; at first any, or for `cost` the cheapest."""
    gpus: Annotated[tuple[str, ...], BeforeValidator(_gpu_names)] = Field(default=(), max_length=64)
    """The GPUs that may be used, by nvidia-smi's numbers or by UUID. By default all that are idle."""
    gpu_count: int | None = Field(default=None, ge=1, le=64)
    """How many GPUs a launch takes. By default as many as serve now, as the baseline takes, or as needed."""
    pods: bool | None = None
    """Whether trials are clones of the manifest's live pod. By default where TRIMTAB_KUBE_GPUS allows it."""
    policy: Policy = "automatic"
    """A proved winner goes live at once, waits for approval, or is only recommended and never served."""
    canary: Seconds = Field(default=300.0, ge=0, le=86400)
    """How long a new engine is compared with the incumbent before it gets all traffic."""
    schedule: str = Field(default="0 2 * * *", max_length=200)
    """When to tune again, as in cron; or `off`."""
    retune_budget: Seconds | None = Field(default=None, ge=10, le=7 * 86400)
    """For the runs that Trimtab starts by itself. By default `budget`."""
    retune: bool = True
    """Whether drift, or a new engine, revision or kind of worker, starts a run."""
    drift_window: Seconds = Field(default=86400.0, ge=1, le=7 * 86400)
    """How much of the latest traffic is compared and tuned on. A day holds the daily cycle once."""
    cool_down: Seconds = Field(default=6 * 3600.0, ge=0, le=366 * 86400)
    """The least time from a run's end until a change starts another."""
    budget: Budget = "auto"
    """Time for measuring. `auto` is what ten trials and a decision need, and at least 30 minutes.

    Installs and model downloads are not counted.
    """
    draft_model: str | None = Field(default=None, max_length=4096)
    """A small model with the same tokenizer, to try for speculation."""
    context: int | None = Field(default=None, ge=64, le=2**24)
    """The context length that a request must be able to use. The model's own by default."""
    shrink: int = Field(default=1, ge=1, le=4096)
    """Divide the lengths of traffic without text by this."""
    text: str | None = None
    """The id of uploaded real text, to fill the prompts of traffic that has none."""
    prefix_hit_ratio: float | None = Field(default=None, ge=0, lt=1)
    """The share of prompt tokens that repeat an earlier prefix, for traffic that does not show it."""
    replay_mended: bool = False
    """Also measure the incumbent on the traffic with its cache findings mended. It takes one more launch."""
    max_wait: Seconds = Field(default=10.0, ge=0)
    """Waits between turns are capped at this."""
    window: Seconds | None = Field(default=None, ge=0.2)
    """The timed length of one replay. By default it follows from the budget."""
    max_trials: int | None = Field(default=None, ge=0, le=10**6)
    sampler: SamplerName = "surrogate"
    """What chooses the trials: Trimtab's own sampler, or one of Optuna's."""
    first_guesses: bool = True
    """Whether the search begins with the settings that often pay on the engine, and favours them."""
    pairs: int | None = Field(default=None, ge=3, le=50)
    """Pairs of launches in the confirmation. By default it goes on until it is clear or out of time."""
    min_gain: float = Field(default=0.03, ge=0, le=10)
    max_tail_growth: float = Field(default=0.25, ge=0, le=100)
    """How much worse a latency tail outside the SLO's terms may get."""
    max_kl: float = Field(default=0.01, gt=0, le=100)
    min_agreement: float = Field(default=0.95, ge=0, le=1)
    quality: Literal["strict", "task"] = "strict"
    """At `task`, fidelity is wide enough for FP8 and FP4, and a winner must prove itself on `evaluation`."""
    evaluation: str | None = Field(default=None, max_length=100)
    """The id of an uploaded evaluation set, for the task gate."""
    task_tolerance: float = Field(default=0.01, ge=0, le=1)
    """How much of the reference's accuracy may be lost."""
    seed: int = Field(default=0, ge=0, lt=2**31)

    @model_validator(mode="before")
    @classmethod
    def _from_manifest(cls, given: Any) -> Any:
        if not isinstance(given, dict) or all(given.get(name) is None for name in _Manifest.model_fields):
            return given
        file = _Manifest.model_validate({name: given.get(name) for name in _Manifest.model_fields})
        if given.get("baseline"):
            raise ValueError("give a manifest or a baseline, not both")
        try:
            baseline = baseline_of(
                read_manifest(file.manifest, file.workload), Surroundings(), file.namespace
            )
        except BadInputError as error:
            raise ValueError(f"manifest: {error}") from None
        others = {name: value for name, value in given.items() if name not in _Manifest.model_fields}
        return {"model": baseline.model or ""} | baseline.with_defaults(others) | baseline.spec_fields

    @field_validator("slo")
    @classmethod
    def _known_terms(cls, terms: dict[str, Any]) -> dict[str, Any]:
        Slo.parse(terms)
        return terms

    @field_validator("prometheus")
    @classmethod
    def _readable_url(cls, url: str | None) -> str | None:
        if url:
            PrometheusSource.latest(url, 0)  # A time range that was valid when it was stored may age.
        return url

    @field_validator("schedule")
    @classmethod
    def _is_cron(cls, schedule: str) -> str:
        next_firing(schedule, "UTC", time.time())
        return schedule

    @field_validator("engine")
    @classmethod
    def _known_engines(cls, names: str | None) -> str | None:
        return ",".join(dict.fromkeys(map(canonical_name, names.split(",")))) if names else None

    @field_validator("space")
    @classmethod
    def _known_knobs(cls, overrides: Overrides) -> Overrides:
        check_overrides(overrides)
        return overrides

    @property
    def least_budget_s(self) -> float:
        return LEAST_AUTO_BUDGET_S if self.budget == "auto" else self.budget

    @property
    def engines(self) -> list[str]:
        return self.engine.split(",") if self.engine else []

    @property
    def goal(self) -> ObjectiveName:
        return self.objective or ("throughput" if self.traffic or self.slo else "latency")
