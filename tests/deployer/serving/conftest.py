import socket
from collections.abc import Iterator
from pathlib import Path

import pytest

from store.database import Database
from store.settings import Settings
from store.tables import Endpoint, Run


@pytest.fixture
def settings(tmp_path: Path) -> Settings:
    (tmp_path / "home").mkdir()
    (tmp_path / "home" / "machine").write_text(socket.gethostname())
    return Settings(home=tmp_path / "home", database_url=None)


@pytest.fixture
def db(settings: Settings) -> Iterator[Database]:
    """A database with the endpoint "chat" and its run "run"."""
    db = Database(settings)
    db.migrate()
    with db.write() as session:
        session.add(Endpoint(name="chat", spec={}))
        session.flush()
        session.add(Run(id="run", endpoint="chat", spec={}, pinned_model={}))
    yield db
    db.close()
