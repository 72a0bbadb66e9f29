"""The way of one request: through the queue, to the canary or the incumbent, and into the records."""

import json
import zlib
from typing import Any

from aiohttp import web

from deployer.front.balancer import session_of
from deployer.gateway.errors import GatewayError, UnansweredError
from deployer.gateway.passage import Passage
from deployer.gateway.proxy import Proxy
from deployer.gateway.queue import Queue
from deployer.gateway.recorder import Recorder
from deployer.gateway.router import Router
from deployer.routes import Canary, Upstream

SESSION_HEADER = "X-Session-Id"


class Completions:
    def __init__(self, router: Router, proxy: Proxy, recorder: Recorder | None, key: str | None) -> None:
        self._router, self._proxy, self._recorder, self._key = router, proxy, recorder, key
        self._queue = Queue()

    async def handle(self, request: web.Request) -> web.StreamResponse:
        body = await request.read()
        document, passage = json_object(body), Passage()
        if fallback := self._router.table.fallbacks.get(endpoint := _endpoint_of(document)):
            return await self._proxy.forward(request, body, fallback)
        route, session = self._router.route(endpoint), request.headers.get(SESSION_HEADER)

        def note(passage: Passage) -> None:
            if self._recorder:
                self._recorder.note(route, passage, session, len(body), document)

        try:
            place = await self._queue.enter(route)
            try:
                # The table may have changed while the request waited.
                canary = self._router.route(endpoint).canary
                if canary and takes(canary, session_of(session, document)):
                    try:
                        return await self._send(request, body, canary, passage)
                    except UnansweredError:
                        passage.status = 502
                        note(passage)
                        passage = Passage()
                return await self._send(request, body, self._router.route(endpoint), passage)
            finally:
                place.release()
        except GatewayError as error:
            passage.status = error.status
            raise
        finally:
            note(passage)

    async def _send(
        self, request: web.Request, body: bytes, upstream: Upstream, passage: Passage
    ) -> web.StreamResponse:
        passage.deployment, key = upstream.deployment_id, self._key if upstream.is_relayed else None
        with self._router.using(upstream):
            return await self._proxy.forward(request, body, upstream.url, key, passage)


def takes(canary: Canary, session: int) -> bool:
    """A session that has moved stays moved as the share grows. Each canary begins with other sessions."""
    return (session + (zlib.crc32(canary.deployment_id.encode()) << 32)) % 2**64 < canary.share * 2**64


def json_object(body: bytes) -> dict[str, Any]:
    try:
        document = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise GatewayError(400, "invalid_json", f"The body is not JSON: {error}") from error
    return document if isinstance(document, dict) else {}


def _endpoint_of(document: dict[str, Any]) -> str:
    """`chat:legal` is the adapter `legal` of the endpoint `chat`."""
    if not isinstance(model := document.get("model"), str):
        raise GatewayError(400, "missing_model", 'The body needs "model": the name of an endpoint.')
    return model.partition(":")[0]
