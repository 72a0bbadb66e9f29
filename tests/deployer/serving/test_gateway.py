import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp
import openai
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from deployer.front.balancer import session_of
from deployer.gateway.app import create_app
from deployer.gateway.completions import takes
from deployer.gateway.passage import Passage
from deployer.gateway.recorder import Recorder
from deployer.gateway.router import Router
from deployer.processes import free_port
from deployer.routes import Batch, Canary, Outcome, Route, RouteTable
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
async def gateway_to(
    script: Script, key: str | None = None, recorder: Recorder | None = None, **options
) -> AsyncIterator[Gateway]:
    engine = web.Application(handler_args={"handler_cancellation": True})
    engine.router.add_post("/{path:.*}", script)
    router = Router()
    async with (
        serving(engine) as engine_url,
        serving(create_app(router, key=key, recorder=recorder, max_body_bytes=10_000)) as url,
        aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http,
        openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key or "unused", max_retries=0) as client,
    ):
        route = Route(endpoint="chat", deployment_id="a", url=engine_url, live_at=0, **options)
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


async def test_beyond_the_queue_requests_get_429_and_those_in_it_their_turn() -> None:
    release, arrived = asyncio.Event(), []

    async def engine(request: web.Request) -> web.Response:
        arrived.append(request)
        await release.wait()
        return await echo(request)

    async with gateway_to(engine, max_in_flight=2, max_queue=1) as gateway:
        sending = [asyncio.ensure_future(gateway.http.post(CHAT, json=BODY)) for _ in range(4)]
        refused = await next(asyncio.as_completed(sending))
        assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
        await eventually(lambda: len(arrived) == 2)
        release.set()
        assert sorted(answer.status for answer in await asyncio.gather(*sending)) == [418, 418, 418, 429]


def test_sessions_move_to_a_canary_by_its_share_and_stay() -> None:
    def moved(share: float) -> set[int]:
        canary = Canary(deployment_id="b", url="", share=share)
        return {n for n in range(4000) if takes(canary, session_of(str(n), {}))}

    assert set() == moved(0) < moved(0.05) < moved(0.5)
    assert len(moved(0.25)) == pytest.approx(1000, rel=0.1)
    first = [{"role": "system", "content": "Help."}, {"role": "user", "content": "Hi"}]
    assert session_of(None, {"messages": first}) == session_of(None, {"messages": first * 2})


def batches(recorder: Recorder) -> list[Batch]:
    return [Batch.model_validate_json(path.read_bytes()) for path in sorted(recorder.spool.glob("*.json"))]


async def test_the_incumbent_answers_for_a_canary_that_is_gone(tmp_path) -> None:
    async def engine(_: web.Request) -> web.Response:
        return web.json_response({})

    recorder, canary = (
        Recorder(tmp_path),
        Canary(deployment_id="b", url=f"http://127.0.0.1:{free_port()}", share=1),
    )
    async with gateway_to(engine, recorder=recorder, canary=canary, adapters=("legal",)) as gateway:
        assert (await gateway.http.post(CHAT, json=BODY)).status == 200
        assert [model.id async for model in gateway.client.models.list()] == ["chat", "chat:legal"]
    outcomes = [(own.deployment, own.failed) for batch in batches(recorder) for own in batch.outcomes]
    assert outcomes == [("b", True), ("a", False)]


@pytest.mark.parametrize("record_text", [False, True])
async def test_a_request_is_recorded_with_its_text_only_if_asked(tmp_path, record_text: bool) -> None:
    async def engine(request: web.Request) -> web.StreamResponse:
        response = await begin_stream(request)
        await response.write(delta('"completion_tokens": 99'))
        timings = {"cache_n": 3, "prompt_n": 4, "predicted_n": 5, "draft_n": 6, "draft_n_accepted": 2}
        await response.write(f"data: {json.dumps({'timings': timings})}\n\n".encode())
        return response

    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "c2VjcmV0" * 900}}
    body = BODY | {"messages": [{"role": "user", "content": [{"text": "secret"}, image]}], "user": "someone"}
    async with gateway_to(
        engine, recorder=(recorder := Recorder(tmp_path)), record_text=record_text
    ) as gateway:
        await (await gateway.http.post(CHAT, json=body, headers={"X-Session-Id": "someone"})).read()
    [batch] = batches(recorder)
    [outcome], [request] = batch.outcomes, batch.requests
    assert (request["input_tokens"], request["output_tokens"], outcome.drafted, outcome.accepted) == (
        7,
        5,
        6,
        2,
    )
    assert 0 < outcome.ttft <= outcome.e2e and not outcome.failed
    assert ("secret" in str(batch), "c2VjcmV0" in str(batch), "someone" in str(batch)) == (
        record_text,
        record_text,
        False,
    )


async def test_an_error_within_a_stream_is_a_failure_and_a_bad_request_is_none(tmp_path) -> None:
    async def engine(request: web.Request) -> web.StreamResponse:
        if (await request.json()).get("bad"):
            return await echo(request)
        response = await begin_stream(request)
        await response.write(b'data: {"error": {"message": "out of memory"}}\n\n')
        return response

    async with gateway_to(engine, recorder=(recorder := Recorder(tmp_path))) as gateway:
        for body in (BODY, BODY | {"bad": True}):
            await (await gateway.http.post(CHAT, json=body)).read()
    assert [own.failed for batch in batches(recorder) for own in batch.outcomes] == [True]


async def test_the_spool_and_its_queue_are_bounded_and_the_newest_records_stay(tmp_path, monkeypatch) -> None:
    monkeypatch.setattr("deployer.gateway.recorder.SPOOL_BYTES", 5000)
    monkeypatch.setattr("deployer.gateway.recorder.MOST_QUEUED", 2)
    recorder, route = Recorder(tmp_path), Route(endpoint="chat", deployment_id="a", url="", live_at=0)
    for number in range(40):
        (passage := Passage()).deployment = str(number)
        for _ in range(3):
            recorder.note(route, passage, None, 10, BODY)
        await recorder.flush()
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 5000
    assert [own.deployment for own in batches(recorder)[-1].outcomes] == ["39", "39"]


@given(st.lists(st.binary(max_size=40) | st.sampled_from([delta("a"), b'"predicted_n": 1', b'"text": "\\'])))
def test_whatever_an_engine_sends_gives_a_valid_outcome(chunks: list[bytes]) -> None:
    passage = Passage()
    passage.status, passage.streamed = 200, True
    for chunk in chunks:
        passage.see(chunk)
    passage.end()
    outcome = Outcome.model_validate(passage.read()[0])
    assert outcome.failed or 0 <= (outcome.ttft or 0) <= outcome.e2e
