"""Draft the next migration from the models: `python -m migrations "Add a column"`."""

import sys
import tempfile
from pathlib import Path

from alembic import command
from alembic.script import ScriptDirectory

from store.database import Database
from store.schema import alembic_config
from store.settings import Settings


def draft(message: str) -> None:
    with tempfile.TemporaryDirectory() as home:
        db = Database(Settings(home=Path(home), database_url=None))
        db.migrate()
        with db.engine.begin() as connection:
            config = alembic_config(connection)
            number = int(ScriptDirectory.from_config(config).get_current_head() or 0) + 1
            command.revision(config, message, autogenerate=True, rev_id=f"{number:04}")
        db.close()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    draft(sys.argv[1])
