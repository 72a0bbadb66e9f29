"""A run as users see it, while it goes on and when it has ended."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from deployer.history import Serving
from profiler.traffic.cache.finding import CacheFinding
from profiler.traffic.cache.pricing import CacheOption
from search_space.candidate import KnobValue
from search_space.command import FlagChange
from search_space.engines import canonical_name
from store.states import Phase
from tuner.schemas.sizing import MeasuredSizing
from tuner.schemas.spec import ObjectiveName, SamplerName

Outcome = Literal["promoted", "recommended", "kept", "inconclusive", "slo_unmet"]
Cause = Literal["request", "schedule", "drift", "engine", "revision", "hardware"]
GateVerdict = Literal["passed", "failed", "inconclusive", "not_applicable"]
Origin = Literal[
    "idea", "build", "defaults", "first_guess", "counted", "calibrated", "rematch", "ablation", SamplerName
]
TrialStatus = Literal["running", "passed", "stopped_early", "slo_unmet", "gate_failed", "crashed", "unfit"]
SpeedAnswer = Literal["no_slower", "slower", "undecided"]
AnswersAnswer = Literal["same", "different", "undecided"]
CheckResult = Literal["passed", "failed", "inconclusive"]


class View(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class Gain(View):
    """A ratio: 1.3 is 30% better. `low` and `high` are each a one-sided bound of 99% or more."""

    estimate: float
    low: float
    high: float
    pairs: int


class Fault(View):
    """A prompt on which a candidate went wrong. Long texts are cut."""

    prompt: str
    reference: str
    candidate: str
    why: str


class GateResult(View):
    gate: str
    verdict: GateVerdict
    summary: str
    evidence: dict[str, float | int | None] = {}
    faults: list[Fault] = []
    """The worst few, where it did not pass. In a run they are kept as long as its traffic is."""
    advisory: bool = False
    """An inconclusive verdict does not block: it is from the small built-in task set."""

    @property
    def blocks(self) -> bool:
        return self.verdict == "failed" or (self.verdict == "inconclusive" and not self.advisory)


class Configuration(Serving, View):
    command: str
    """Quoted for a shell, ready to paste."""


class Change(View):
    knob: str
    before: KnobValue | None
    """None is the engine's default."""
    after: KnobValue | None


class Figure(View):
    """One row of the table of before and after."""

    name: str
    unit: str
    before: float | None
    after: float | None
    note: str = ""
    """Why a value is missing or how it was taken, such as `unresolved: 14 requests`."""


class Point(View):
    """One short replay of one launch."""

    requests_per_s: float | None
    """The load that was offered; None for one request at a time."""
    tokens_per_s: float
    request_s: float | None
    """The median time of a request."""
    pressure: float
    """The worst SLO term's value over its limit: at most 1 when the SLO holds. It is capped at 4."""


class FrontierPoint(Point):
    trial: int
    """0 is the incumbent."""


class Worth(View):
    """What one of the finalist's changes is worth, from one trial without it that could tell."""

    knob: str
    flag: str = ""
    """The knob as its engine spells it."""
    ratio: float
    """The speed with it over the speed without."""
    noise: float
    """The ratio's estimated deviation, as a share."""
    dropped: bool
    trial: int


class WhatIf(View):
    """An estimate of what a looser limit would buy. No confirmation has shown it."""

    change: str
    ratio: float
    at_least: bool = False
    option: str | None = None
    """To paste into `trimtab tune`."""


class MendedReplay(View):
    """The incumbent on the traffic with its cache findings mended. No confirmation has shown it."""

    ratio: float | None = None
    """Its speed there over its speed on the traffic as recorded."""
    hit_ratio_before: float | None = None
    """As the engine reported it."""
    hit_ratio_after: float | None = None
    summary: str


class TrialView(Serving, View):
    number: int
    status: TrialStatus
    origin: Origin | None = None
    """The sampler that chose it, or why it was queued. Runs from before this was recorded have none."""
    value: float | None = None
    """In the run's `unit`, from one short launch; None if the trial ended before that was known."""
    reason: str = ""
    gates: list[GateResult] = []
    noisy: bool = False
    duration_s: float | None = None
    worker: str | None = None
    score: float | None = None
    """Its speed over the incumbent's: `ratio` times its rival's score."""
    rival: int | None = None
    """The trial that led at the time; 0 is the incumbent."""
    ratio: float | None = None
    """Its measured speed over the rival's; None if the replay could not tell it."""
    noise: float | None = None
    """The ratio's estimated deviation, as a share."""
    undoes: str | None = None
    """The knob whose change it took back from the leader, to see what that is worth."""
    points: list[Point] = []
    ended_s: float | None = None
    """How much of the run's budget was spent by then."""


class OverStock(Serving, View):
    """One configuration against stock, on one run's held-out traffic."""

    gain: Gain | None
    """None for stock itself."""


class Failure(View):
    message: str
    bad_input: bool = False
    """The cause lies in what the user gave; the command line exits 2."""


class UpgradeQuestion(View):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    to: str = Field(max_length=200, examples=["vllm@0.34.0"])
    """The new build, as `trimtab engines list` names it. For pods, the image's tag follows the @."""
    max_slowdown: float = Field(default=0.05, gt=0, le=0.5)
    """The loss of speed that still counts as no slower. No measurement can show that there is none at all."""

    _known_engine = field_validator("to")(canonical_name)

    @property
    def label(self) -> str:
        return self.to.partition("@")[2]


class UpgradeCheck(UpgradeQuestion):
    """The question, with as much of the answer as is known."""

    old: str | None = None
    """The build of today, with its version."""
    new: str | None = None
    result: CheckResult | None = None
    """It passes only if the new build was shown to be no slower and to give the same answers."""
    speed: SpeedAnswer | None = None
    ratio: Gain | None = None
    """The new build's speed over the old one's."""
    answers: AnswersAnswer | None = None

    def asks(self, question: UpgradeQuestion) -> bool:
        return (self.to, self.max_slowdown) == (question.to, question.max_slowdown)


class Progress(View):
    id: str
    endpoint: str
    created_at: float
    """Unix time."""
    cause: Cause
    phase: Phase
    activity: str
    """What it does or waits for now."""
    objective: ObjectiveName
    unit: str
    budget_s: float
    spent_s: float
    trials_finished: int
    incumbent_value: float | None
    best: TrialView | None
    """The search's leader. Its value is biased upward and is no result."""
    outcome: Outcome | None
    gain: Gain | None
    gain_over_stock: Gain | None
    incumbent_over_stock: OverStock | None = None
    failure: Failure | None
    upgrade: UpgradeCheck | None = None
    """Of a run that is an upgrade check."""


class Report(Progress):
    model: str
    hardware: str | None
    slo: list[str]
    reason: str | None
    """Why the run ended with this outcome."""
    winner: Configuration | None
    """The finalist if it was promoted or recommended, else the incumbent."""
    incumbent: Configuration | None
    finalist: Configuration | None
    changes: list[Change]
    """From the incumbent to the finalist."""
    flag_changes: list[FlagChange] = []
    """The same in the engine's own flags."""
    figures: list[Figure]
    """The incumbent and the finalist in the confirmation, or the incumbent alone if there was none."""
    gates: list[GateResult]
    diagnosis: str | None
    trials: list[TrialView]
    worth: list[Worth] = []
    incumbent_points: list[Point] = []
    frontier: list[FrontierPoint] = []
    """The replays of sound candidates that no other beat on both throughput and latency."""
    what_if: list[WhatIf] = []
    cache_advice: list[CacheFinding] = []
    cache_options: list[CacheOption] = []
    """Estimates, at the size of the incumbent's caches."""
    mended_replay: MendedReplay | None = None
    payback_days: float | None = None
    """An estimate: when the device time saved at the recorded load equals what the run took."""
    sizing: MeasuredSizing | None = None
    """The replicas that the traffic's peak takes, by the measured capacity."""
    notes: list[str]
    """Every change made to the traffic, every knob left alone and why, and every notice."""
    resumable: bool = False
    """Its finalist is undecided, and `resume` would go on with it."""
    serving: str | None = None
    """What serves the endpoint now, as a sentence."""
    next_step: str | None = None
    """What to do about the outcome."""
