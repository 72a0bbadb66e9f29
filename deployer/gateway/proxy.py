"""Passing one request to an engine, and its answer back, byte for byte."""

import logging
from collections.abc import AsyncIterator, Mapping

import aiohttp
from aiohttp import web

from deployer.gateway.errors import GatewayError, UnansweredError
from deployer.gateway.passage import Passage

HOP_BY_HOP = frozenset(["connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"])
# These were addressed to the gateway, or describe the body as it was before aiohttp decoded it.
NOT_FOR_ENGINE = HOP_BY_HOP | {
    "authorization",
    "content-encoding",
    "content-length",
    "cookie",
    "expect",
    "host",
    "origin",
    "proxy-authorization",
}

logger = logging.getLogger(__name__)


class Proxy:
    _pooled: aiohttp.ClientSession
    _unpooled: aiohttp.ClientSession

    async def running(self, _app: object) -> AsyncIterator[None]:
        """An aiohttp cleanup context that holds the connections to the engines."""
        async with _client(force_close=False) as self._pooled, _client(force_close=True) as self._unpooled:
            yield

    async def forward(
        self,
        request: web.Request,
        body: bytes,
        url: str,
        key: str | None = None,
        passage: Passage | None = None,
    ) -> web.StreamResponse:
        headers = _without(request.headers, NOT_FOR_ENGINE) + (
            [("Authorization", f"Bearer {key}")] if key else []
        )
        try:
            answer = await self._send(url + request.path, body, headers)
        except aiohttp.ClientError as error:
            logger.warning("no answer from the engine at %s: %s", url, error)
            kind = GatewayError if _answer_had_begun(error) else UnansweredError
            raise kind(502, "engine_unreachable", "The endpoint's engine did not answer.") from error
        # Leaving this block early closes the connection, which tells the engine to stop generating.
        async with answer:
            return await _relay(answer, request, passage or Passage())

    async def _send(self, url: str, body: bytes, headers: list[tuple[str, str]]) -> aiohttp.ClientResponse:
        try:
            return await self._pooled.post(url, data=body, headers=headers, allow_redirects=False)
        except aiohttp.ClientConnectionError as error:
            if _answer_had_begun(error):
                raise
        # llama-server may close a connection just as it is reused, and the pool's others may be as stale.
        return await self._unpooled.post(url, data=body, headers=headers, allow_redirects=False)


async def _relay(
    answer: aiohttp.ClientResponse, request: web.Request, passage: Passage
) -> web.StreamResponse:
    response = web.StreamResponse(status=answer.status, headers=_without(answer.headers, HOP_BY_HOP))
    response.headers["X-Accel-Buffering"] = "no"
    passage.status, passage.streamed = answer.status, answer.content_type == "text/event-stream"
    try:
        await response.prepare(request)
        async for chunk in answer.content.iter_any():
            await response.write(chunk)
            passage.see(chunk)
        passage.end()
    except (aiohttp.ClientError, ConnectionError):
        if request.transport and not request.transport.is_closing():
            passage.status = 502
        # One side broke off. An orderly end would pass half an answer off as a whole one.
        if request.transport:
            request.transport.close()
    return response


def _client(*, force_close: bool) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=force_close),
        timeout=aiohttp.ClientTimeout(sock_connect=10),  # How long an answer may take is the client's call.
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=["Accept-Encoding"],
    )


def _answer_had_begun(error: aiohttp.ClientError) -> bool:
    if not isinstance(error, aiohttp.ClientConnectionError):
        return True
    # In place of a text, aiohttp attaches as much of the response's head as it had parsed.
    return isinstance(error, aiohttp.ServerDisconnectedError) and not isinstance(error.message, str)


def _without(headers: Mapping[str, str], names: frozenset[str]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers.items() if name.lower() not in names]
