import os
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import httpx
import pytest

from api.rest.context import Context
from api.service.home import Address, Home
from api.service.http import answering
from api.service.ports import listen, local_url
from store.database import Database
from store.settings import Settings


@pytest.fixture
def settings(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Settings:
    """In the environment too, where commands and their children read it."""
    for name in [name for name in os.environ if name.startswith("TRIMTAB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TRIMTAB_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TRIMTAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return Settings()


@pytest.fixture
def context(settings: Settings, stack, monkeypatch) -> Iterator[Context]:
    for name, value in stack.items():
        monkeypatch.setenv(name, value)
    settings = settings.model_copy(
        update={name: getattr(Settings(), name) for name in ("database_url", "broker_url")}
    )
    with Home(settings.home).occupied() as token, closing(Database(settings)) as db:
        db.migrate()
        yield Context(settings, db, gateway_port=18701, token=token)


@pytest.fixture
def api(context: Context, monkeypatch: pytest.MonkeyPatch) -> Iterator[httpx.Client]:
    """A client of the home's service, which has its API and no children."""
    monkeypatch.setattr("api.rest.runs.POLL_S", 0.02)
    with listen("127.0.0.1", 0, or_any=False) as listener:
        url = local_url(*listener.getsockname())
        Home(context.settings.home).publish(Address(url=url, gateway_url="", pid=os.getpid(), children={}))
        with (
            answering(context, listener),
            httpx.Client(base_url=f"{url}/api/v1", trust_env=False, timeout=60) as client,
        ):
            yield client
