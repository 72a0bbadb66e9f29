"""What the REST API answers, beside a run's progress and report. The command line reads the same types."""

from pydantic import ConfigDict, Field

from deployer.history import AuditEvent, Serving, SettingChange
from profiler.traffic.drift import Drift
from search_space.command import FlagChange
from tuner.fleet.matching import Room
from tuner.schemas.report import Progress, UpgradeQuestion, View
from tuner.schemas.spec import Budget, TuneSpec
from tuner.schemas.status import Status
from tuner.schemas.workers import WorkerCapabilities

TOKEN_HEADER = "X-Trimtab-Token"
RUN_HEADER = "X-Trimtab-Run"
EXPORTED_HEADER = "X-Trimtab-Exported"
ACTOR_HEADER = "X-Trimtab-Actor"


class Problem(View):
    """An error, as RFC 9457 has it."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str


class Health(View):
    status: str = "ok"


class Upload(View):
    id: str = Field(examples=["5f1c0e7a9b3d4e2f8a6c1b0d7e9f3a25"])
    """Derived from the content: the same upload gets the same id."""


class DeploymentView(Serving, View):
    id: str
    run_id: str
    state: str = Field(examples=["starting", "canary", "live", "adopted"])
    share: float | None
    """Of the sessions, while it is a canary."""
    changes: list[FlagChange] | None = None
    """From what served before it, in the engine's flags."""
    machine: str | None
    error: str | None
    """Why its engine is down, if it is."""
    live_at: float | None
    """Unix time."""


class EndpointView(View):
    name: str
    url: str = Field(examples=["http://127.0.0.1:8701/v1"])
    """The base URL for an OpenAI client, which sends `name` as the model."""
    status: Status
    concerns: list[Status]
    """All that needs a person, the most urgent first."""
    spec: TuneSpec
    """Of its next run. The paths of webhooks are left out."""
    deployment: DeploymentView | None
    successor: DeploymentView | None
    """One that is starting, or is a canary."""
    run: Progress | None
    """The latest."""
    waiting_run: str | None = None
    """The run whose winner waits to be promoted or adopted."""
    notice: str | None = None
    """What needs a person, such as a rollback that failed."""
    drift: Drift | None
    """As last looked at."""
    next_run_at: float | None
    """Unix time."""


class Changed(EndpointView):
    changes: list[SettingChange]


class Submitted(EndpointView):
    run: Progress
    room: Room
    resumed: bool
    """No run was started: the same spec had an unfinished one, or the Idempotency-Key was used before."""


class Reason(View):
    model_config = ConfigDict(
        extra="forbid", json_schema_extra={"examples": [{"reason": "Agreed in review"}]}
    )

    reason: str = Field(default="", max_length=1000)
    """For the history."""


class Resumption(View):
    model_config = ConfigDict(extra="forbid", json_schema_extra={"examples": [{"budget": "20m"}]})

    budget: Budget | None = None
    """By default that of the run that is resumed."""


class UpgradeRequest(UpgradeQuestion):
    model_config = ConfigDict(json_schema_extra={"examples": [{"to": "vllm@0.34.0"}]})

    budget: Budget | None = None
    """By default the spec's."""
    spec: TuneSpec | None = None
    """What to check, in place of the endpoint's own spec. It creates an endpoint that does not exist."""


class Promotion(Reason):
    run: str | None = Field(default=None, max_length=100)
    """The run whose result is meant, so that nothing unseen goes live. By default the winner that waits."""


class HistoryView(AuditEvent):
    id: str
    created_at: float
    """Unix time."""


class WorkerView(WorkerCapabilities):
    id: str
    machine: str
    online: bool
    unavailable_because: str | None
    job: str | None = Field(examples=["trial 3 of run 65a3f0c2d41b7e09ac1"])


class RunEvent(View):
    id: int
    message: str
    created_at: float
    """Unix time."""
