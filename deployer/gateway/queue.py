"""The bound on an endpoint's requests: so many at its engines, so many waiting, and 429 for the rest."""

import asyncio
from collections import Counter

from deployer.gateway.errors import GatewayError
from deployer.routes import Route

LONGEST_WAIT_S = 60.0


class Queue:
    def __init__(self) -> None:
        self._places: dict[tuple[str, int], asyncio.Semaphore] = {}
        self._waiting: Counter[str] = Counter()

    async def enter(self, route: Route) -> asyncio.Semaphore:
        """First come, first served. The caller releases what it is given."""
        if (places := self._places.get(key := (route.endpoint, route.max_in_flight))) is None:
            places = self._places[key] = asyncio.Semaphore(route.max_in_flight)
        if not places.locked():
            await places.acquire()
            return places
        if self._waiting[route.endpoint] >= route.max_queue:
            raise GatewayError(429, "queue_full", f"The queue of {route.endpoint!r} is full.")
        self._waiting[route.endpoint] += 1
        try:
            async with asyncio.timeout(LONGEST_WAIT_S):
                await places.acquire()
        except TimeoutError:
            raise GatewayError(429, "queue_full", f"No place came free in {LONGEST_WAIT_S:g} s.") from None
        finally:
            self._waiting[route.endpoint] -= 1
        return places
