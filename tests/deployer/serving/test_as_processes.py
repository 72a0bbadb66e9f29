"""The gateway and the supervisor as the processes that they are, around a real database."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import openai
import psutil
import pytest
from aiohttp import web

from deployer.processes import GuardedProcess, free_port, wait_until_ready
from deployer.routes import Acknowledgement
from deployer.routing import acknowledge, is_routed, route_table
from store.database import Database
from store.settings import Settings
from tests.deployer.serving.helpers import deploy, eventually, row, serving

GATEWAY = [sys.executable, "-P", "-m", "deployer.gateway"]
KEYS = {"TRIMTAB_API_KEY": "api-secret", "TRIMTAB_GATEWAY_KEY": "gateway-secret"}
SUPERVISOR = """
import logging, sys
from deployer.supervisor.service import serve
from store.settings import Settings
from tests.deployer.serving.helpers import prepare_tiny

logging.basicConfig(level=logging.INFO)
serve(Settings(home=sys.argv[1], database_url=None), prepare_tiny)
"""


def routes_api(db: Database) -> web.Application:
    async def routes(request: web.Request) -> web.Response:
        assert request.headers["Authorization"] == "Bearer api-secret"
        if request.method == "GET":
            return web.json_response(route_table(db).model_dump())
        acknowledge(db, Acknowledgement.model_validate(await request.json()))
        return web.Response(status=204)

    app = web.Application()
    app.add_routes([web.get("/api/v1/routes", routes), web.post("/api/v1/routes/ack", routes)])
    return app


@contextmanager
def supervisor(settings: Settings, log: Path) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-c", SUPERVISOR, str(settings.home)]
    with log.open("wb") as output, subprocess.Popen(command, stderr=output) as process:
        try:
            yield process
        finally:
            process.kill()


async def tokens(stream: openai.AsyncStream[openai.types.Completion]) -> list[str]:
    return [chunk.choices[0].text async for chunk in stream]


@pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of its /v1/completions call.
async def test_a_stream_outlasts_a_promotion_and_the_gateway_outlasts_the_api(
    db: Database, settings: Settings, tmp_path: Path
) -> None:
    port, finish, log = free_port(), tmp_path / "finish", tmp_path / "gateway.log"
    url = f"http://127.0.0.1:{port}"
    client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="gateway-secret", max_retries=0)
    complete = client.completions.create
    deploy(db, "old")
    with supervisor(settings, tmp_path / "supervisor.log"):
        async with serving(routes_api(db)) as api:
            command = [*GATEWAY, "--port", str(port), "--api", api, "--home", str(settings.home)]
            with GuardedProcess(command, log=log, env=KEYS) as gateway:
                await eventually(lambda: is_routed(db, "old"))
                await wait_until_ready(gateway, f"{url}/healthz")
                held = await complete(model="chat", prompt=str(finish), stream=True)
                deploy(db, "new")
                await eventually(lambda: is_routed(db, "new"))
                assert await tokens(await complete(model="chat", prompt="", stream=True)) == ["new", "new"]
                assert row(db, "old").state == "draining"
                finish.touch()
                assert await tokens(held) == ["old", "old"]
                await eventually(lambda: row(db, "old").state == "retired")
                gateway.stop(grace_s=60)
                assert gateway.poll() == 0

        with GuardedProcess(command, log=log, env=KEYS) as gateway:
            await wait_until_ready(gateway, f"{url}/healthz")
            assert await tokens(await complete(model="chat", prompt="", stream=True)) == ["new", "new"]
            await eventually(lambda: "serving route table" in log.read_text())
    assert "secret" not in log.read_text()
    await client.close()


async def test_a_second_supervisor_stands_by_and_each_ends_cleanly(
    db: Database, settings: Settings, tmp_path: Path
) -> None:
    deploy(db, "slow", wait_for=tmp_path / "never")
    deploy(db, "a")
    log = tmp_path / "second.log"
    with supervisor(settings, tmp_path / "first.log") as first:
        await eventually(lambda: row(db, "a").url)
        with supervisor(settings, log) as second:
            await eventually(lambda: "standing by" in log.read_text())
            assert psutil.Process(second.pid).children() == []
            for process, number in [(first, signal.SIGTERM), (second, signal.SIGINT)]:
                owner = psutil.Process(process.pid)
                await eventually(lambda owner=owner: owner.children() and row(db, "a").url)
                engines = owner.children(recursive=True)
                process.send_signal(number)
                assert process.wait() == 0
                assert not any(engine.is_running() for engine in engines)
    assert (row(db, "a").state, row(db, "a").url, row(db, "slow").state) == ("live", None, "starting")


@pytest.mark.parametrize(
    ("host", "cause"), [("0.0.0.0", "TRIMTAB_GATEWAY_KEY"), ("127.0.0.1", "cannot listen")]
)
def test_a_gateway_that_may_not_listen_says_why(host: str, cause: str, tmp_path: Path) -> None:
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        options = ["--host", host, "--port", str(port), "--api", f"http://127.0.0.1:{port}"]
        env = os.environ | {"TRIMTAB_GATEWAY_KEY": "", "TRIMTAB_HOME": str(tmp_path)}
        ended = subprocess.run([*GATEWAY, *options], env=env, capture_output=True, text=True)
    assert ended.returncode == 2
    assert cause in ended.stderr
    assert "Traceback" not in ended.stderr
