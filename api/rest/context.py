"""What every route is given."""

import threading
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request

from store.database import Database
from store.settings import Settings


@dataclass(frozen=True)
class Context:
    settings: Settings
    db: Database
    gateway_port: int
    token: str = field(repr=False)
    """Whoever sends it can read the home, and so may name local paths and any engine flag."""
    closing: threading.Event = field(default_factory=threading.Event)
    """Set when the service stops, so that open event streams end."""


async def _context(request: Request) -> Context:
    context: Context = request.app.state.context
    return context


Given = Annotated[Context, Depends(_context)]
