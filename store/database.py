"""Connections and transactions, on SQLite or PostgreSQL."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url
from sqlalchemy.orm import Session

from store.home import create_home
from store.settings import Settings

SQLITE_BUSY_TIMEOUT_S = 60


class Database:
    """May be shared between threads, but not carried across a fork."""

    def __init__(self, settings: Settings) -> None:
        home = create_home(settings)
        if settings.database_url:
            url = make_url(settings.database_url.get_secret_value())
        else:
            url = URL.create("sqlite", database=str(home / "trimtab.db"))
        is_sqlite = url.get_backend_name() == "sqlite"
        self.engine = _sqlite_engine(url) if is_sqlite else create_engine(url, pool_pre_ping=True)
        self._writer = self.engine.execution_options(writes=True)

    def migrate(self) -> None:
        """Bring the schema up to date, or raise `store.schema.SchemaTooNewError`."""
        from store.schema import upgrade  # Alembic is slow to import, and most processes never migrate.

        upgrade(self._writer)

    @contextmanager
    def write(self) -> Iterator[Session]:
        """One transaction, committed unless the block raises. On SQLite it excludes all other writers."""
        with Session(self._writer, expire_on_commit=False) as session, session.begin():
            yield session

    @contextmanager
    def read(self) -> Iterator[Session]:
        """A session that commits nothing. The rows that it loaded stay readable afterwards."""
        with Session(self.engine, autoflush=False) as session:
            yield session

    def close(self) -> None:
        self.engine.dispose()


def _sqlite_engine(url: URL) -> Engine:
    engine = create_engine(url, connect_args={"timeout": SQLITE_BUSY_TIMEOUT_S}, max_overflow=-1)

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        connection.isolation_level = None  # The driver would begin late, and not at all for DDL.
        connection.execute("PRAGMA foreign_keys = ON")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        # A transaction that takes the write lock late fails at once if another wrote meanwhile.
        writes = connection.get_execution_options().get("writes")
        connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")

    return engine
