"""A whole service, or a lone worker, for the length of a `with` block."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from sqlalchemy.exc import SQLAlchemyError

from api.errors import ServiceError
from api.keys import reveal
from api.rest.context import Context
from api.service import defaults
from api.service.children import Child, python_module
from api.service.home import Address, Home
from api.service.http import answering
from api.service.keeper import Keeper
from api.service.logs import logging_to
from api.service.ports import listen, local_host, local_url
from api.service.sweeper import sweeping
from deployer.access import require_key_for
from store.database import Database
from store.schema import SchemaTooNewError
from store.settings import Settings
from tuner.tasks import wake_due


@dataclass(frozen=True)
class Service:
    host: str
    port: int
    gateway_port: int
    keeper: Keeper

    @property
    def url(self) -> str:
        return local_url(self.host, self.port)

    @property
    def gateway_url(self) -> str:
        return f"{local_url(self.host, self.gateway_port)}/v1"

    def wait_for_gateway(self) -> None:
        while True:
            try:
                socket.create_connection((local_host(self.host), self.gateway_port), timeout=5).close()
                return
            except OSError:
                self.keeper.check(wait_s=0.1)


@contextmanager
def run_service(
    settings: Settings,
    *,
    host: str = defaults.HOST,
    port: int = defaults.PORT,
    gateway_port: int = defaults.GATEWAY_PORT,
    or_any_port: bool = False,
    worker: bool = True,
) -> Iterator[Service]:
    """The API answers when the block begins; the children may still be starting."""
    require_key_for(host, reveal(settings.api_key), "TRIMTAB_API_KEY")
    require_key_for(host, reveal(settings.gateway_key), "TRIMTAB_GATEWAY_KEY")
    home = Home(settings.home)
    with ExitStack() as stack:
        token = stack.enter_context(home.occupied())
        listener = stack.enter_context(listen(host, port, or_any=or_any_port))
        port = listener.getsockname()[1]
        with listen(host, gateway_port, or_any=or_any_port) as probe:
            gateway_port = probe.getsockname()[1]
        stack.enter_context(logging_to(home.logs / "api.log"))
        db = stack.enter_context(_migrated(settings))
        stack.enter_context(answering(Context(settings, db, gateway_port, token), listener))
        stack.enter_context(sweeping(lambda: wake_due(db, settings)))

        gateway_flags = (f"--host={host}", f"--port={gateway_port}", f"--api={local_url(host, port)}")
        commands = {
            "gateway": python_module("deployer.gateway", *gateway_flags),
            "supervisor": python_module("deployer.supervisor"),
            **({"worker": python_module("tuner.worker")} if worker else {}),
        }
        children = [
            Child(name, command, log=home.logs / f"{name}.log", env=_child_env(settings))
            for name, command in commands.items()
        ]

        def publish(pids: dict[str, int]) -> None:
            home.publish(
                Address(url=service.url, gateway_url=service.gateway_url, pid=os.getpid(), children=pids)
            )

        service = Service(host, port, gateway_port, Keeper(children, publish))
        with service.keeper:
            yield service


@contextmanager
def run_worker(settings: Settings) -> Iterator[Keeper]:
    """A worker, and a supervisor for what it promotes. That one stands by where the home has another."""
    home = Home(settings.home)
    home.create()
    with _migrated(settings):
        children = [
            Child(
                name,
                python_module(module),
                log=home.logs / f"{name}-{os.getpid()}.log",
                env=_child_env(settings),
            )
            for name, module in (("worker", "tuner.worker"), ("supervisor", "deployer.supervisor"))
        ]
    with Keeper(children, on_change=lambda _: None) as keeper:
        yield keeper


@contextmanager
def _migrated(settings: Settings) -> Iterator[Database]:
    with ExitStack() as stack:
        try:
            db = stack.enter_context(closing(Database(settings)))
            db.migrate()
        except (SchemaTooNewError, SQLAlchemyError, ImportError) as error:
            raise ServiceError(f"cannot use the database: {error}") from error
        yield db


def _child_env(settings: Settings) -> dict[str, str]:
    """The other settings reach the children through this process's own environment."""
    return {"TRIMTAB_HOME": str(settings.home), "TRIMTAB_CACHE": str(settings.cache), "PYTHONUNBUFFERED": "1"}
