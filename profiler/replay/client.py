"""Sending one chat request and timing its stream."""

import asyncio
import contextlib
import re
import resource
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field, fields
from http.cookies import Morsel
from types import TracebackType
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp
from pydantic_core import from_json, to_json

from profiler.answer import Answer, time_per_token
from profiler.replay.clock import Clock
from profiler.streaming.link import StreamEndedError
from profiler.streaming.pool import StreamPool, StreamProcess, most_processes

Body = dict[str, Any]
Cookies = dict[str, Morsel[str]]
LONGEST_REQUEST_S = 1800
_CHUNKS_PER_S_OF_A_PROCESS = 20_000
"""Near this, one process woke too late on a server's core (`benchmarks/streams.py`)."""
_LISTING_S = 30
_LEAST_WAIT_S = 0.02
_VERSION = re.compile(r"/v\d+((alpha|beta)\d*)?$")


class ServerError(RuntimeError):
    """The server refused a request, or its answer was not whole."""


@dataclass(slots=True)
class Record:
    """One request's fate, filled in as it happens. Times are on its client's clock."""

    due: float
    reusable: float = 0.0
    """The share of its prompt that the turn before it already sent."""
    session: int | None = None
    """Requests with the same number come from one user."""
    cacheable: float = 0.0
    """As `reusable`, or for a first turn the share that it has in common with another session's."""
    deltas: list[float] = field(default_factory=list)
    """When each chunk that carried output arrived."""
    ended: float | None = None
    error: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int | None = None
    forced_tokens: int = 0
    """The output that the request demanded with `ignore_eos`."""
    longest_choice_share: float = 1.0
    """Below 1 where the request had several choices, which are made side by side."""

    @property
    def succeeded(self) -> bool:
        return self.ended is not None and self.error is None

    @property
    def tpot_s(self) -> float | None:
        """None unless it succeeded with several tokens that came one after another."""
        if self.ended is None or self.error is not None:
            return None
        return time_per_token(self.ended - self.deltas[0], self.output_tokens * self.longest_choice_share)

    @property
    def was_buffered(self) -> bool:
        """Its tokens came all at once, so the times between them say nothing."""
        return self.succeeded and self.output_tokens * self.longest_choice_share >= 2 and self.tpot_s is None

    @property
    def missing_tokens(self) -> int:
        """Output that was demanded and did not come: the server did less work than the traffic holds."""
        return max(0, self.forced_tokens - self.output_tokens) if self.succeeded else 0


@dataclass(frozen=True, slots=True)
class StreamOrder:
    """All that another process needs to send a request as this one would."""

    url: str
    headers: dict[str, str]
    body: Body
    session: int | None
    cookies: Cookies


class Client:
    """Under load, further processes receive some of its streams. `processes` fixes how many there are."""

    def __init__(
        self,
        url: str,
        model: str,
        key: str | None = None,
        headers: Mapping[str, str] | None = None,
        processes: int | None = None,
    ) -> None:
        self.url, self._models_url, self._chat_url, self.completions_url = _routes(url)
        self.model = model
        self.clock = Clock()
        self.pool = StreamPool("profiler.replay.stream_process", processes)
        self._cookies: dict[int, aiohttp.CookieJar] = {}
        allow_many_sockets()
        self.http = aiohttp.ClientSession(
            # A capped pool would queue requests here, and so cap the load.
            connector=aiohttp.TCPConnector(limit=0),
            # aiohttp's timers would run on while the engine is frozen.
            timeout=aiohttp.ClientTimeout(),
            # A shared jar would send every session to the replica that answered the first.
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {key}"} if key else {}),
        )
        self.http.headers.update(headers or {})

    async def __aenter__(self) -> Self:
        await self.pool.start()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await self.pool.aclose()
        await self.http.close()

    @contextlib.asynccontextmanager
    async def timeout(self, limit_s: float) -> AsyncIterator[None]:
        """`asyncio.timeout` on this client's clock."""
        loop, deadline = asyncio.get_running_loop(), self.clock.now() + limit_s
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            left_s = deadline - self.clock.now()
            if left_s > 0:
                timer = loop.call_later(max(left_s, _LEAST_WAIT_S), check)
            else:
                timeout.reschedule(loop.time())

        async with asyncio.timeout(None) as timeout:
            timer = loop.call_later(limit_s, check)
            try:
                yield
            finally:
                timer.cancel()

    async def models(self) -> list[str]:
        """At least one name."""
        try:
            async with self.timeout(_LISTING_S), self.http.get(self._models_url) as response:
                listing = await self._whole(response)
            names = [str(model["id"]) for model in from_json(listing)["data"]]
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ServerError(_describe(error)) from error
        except (ValueError, LookupError, TypeError):
            names = []
        if not names:
            raise ServerError(f"{urlsplit(self._models_url).path} lists no model; name one with --model")
        return names

    async def complete(self, body: Body, session: int | None = None) -> Body:
        """An untimed, unstreamed answer. It raises unless the answer is whole."""
        try:
            async with self.timeout(LONGEST_REQUEST_S), await self._post(body, session) as response:
                completion = from_json(await self._whole(response))
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise ServerError(_describe(error)) from error
        if not isinstance(completion, dict) or not completion.get("choices"):
            raise ServerError(f"not a chat completion: {str(completion)[:200]}")
        return completion

    async def post(self, body: Body, url: str | None = None) -> bytes:
        """The whole body of an untimed answer, streamed or not. By default it asks for a chat."""
        try:
            async with self.timeout(LONGEST_REQUEST_S), await self._post(body, None, url) as response:
                return await self._whole(response)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise ServerError(_describe(error)) from error

    async def stream(self, body: Body, record: Record) -> None:
        """If cancelled, the record stays without an end."""
        try:
            with self.pool.place() as process:
                async with self.timeout(LONGEST_REQUEST_S):
                    await (self._receive_in(process, body, record) if process else self.receive(body, record))
        except TimeoutError as error:
            record.error, record.ended = _describe(error), self.clock.now()

    async def _receive_in(self, process: StreamProcess, body: Body, record: Record) -> None:
        headers = {str(name): text for name, text in self.http.headers.items()}
        body, cookies = {"model": self.model} | body, self.cookies_of(record.session)
        channel = process.open(StreamOrder(self._chat_url, headers, body, record.session, cookies))
        try:
            with contextlib.suppress(StreamEndedError):
                record.deltas.append(self.clock.at(await channel.receive()))
            await channel.ended.wait()
        finally:
            await process.close(channel)
            if channel.outcome:
                self._take_over(record, *channel.outcome)
        if record.ended is None:
            record.error, record.ended = "a process of the load generator ended", self.clock.now()

    def _take_over(self, record: Record, received: Record, cookies: Cookies) -> None:
        received.due, received.reusable, received.cacheable = record.due, record.reusable, record.cacheable
        received.deltas = list(map(self.clock.at, received.deltas))
        received.ended = received.ended and self.clock.at(received.ended)
        for part in fields(Record):
            setattr(record, part.name, getattr(received, part.name))
        self.keep_cookies(record.session, cookies)

    def cookies_of(self, session: int | None) -> Cookies:
        jar = None if session is None else self._cookies.get(session)
        return {cookie.key: cookie for cookie in jar or ()}

    def keep_cookies(self, session: int | None, cookies: Cookies) -> None:
        """In place of those that the session had."""
        if session is not None and (cookies or session in self._cookies):
            self._cookies[session] = aiohttp.CookieJar(unsafe=True)
            self._cookies[session].update_cookies(cookies)

    async def receive(self, body: Body, record: Record) -> None:
        """`stream`, in this process and without a time limit."""
        streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
        try:
            async with await self._post(streamed, record.session) as response:
                is_stream = response.content_type != "application/json"
                answer = Answer(response.status, streamed=is_stream, output_times=record.deltas)
                async for data in response.content.iter_any():
                    answer.feed(data, self.clock.now())
                answer.close(self.clock.now())
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            record.error, record.ended = _describe(error), self.clock.now()
            return
        if answer.problem or answer.finished_at is None or answer.output_tokens is None:
            record.error, record.ended = answer.problem or "the server sent no token usage", self.clock.now()
            return
        record.ended, record.deltas = answer.finished_at, record.deltas or [answer.finished_at]
        record.input_tokens, record.output_tokens = answer.input_tokens or 0, answer.output_tokens
        record.cached_tokens, record.longest_choice_share = answer.cached_tokens, answer.longest_choice_share
        if body.get("ignore_eos"):
            record.forced_tokens = body.get("max_tokens") or 0

    async def _whole(self, response: aiohttp.ClientResponse) -> bytes:
        is_stream = response.content_type == "text/event-stream"
        data, answer = await response.read(), Answer(response.status, streamed=is_stream)
        answer.feed(data, self.clock.now())
        answer.close(self.clock.now())
        if answer.problem:
            raise ServerError(answer.problem)
        return data

    async def _post(
        self, body: Body, session: int | None, url: str | None = None, *, retries: int = 3
    ) -> aiohttp.ClientResponse:
        payload = to_json({"model": self.model} | body)
        cookies = {name: _for_any_host(cookie) for name, cookie in self.cookies_of(session).items()}
        try:
            response = await self.http.post(url or self._chat_url, data=payload, cookies=cookies or None)
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionResetError) as error:
            # A server may close a kept-alive connection just as it is reused. Nothing was answered yet.
            if retries and not isinstance(error, aiohttp.ClientConnectorError):
                return await self._post(body, session, url, retries=retries - 1)
            raise
        if session is not None and "Set-Cookie" in response.headers:
            jar = self._cookies.setdefault(session, aiohttp.CookieJar(unsafe=True))
            jar.update_cookies(response.cookies, response.url)
        return response


def chunk_ceiling() -> float:
    """An estimate of the chunks a second that the load generator can receive on this machine."""
    return float(_CHUNKS_PER_S_OF_A_PROCESS * most_processes())


def allow_many_sockets() -> None:
    """The usual limit of 1,024 open files would cap the load as a connection pool does."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))


def _for_any_host(cookie: Morsel[str]) -> Morsel[str]:
    """With its domain, aiohttp would not send it to an IP address."""
    bare = Morsel[str]()
    bare.set(cookie.key, cookie.value, cookie.coded_value)
    return bare


def _routes(url: str) -> tuple[str, str, str, str]:
    """The server's root, and its URLs for models, chat and completions. The version is `/v1` by default."""
    parts = urlsplit(url)
    path = parts.path.rstrip("/")
    base = path.removesuffix("/chat/completions")
    if base == path and not _VERSION.search(base):
        base += "/v1"
    return (
        parts._replace(path=_VERSION.sub("", base), query="").geturl(),
        parts._replace(path=f"{base}/models").geturl(),
        parts._replace(path=f"{base}/chat/completions").geturl(),
        parts._replace(path=f"{base}/completions").geturl(),
    )


def _describe(error: Exception) -> str:
    return str(error) or ("no answer in time" if isinstance(error, TimeoutError) else type(error).__name__)
