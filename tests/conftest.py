import itertools
from contextlib import ExitStack

import psycopg
import pytest
from hypothesis import settings

from deployer.processes import GuardedProcess
from shipping.servers import Servers
from store.settings import Settings
from tests.support.homes import until

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

CACHE = Settings().cache
_numbers = itertools.count()


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    """Real PostgreSQL and Redis, for all tests that do not kill them."""
    folder = tmp_path_factory.mktemp("servers")
    own = Servers(folder, CACHE, print)
    with ExitStack() as running:
        for name, command in own.commands.items():
            quick = ["-c", "fsync=off"] if name == "database" else []
            running.enter_context(GuardedProcess([*command, *quick], log=folder / f"{name}.log"))
        until(lambda: "ready to accept connections" in (folder / "database.log").read_text())
        yield own


@pytest.fixture(params=["embedded", "fleet"])
def stack(request) -> dict[str, str]:
    """The settings of an empty database and its broker, as variables."""
    if request.param == "embedded":
        return {}
    own, name = request.getfixturevalue("servers"), f"test_{next(_numbers)}"
    with psycopg.connect(own.database_url(), autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return {"TRIMTAB_DATABASE_URL": own.database_url(name), "TRIMTAB_BROKER_URL": own.broker_url}
