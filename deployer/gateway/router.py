"""Which engine gets a request, and which engines still have some."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from deployer.gateway.errors import GatewayError
from deployer.routes import Acknowledgement, Route, RouteTable, Upstream


class Router:
    """Nothing here awaits, so a request is either counted in an acknowledgement or routed after it."""

    def __init__(self) -> None:
        self._in_flight: Counter[str] = Counter()
        self.adopt(RouteTable(version=0))

    def adopt(self, table: RouteTable) -> None:
        self.table = table
        self._by_endpoint = {route.endpoint: route for route in table.routes}

    def route(self, endpoint: str) -> Route:
        if (route := self._by_endpoint.get(endpoint)) is None:
            raise self._no_route(endpoint)
        return route

    @contextmanager
    def using(self, upstream: Upstream) -> Iterator[None]:
        """Enter it before awaiting anything, or the engine may have been stopped."""
        self._in_flight[upstream.deployment_id] += 1
        try:
            yield
        finally:
            self._in_flight[upstream.deployment_id] -= 1
            if not self._in_flight[upstream.deployment_id]:
                del self._in_flight[upstream.deployment_id]

    def acknowledgement(self, gateway: str) -> Acknowledgement:
        routed = {own.deployment_id: own.url for r in self.table.routes for own in (r, r.canary) if own}
        finishing = sorted(self._in_flight.keys() - routed.keys())
        return Acknowledgement(
            gateway=gateway, version=self.table.version, routed=routed, finishing=finishing
        )

    def _no_route(self, endpoint: str) -> GatewayError:
        if endpoint in self.table.unavailable:
            return GatewayError(503, "model_unavailable", f"The endpoint {endpoint!r} has no engine running.")
        message = f"No endpoint is named {endpoint[:200]!r}. GET /v1/models lists those that serve."
        return GatewayError(404, "model_not_found", message)
