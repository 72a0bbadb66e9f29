"""Following, reading and cancelling a run."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Depends, Header, HTTPException
from fastapi.sse import EventSourceResponse, ServerSentEvent
from sqlalchemy import select

from api.rest.context import Given
from api.schemas import RunEvent
from store.database import Database
from store.tables import Event, Run
from tuner import submission, views
from tuner.report import ENDED, Progress, Report, TrialView

# Benchmarks share this machine's cores, so a stream looks at the database no more often than this.
POLL_S = 1.0

router = APIRouter(prefix="/runs/{run_id}", tags=["runs"])


def _known_run(run_id: str, context: Given) -> str:
    with context.db.read() as session:
        if session.scalar(select(Run.id).where(Run.id == run_id)) is None:
            raise HTTPException(404, f"There is no run {run_id!r}.")
    return run_id


RunId = Annotated[str, Depends(_known_run)]


@router.get("")
def get_progress(run: RunId, context: Given) -> Progress:
    return views.progress(context.db, run)


@router.get("/trials")
def list_trials(run: RunId, context: Given) -> list[TrialView]:
    return views.report(context.db, run).trials


@router.get("/report")
def get_report(run: RunId, context: Given) -> Report:
    """All that is known so far. It is final once the run has ended."""
    return views.report(context.db, run)


@router.post("/cancel")
def cancel_run(run: RunId, context: Given) -> Progress:
    """A run that has ended stays as it is."""
    submission.cancel(context.db, run)
    return views.progress(context.db, run)


@router.get("/events", response_class=EventSourceResponse)
async def stream_events(
    run: RunId, context: Given, last_event_id: Annotated[int, Header(ge=0, lt=2**63)] = 0
) -> AsyncIterator[ServerSentEvent]:
    """A `message` for each event after Last-Event-ID, `progress` every second, and `end` with the run."""
    while not context.closing.is_set():
        progress, events = await asyncio.to_thread(_news, context.db, run, last_event_id)
        for event in events:
            last_event_id = event.id
            yield ServerSentEvent(event="message", id=str(event.id), data=event)
        if progress.phase in ENDED:
            yield ServerSentEvent(event="end", data=progress)
            return
        yield ServerSentEvent(event="progress", data=progress)
        await asyncio.sleep(POLL_S)


def _news(db: Database, run_id: str, after: int) -> tuple[Progress, list[RunEvent]]:
    # Progress comes first, so that a run seen to have ended has all its events read.
    progress = views.progress(db, run_id)
    with db.read() as session:
        rows = session.scalars(
            select(Event).where(Event.run_id == run_id, Event.id > after).order_by(Event.id)
        )
        return progress, [RunEvent.model_validate(row, from_attributes=True) for row in rows]
