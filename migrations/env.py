"""Alembic's entry point. `store.schema` hands it a connection that is locked and in a transaction."""

from typing import Literal

from alembic import context

from store.tables import Base, StorableText


def as_plain_text(kind: str, item: object, _: object) -> str | Literal[False]:
    """A revision must not import the models, which will change after it."""
    return "sa.Text()" if isinstance(item, StorableText) else False


context.configure(
    render_item=as_plain_text,
    connection=context.config.attributes["connection"],
    target_metadata=Base.metadata,
    render_as_batch=True,
)
context.run_migrations()
