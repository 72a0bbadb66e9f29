"""What each step of a run leaves in the database for the next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import RootModel
from sqlalchemy import select
from sqlalchemy.orm import Session, undefer_group

from deployer.history import Serving
from deployer.recipe import Models, Recipe
from profiler.demand import Demand
from profiler.diagnosis import Diagnosis
from profiler.replay.workload import ASSUMED_OUTPUT_TOKENS
from profiler.sample import Sample
from profiler.slo import Slo
from profiler.traffic.profile import Profile
from search_space.candidate import Candidate, Knobs
from search_space.command import FlagChange
from search_space.common.errors import NotFoundError
from search_space.engines import get_engine
from search_space.engines.base import FailureClass, Server, Target
from search_space.repairs import Repair
from store.json_columns import JsonColumn, StoredModel
from store.tables import Endpoint, Run, StoredTraffic, Trial
from tuner.schemas.report import (
    Failure,
    Gain,
    GateResult,
    MendedReplay,
    Origin,
    Outcome,
    Point,
    TrialStatus,
    TrialView,
    UpgradeCheck,
)
from tuner.schemas.spec import TuneSpec

Arm = Literal["incumbent", "finalist", "stock"]
Stage = Literal["heat", "replay", "capacity"]
SLOW_LAUNCH_S = 30.0
_CROWD, _LONG_REQUEST_S = 16, 2.0
_SHORTEST_CONFIRMATION = 1.5
"""In planned pairs: the time for two with shorter windows."""


class ClonedPod(StoredModel):
    """The team's pod, of which a run's trials are clones."""

    namespace: str
    revision: str
    gpus: int
    """What a clone counts against the cap."""
    hardware: str
    checkpoints: dict[str, str] = {}
    """The names on the hub of the model's further formats."""


class Setup(StoredModel):
    targets: tuple[Target, ...]
    """One for each build that competes. The first is stock's."""
    stock: Recipe
    incumbent: Candidate
    servers: list[Server]
    """The incumbent's."""
    hardware: str
    serving: str | None
    """The deployment that was the incumbent when the run began."""
    held: tuple[str, ...]
    """Knobs whose effect this traffic cannot show. They stay as the incumbent has them."""
    barred: tuple[Candidate, ...] = ()
    """Rolled back before, on these versions of the engine and the model."""
    ideas: tuple[Candidate, ...] = ()
    """The user's own, which are the first trials."""
    repairs: tuple[Repair, ...] = ()
    """What stock needed in order to start."""
    calibrated_on: tuple[str, ...] = ()
    """The ids of the sessions that this run's static FP8 has seen. No replay and no gate uses them."""
    pod: ClonedPod | None = None
    """None where engines run on the workers' machines."""
    turns_per_task: float
    price_per_hour: float | None
    notes: tuple[str, ...]

    @property
    def target(self) -> Target:
        return self.targets[0]

    def target_of(self, candidate: Candidate) -> Target:
        return next(target for target in self.targets if target.build.name == candidate.build)

    def calibrated(self, kv_tokens: int | None) -> "Setup":
        """With the memory estimates of stock's build corrected by stock's launch."""
        stock = self.stock.candidate
        target = get_engine(stock.engine).calibrated(self.target, stock, kv_tokens)
        return self.model_copy(update={"targets": (target, *self.targets[1:])})

    def occupancy(self, candidate: Candidate) -> float:
        return get_engine(candidate.engine).occupancy(candidate, self.target_of(candidate))

    def stock_of(self, target: Target) -> Candidate:
        """A build as it comes: the team's command on its engine, and what the makers recommend on others."""
        if target.build.name == self.stock.candidate.build:
            return self.stock.candidate
        stock = get_engine(target.build.engine).stock(target)
        is_same_engine = stock.engine == self.stock.candidate.engine
        return (
            stock.model_copy(update={"fixed_flags": self.stock.candidate.fixed_flags})
            if is_same_engine
            else stock
        )

    def shown(self, candidate: Candidate) -> Serving:
        return Serving(engine=candidate.build, knobs=candidate.knobs, edits=self.edits(candidate))

    def edits(self, candidate: Candidate) -> list[FlagChange]:
        """How it differs from its build's stock, in the engine's own flags."""
        target = self.target_of(candidate)
        return get_engine(candidate.engine).difference(self.stock_of(target), candidate, target)


class Protocol(StoredModel):
    """How every candidate of a run is measured. It is fixed on stock, before any is tried."""

    slo: Slo
    unloaded_s: float
    """Stock's mean time for one request on an idle server."""
    drain_s: float
    recorded_load: float | None
    """The load for the latency objective; None for one request at a time."""
    slowdown: float = 2.0
    """How many times as long a request is expected to take under the load that is measured."""
    expected_load: float | None = None
    """On a GPU, the incumbent's edge in requests a second: as predicted at first, and then as measured."""
    usual_answer: int = ASSUMED_OUTPUT_TOKENS
    prompt_cost: float = 0.0
    """Stock's time for a prompt token over its time for an output token, at no load."""
    was_crowded: bool = False
    """The incumbent's replays were primed. Later ones are compared with them, and so are primed too."""

    @property
    def pace_s(self) -> float:
        return self.slowdown * self.unloaded_s

    @property
    def is_crowded(self) -> bool:
        """So many long requests are in flight that a replay is primed, rather than left to fill up."""
        in_flight = (self.expected_load or 0.0) * self.pace_s
        return self.was_crowded or (in_flight >= _CROWD and self.pace_s >= _LONG_REQUEST_S)


class Measurement(StoredModel):
    """One launch, measured for the run's objective."""

    samples: list[Sample]
    speed: float | None
    """Higher is better; None if the SLO was not met."""
    load: float | None = None
    settled: bool = True
    """If not, the SLO's edge was not found, and the true speed may be higher."""
    speed_despite_slo: float | None = None
    """A request's time is known even where the SLO was missed. A capacity is not."""
    deviations: list[float] = []
    """How far the log speed of each stretch of its last replay lay from the whole's."""
    reach: float = 0.0
    """How far the log speed would move if the slope that carried it to the edge were a deviation off."""
    has_own_slope: bool = False
    """Otherwise the arms were carried by one slope, and an error in it partly cancels."""


class Schedule(StoredModel):
    pairs: int
    search_window_s: float
    confirm_window_s: float
    confirm_s: float
    """The time set aside for the confirmation."""
    trial_s: float
    """The least that a trial takes."""
    launch_s: float = 0.0
    overhead_s: float = 0.0
    """What a replay takes outside its window."""
    in_turns: bool = False
    """Whether two launches of the incumbent could run side by side."""
    gates_s: float = 0.0
    """The time set aside for a winner's full gates."""
    groups: int = 1
    """How many trials could run at once."""

    @property
    def has_slow_launches(self) -> bool:
        """Then work is done in launches that are there anyway, even if it may turn out not to be needed."""
        return self.launch_s >= SLOW_LAUNCH_S

    @property
    def deciding_s(self) -> float:
        return self.confirm_s + self.gates_s

    def with_finalist(self, launch_s: float | None) -> "Schedule":
        """Another engine may take far longer to start than the incumbent's.

        None means that no trial is ahead. The search then goes on for all but the shortest confirmation.
        """
        if launch_s is None:
            share = 1.0 if self.has_slow_launches else min(1.0, _SHORTEST_CONFIRMATION / self.pairs)
            return self.model_copy(update={"confirm_s": share * self.confirm_s})
        extra_s = self.pairs * max(0.0, launch_s - self.launch_s)
        return self.model_copy(update={"confirm_s": self.confirm_s + extra_s})


class Aim(StoredModel):
    """What a trial is for. By default, to try a new candidate."""

    origin: Origin | None = None
    rematch: bool = False
    """The leader is launched again too, and both play other sessions."""
    undoes: str | None = None
    """The knob whose change it takes back from the leader."""
    heat_only: bool = False
    """If it wins its heat and passes the gate, it leads without a replay."""


class Duel(StoredModel):
    """A trial against the leader of its time."""

    rival: int
    """That leader's number; 0 is the incumbent."""
    lead: float
    """Its speed over the rival's, as measured."""
    noise: float
    """The deviation of either side's figure, as a share of it."""
    predicted: float = 1.0
    """The lead by first principles. What is left of the measured one carries over to other traffic."""
    in_turns: bool = False
    """The rival was launched for it, and both played side by side."""
    resolved: bool = True
    """If not, the lead says who was ahead, but not by how much."""
    reach: float = 0.0
    """The deviation of the log lead that comes from inferring a part of it from latency."""

    @property
    def ratio_noise(self) -> float:
        return math.hypot(math.sqrt(2) * self.noise, self.reach)


class TrialResult(StoredModel):
    status: TrialStatus
    reason: str = ""
    score: float | None = None
    """Its speed over the incumbent's: the product of the measured leads from there to it."""
    stage_scores: dict[Stage, float] = {}
    """Its score after each stage that it reached."""
    pressure: float | None = None
    duel: Duel | None = None
    points: list[Point] = []
    worse_tail: str | None = None
    """It was ahead, but a confirmation would refuse it for this."""
    allowed_by: str | None = None
    """The option that would allow that."""
    reading: Measurement | None = None
    rival_sample: Sample | None = None
    """The leader's replay beside it."""
    gate: GateResult | None = None
    failure: FailureClass | None = None
    servers: list[Server] = []
    launch_s: float = 0.0
    worker: str | None = None
    noisy: bool = False
    duration_s: float = 0.0
    ended_s: float | None = None
    """How much of the run's budget was spent by then."""


@dataclass(frozen=True)
class TrialRecord:
    number: int
    candidate: Candidate
    result: TrialResult | None
    aim: Aim = Aim()  # noqa: RUF009


class WarmStart(StoredModel):
    """An earlier run. Its results are hints, and count only once they are measured again."""

    likeness: float
    """From 0 to 1."""
    incumbent: Candidate
    trials: tuple[TrialRecord, ...]


class Drafting(StoredModel):
    """What a run has made of its traffic's answers."""

    set_aside: list[str] = []
    """The ids of the sessions that drafters learn from, which no replay plays."""
    move: Knobs = {}
    """To the drafter whose counted drafts promise the most, on the incumbent's build. Empty if none pays."""
    were_counted: bool = False
    corpus_blob: str | None = None
    warm_up_blob: str | None = None


class Baseline(StoredModel):
    protocol: Protocol
    unloaded: Sample
    reading: Measurement
    noisy: bool
    reference_blob: str = ""
    notes: list[str] = []
    """On the parts of the traffic that stock ignores or refuses."""
    mended_replay: MendedReplay | None = None
    exam_blob: str | None = None
    """Stock's answers for the full gates, where they were recorded along with the baseline."""
    noise_floor: GateResult
    diagnosis: Diagnosis
    schedule: Schedule
    demand: Demand
    memories: tuple[WarmStart, ...] = ()
    """The most telling last."""
    seed: int | None = None
    """It splits the traffic and draws the replays, where that is not the spec's."""
    kv_tokens: int | None = None
    """What the KV cache of one of stock's replicas held, if its engine said."""
    drafting: Drafting = Drafting()

    @property
    def blobs(self) -> list[str]:
        optional = (self.exam_blob, self.drafting.corpus_blob, self.drafting.warm_up_blob)
        return [self.reference_blob, *filter(None, optional)]


class Survey(StoredModel):
    """Stock on one kind of hardware, or why it could not be measured there."""

    setup: Setup | None = None
    baseline: Baseline | None = None
    error: str = ""


class Round(StoredModel):
    """One fresh launch of each arm, on the same held-out sessions."""

    readings: dict[Arm, Measurement]
    opening: dict[Arm, Sample] = {}
    """A short replay at the incumbent's edge, where the arms' own edges differ. It compares their tails."""
    saturated: dict[Arm, Sample] = {}
    """Only runs of revision 0001 hold this replay, at twice the load of capacity."""
    window_s: float
    duration_s: float
    """Without the gate."""
    noisy: bool = False
    in_turns: bool = False
    on_twins: bool = False
    """Two of its arms played at the same time."""
    launch_noise: float = 0.1
    """How far the log ratio of two such launches usually moves."""
    sessions: list[str] = []


def death_of(side: str | None, why: object) -> str:
    return f"the engine of the {side} failed: {why}"


class Confirmation(StoredModel):
    finalist: int | None
    """The trial's number. Without one, the incumbent only meets stock, to show what it is still worth."""
    pairs: int
    """The most that it may play. Once the budget holds no other, it is the number played."""
    error_rate: float = 0.01
    skips_stock: bool = False
    """The incumbent is not stock, and has met it recently enough for the chart of gains."""
    rounds: list[Round] = []
    inherited: int = 0
    """How many of the rounds were played by the runs that this one resumes."""
    resumes: str | None = None
    """The last of those runs."""
    resumptions: int = 0
    ended_early: bool = False
    in_extra_time: bool = False
    """It was undecided at its planned end, and went on in the time set aside for a winner's gates."""
    deaths: list[str] = []
    gate: GateResult | None = None
    broken_off: str | None = None
    full_gates: list[GateResult] | None = None
    """Those that follow fidelity, which only a finalist that is ahead meets."""

    @property
    def is_blocked(self) -> bool:
        return any(gate.blocks for gate in (self.gate, *(self.full_gates or ())) if gate)

    @property
    def kills_finalist(self) -> bool:
        """It was broken off, and each engine that died was the finalist's."""
        is_fatal = self.broken_off is not None and self.broken_off in self.deaths
        return is_fatal and all(death.startswith(death_of("finalist", "")) for death in self.deaths)

    @property
    def ended(self) -> bool:
        is_over = len(self.rounds) >= self.pairs or self.ended_early or self.broken_off is not None
        return is_over or self.is_blocked or (self.gate is not None and self.gate.verdict != "passed")


class Verdict(StoredModel):
    outcome: Outcome
    reason: str
    gain: Gain | None = None
    gain_over_stock: Gain | None = None
    allowed_by: str | None = None
    """The option that would allow a proved winner which a rule alone held back."""


Surveys = RootModel[dict[str, Survey]]

TRAFFIC_PROFILE = JsonColumn(StoredTraffic, "profile", Profile)
ENDPOINT_SPEC = JsonColumn(Endpoint, "spec", TuneSpec, name="unknown", model="unknown")
RUN_SPEC = JsonColumn(Run, "spec", TuneSpec, name="unknown", model="unknown")
PINNED_MODELS = JsonColumn(Run, "pinned_model", Models)
RUN_PROFILE = JsonColumn(Run, "profile", Profile)
SETUP = JsonColumn(Run, "setup", Setup)
BASELINE = JsonColumn(Run, "baseline", Baseline)
SURVEYS = JsonColumn(Run, "surveys", Surveys)
CONFIRMATION = JsonColumn(Run, "confirmation", Confirmation, finalist=None, pairs=0)
VERDICT = JsonColumn(Run, "verdict", Verdict, outcome="inconclusive", reason="")
FAILURE = JsonColumn(Run, "failure", Failure, message="")
UPGRADE = JsonColumn(Run, "upgrade", UpgradeCheck)
CANDIDATE = JsonColumn(Trial, "candidate", Candidate)
AIM = JsonColumn(Trial, "aim", Aim)
RESULT = JsonColumn(Trial, "result", TrialResult)
TRIAL_VIEW = JsonColumn(Trial, "view", TrialView)


@dataclass(frozen=True)
class RunState:
    """A run's row and its trials, with their documents validated."""

    row: Run
    spec: TuneSpec
    models: Models
    setup: Setup | None
    baseline: Baseline | None
    surveys: dict[str, Survey]
    trials: list[TrialRecord]
    confirmation: Confirmation | None
    verdict: Verdict | None

    @classmethod
    def load(cls, session: Session, run_id: str) -> Self:
        if (run := session.get(Run, run_id, options=[undefer_group("large")])) is None:
            raise NotFoundError(f"There is no run {run_id!r}.")
        trials = session.scalars(select(Trial).filter_by(run_id=run_id).order_by(Trial.number))
        return cls(
            row=run,
            spec=RUN_SPEC.of(run),
            models=PINNED_MODELS.of(run),
            setup=SETUP.get(run),
            baseline=BASELINE.get(run),
            surveys=SURVEYS.of(run).root,
            trials=[TrialRecord(t.number, CANDIDATE.of(t), RESULT.get(t), AIM.of(t)) for t in trials],
            confirmation=CONFIRMATION.get(run),
            verdict=VERDICT.get(run),
        )

    @property
    def upgrade(self) -> UpgradeCheck | None:
        return UPGRADE.get(self.row)

    def trial(self, number: int) -> TrialRecord:
        return next(trial for trial in self.trials if trial.number == number)

    def finalist(self) -> TrialRecord | None:
        return (
            self.trial(confirmation.finalist)
            if (confirmation := self.confirmation) and confirmation.finalist
            else None
        )

    def leader(self) -> TrialRecord | None:
        return leader_of(self.trials, self.baseline.reading) if self.baseline else None


def leader_of(trials: Sequence[TrialRecord], incumbent: Measurement) -> TrialRecord | None:
    """The best trial that passed the gate, less the changes worth nothing; None for the incumbent."""
    best, rank = None, (incumbent.speed is not None, 1.0)
    for trial in trials:
        if (result := trial.result) and result.status in ("passed", "slo_unmet") and result.score:
            trial_rank = (result.status == "passed", result.score)
            if trial_rank > rank or (trial.aim.undoes and result.status == "passed"):
                best, rank = trial, trial_rank
    return best
