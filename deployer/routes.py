"""What the API and a gateway tell each other."""

from pydantic import BaseModel, ConfigDict, Field


class Route(BaseModel):
    model_config = ConfigDict(frozen=True)

    endpoint: str
    deployment_id: str
    url: str
    """The engine's root, without `/v1`."""
    live_at: float

    @property
    def is_relayed(self) -> bool:
        """An engine on another machine is behind a relay, which wants the gateway's key."""
        return not self.url.startswith("http://127.0.0.1:")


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
