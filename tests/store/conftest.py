from pathlib import Path

import pytest

from store.settings import Settings


@pytest.fixture
def settings(tmp_path: Path, stack) -> Settings:
    return Settings(home=tmp_path / "a home?", database_url=stack.get("TRIMTAB_DATABASE_URL"))
