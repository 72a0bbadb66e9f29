"""What the REST API answers, beside a run's progress and report. The command line reads the same types."""

from tuner.report import Progress, View
from tuner.spec import TuneSpec

TOKEN_HEADER = "X-Trimtab-Token"


class Problem(View):
    """An error, as RFC 9457 has it."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str


class Health(View):
    status: str = "ok"


class Upload(View):
    id: str
    """Derived from the content: the same upload gets the same id."""


class LiveDeployment(View):
    id: str
    run_id: str
    machine: str
    live_at: float | None
    """Unix time."""


class EndpointView(View):
    name: str
    url: str
    """The base URL for an OpenAI client, which sends `name` as the model."""
    spec: TuneSpec
    deployment: LiveDeployment | None


class Submitted(EndpointView):
    run: Progress
    resumed: bool
    """The same spec had an unfinished run, which goes on."""


class RunEvent(View):
    id: int
    message: str
    created_at: float
    """Unix time."""
