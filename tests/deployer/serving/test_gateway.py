import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp
import openai
import pytest
from aiohttp import web

from deployer.gateway.app import create_app
from deployer.gateway.router import Router
from deployer.routes import Route, RouteTable
from tests.deployer.serving.helpers import eventually, serving

Script = Callable[[web.Request], Awaitable[web.StreamResponse]]
CHAT = "/v1/chat/completions"
BODY = {"model": "chat"}


@dataclass
class Gateway:
    router: Router
    http: aiohttp.ClientSession
    client: openai.AsyncOpenAI


@asynccontextmanager
async def gateway_to(script: Script, key: str | None = None) -> AsyncIterator[Gateway]:
    engine = web.Application(handler_args={"handler_cancellation": True})
    engine.router.add_post("/{path:.*}", script)
    router = Router()
    async with (
        serving(engine) as engine_url,
        serving(create_app(router, key=key, max_body_bytes=10_000)) as url,
        aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http,
        openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key or "unused", max_retries=0) as client,
    ):
        route = Route(endpoint="chat", deployment_id="a", url=engine_url, live_at=0)
        router.adopt(RouteTable(version=1, routes=[route], unavailable=["restarting"]))
        yield Gateway(router, http, client)


async def echo(request: web.Request) -> web.Response:
    seen = {"X-Path": request.path, "X-Sent": " ".join(request.headers)}
    return web.Response(status=418, body=await request.read(), headers=seen)


async def begin_stream(request: web.Request) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    await response.write(delta("first"))
    return response


def delta(text: str) -> bytes:
    return f"data: {json.dumps({'choices': [{'index': 0, 'delta': {'content': text}}]})}\n\n".encode()


def hang_up(request: web.Request) -> web.Response:
    assert request.transport
    request.transport.close()
    return web.Response()


async def test_the_openai_client_gets_each_token_before_the_next_is_made() -> None:
    received = asyncio.Event()

    async def engine(request: web.Request) -> web.StreamResponse:
        response = await begin_stream(request)
        await received.wait()
        await response.write(delta("second") + b"data: [DONE]\n\n")
        return response

    async with gateway_to(engine) as gateway:
        assert [model.id async for model in gateway.client.models.list()] == ["chat"]
        stream = await gateway.client.chat.completions.create(model="chat", messages=[], stream=True)
        tokens = []
        async for chunk in stream:
            tokens.append(chunk.choices[0].delta.content)
            received.set()
    assert tokens == ["first", "second"]
    assert stream.response.headers["X-Accel-Buffering"] == "no"


@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
async def test_bodies_and_statuses_pass_unchanged_but_the_key_does_not(path: str) -> None:
    body = '{ "top_k":1.50,\n"model": "chat", "prompt": "é \\ud83d" }'.encode()
    headers = {"Authorization": "Bearer secret", "X-Session-Id": "s"}
    async with gateway_to(echo, "secret") as gateway:
        answer = await gateway.http.post(path, data=body, headers=headers)
        assert (answer.status, await answer.read(), answer.headers["X-Path"]) == (418, body, path)
    assert set(answer.headers["X-Sent"].split()) & set(headers) == {"X-Session-Id"}


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "code"),
    [
        (CHAT, b"{", {}, 400, "invalid_json"),
        (CHAT, b"\xff\xfe\xfd", {}, 400, "invalid_json"),
        (CHAT, b"[" * 9000, {}, 400, "invalid_json"),
        (CHAT, b"[]", {}, 400, "missing_model"),
        (CHAT, b'{"model": []}', {}, 400, "missing_model"),
        (CHAT, b'{"model": "other"}', {}, 404, "model_not_found"),
        (CHAT, b'{"model": "restarting"}', {}, 503, "model_unavailable"),
        (CHAT, b" " * 10_001, {}, 413, "request_entity_too_large"),
        (CHAT, b'{"model": "chat"}', {"Content-Encoding": "gzip"}, 400, "invalid_body"),
        (CHAT, b'{"model": "chat"}', {"Host": "site.test"}, 403, "forbidden"),
        (CHAT, b'{"model": "chat"}', {"Origin": "https://site.test"}, 403, "forbidden"),
        ("/slots", b'{"model": "chat"}', {}, 404, "not_found"),
    ],
    ids=lambda value: repr(value)[:24],
)
async def test_errors_have_openais_shape(
    path: str, body: bytes, headers: dict[str, str], status: int, code: str
) -> None:
    async with gateway_to(echo) as gateway:
        answer = await gateway.http.post(path, data=body, headers=headers)
        error = (await answer.json())["error"]
    assert (answer.status, error["code"]) == (status, code)
    assert error["message"]


async def test_a_key_is_needed_everywhere_but_on_healthz() -> None:
    async with gateway_to(echo, "secret") as gateway:
        assert (await gateway.http.get("/healthz")).status == 200
        assert (await gateway.http.post(CHAT, json=BODY)).status == 401
        assert (await gateway.client.models.list()).data
        with pytest.raises(openai.AuthenticationError):
            await gateway.client.with_options(api_key="wrong").models.list()


@pytest.mark.parametrize("streaming", [False, True])
async def test_a_disconnect_cancels_upstream(streaming: bool) -> None:
    reached, cancelled = asyncio.Event(), asyncio.Event()

    async def engine(request: web.Request) -> web.StreamResponse:
        if streaming:
            await begin_stream(request)
        reached.set()
        try:
            return await asyncio.Future()
        finally:
            cancelled.set()

    async with gateway_to(engine) as gateway:
        sending = asyncio.ensure_future(gateway.http.post(CHAT, json=BODY))
        await reached.wait()
        gateway.router.adopt(RouteTable(version=2))
        assert gateway.router.acknowledgement("g").finishing == ["a"]
        if streaming:
            (await sending).close()
        sending.cancel()
        await eventually(lambda: cancelled.is_set() and not gateway.router.acknowledgement("g").finishing)


@pytest.mark.parametrize(("hang_ups", "status"), [(1, 418), (2, 502)])
async def test_an_unanswered_request_is_sent_once_more(hang_ups: int, status: int) -> None:
    attempts = []

    async def engine(request: web.Request) -> web.Response:
        attempts.append(await request.read())
        return hang_up(request) if len(attempts) <= hang_ups else await echo(request)

    async with gateway_to(engine) as gateway:
        assert (await gateway.http.post(CHAT, json=BODY)).status == status
    assert attempts == [json.dumps(BODY).encode()] * 2


async def test_a_request_with_half_a_head_for_an_answer_is_not_sent_again() -> None:
    attempts = []

    async def engine(request: web.Request) -> web.Response:
        attempts.append(await request.read())
        assert request.transport
        request.transport.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n")
        return hang_up(request)

    async with gateway_to(engine) as gateway:
        assert (await gateway.http.post(CHAT, json=BODY)).status == 502
    assert len(attempts) == 1


async def test_a_stream_that_breaks_off_is_neither_retried_nor_passed_off_as_whole() -> None:
    attempts = []

    async def engine(request: web.Request) -> web.StreamResponse:
        attempts.append(await request.read())
        response = await begin_stream(request)
        hang_up(request)
        return response

    async with gateway_to(engine) as gateway:
        with pytest.raises(aiohttp.ClientPayloadError):
            await (await gateway.http.post(CHAT, json=BODY)).read()
    assert len(attempts) == 1


async def test_connections_to_an_engine_are_not_capped() -> None:
    together = asyncio.Barrier(110)

    async def engine(request: web.Request) -> web.Response:
        await together.wait()
        return await echo(request)

    async with gateway_to(engine) as gateway:
        answers = await asyncio.gather(*(gateway.http.post(CHAT, json=BODY) for _ in range(together.parties)))
    assert {answer.status for answer in answers} == {418}
