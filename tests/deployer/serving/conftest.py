import socket
from pathlib import Path

import pytest

from store.settings import Settings


@pytest.fixture
def settings(tmp_path: Path) -> Settings:
    (tmp_path / "home").mkdir()
    (tmp_path / "home" / "machine").write_text(socket.gethostname())
    return Settings(home=tmp_path / "home", database_url=None)
