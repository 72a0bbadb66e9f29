"""What the API and a gateway tell each other."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

HASH_KEY_HEADER = "X-Trimtab-Hash-Key"
MAX_IN_FLIGHT, MAX_QUEUE = 2048, 512


class Upstream(BaseModel):
    model_config = ConfigDict(frozen=True)

    deployment_id: str
    url: str
    """The engine's root, without `/v1`."""

    @property
    def is_relayed(self) -> bool:
        """An engine on another machine is behind a relay, which wants the gateway's key."""
        return not self.url.startswith("http://127.0.0.1:")


class Canary(Upstream):
    share: float
    """Of the sessions."""


class Route(Upstream):
    endpoint: str
    live_at: float
    canary: Canary | None = None
    adapters: tuple[str, ...] = ()
    record_text: bool = False
    max_in_flight: int = MAX_IN_FLIGHT
    max_queue: int = MAX_QUEUE


class RouteTable(BaseModel):
    version: int
    """Raised by every change."""
    routes: list[Route] = []
    unavailable: list[str] = []
    """Endpoints that exist, but have no engine running."""
    fallbacks: dict[str, str] = {}
    """Where the requests of some of those go meanwhile."""


class Acknowledgement(BaseModel):
    """A gateway's word that it sends new requests by this version of the table alone."""

    gateway: str = Field(min_length=1, max_length=300)
    version: int = Field(ge=0, lt=2**53)
    routed: dict[str, str] = {}
    """The URL of each deployment in that table."""
    finishing: list[str] = []
    """Deployments outside that table on which requests are still in flight."""


class Outcome(BaseModel):
    """How one request went. Times are None where the answer did not show them."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    at: float = Field(ge=0, lt=2**33)
    deployment: str
    """Empty for a request that the gateway's queue refused."""
    failed: bool = False
    ttft: float | None = None
    tpot: float | None = None
    e2e: float | None = None
    drafted: int = 0
    accepted: int = 0


class Batch(BaseModel):
    """A gateway's records of one endpoint. One that arrives twice counts once."""

    id: str = Field(pattern=r"^[0-9a-f]{1,64}$")
    endpoint: str = Field(max_length=100)
    outcomes: list[Outcome] = Field(min_length=1)
    requests: list[dict[str, Any]] = []
    """Times and counts, with `request`: the body, or without `has_text` a stand-in of its shape."""
    has_text: bool = False
