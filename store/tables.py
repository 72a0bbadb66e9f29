"""The tables. JSON columns hold models that the packages above define and validate."""

import time
import uuid
from typing import Any, ClassVar

from sqlalchemy import JSON, Double, ForeignKey, MetaData, Text, UniqueConstraint
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

Document = dict[str, Any]


def new_id() -> str:
    return uuid.uuid4().hex[:16]


class Base(DeclarativeBase):
    """Every `*_at` and `*_until` column is Unix time."""

    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_name)s",
            "ix": "ix_%(table_name)s_%(column_0_name)s",
        }
    )
    type_annotation_map: ClassVar = {Document: JSON(none_as_null=True), float: Double, str: Text}


class StoredTraffic(Base):
    __tablename__ = "traffic"

    id: Mapped[str] = mapped_column(primary_key=True)
    """Derived from the content, so that the same upload gets the same id."""
    blob: Mapped[str]
    profile: Mapped[Document]
    created_at: Mapped[float] = mapped_column(default=time.time)


class Endpoint(Base):
    __tablename__ = "endpoints"

    name: Mapped[str] = mapped_column(primary_key=True)
    spec: Mapped[Document]
    created_at: Mapped[float] = mapped_column(default=time.time)


class Run(Base):
    __tablename__ = "runs"

    id: Mapped[str] = mapped_column(primary_key=True, default=new_id)
    endpoint: Mapped[str] = mapped_column(ForeignKey("endpoints.name", ondelete="CASCADE"), index=True)
    spec: Mapped[Document]
    pinned_model: Mapped[Document]
    phase: Mapped[str] = mapped_column(default="prepare", index=True)
    activity: Mapped[str] = mapped_column(default="waiting for a worker")
    setup: Mapped[Document | None]
    baseline: Mapped[Document | None]
    confirmation: Mapped[Document | None]
    verdict: Mapped[Document | None]
    failure: Mapped[Document | None]
    spent_s: Mapped[float] = mapped_column(default=0.0)
    ticked_at: Mapped[float | None]
    created_at: Mapped[float] = mapped_column(default=time.time)
    finished_at: Mapped[float | None]


class Trial(Base):
    __tablename__ = "trials"
    __table_args__ = (UniqueConstraint("run_id", "number"),)

    id: Mapped[str] = mapped_column(primary_key=True, default=new_id)
    run_id: Mapped[str] = mapped_column(ForeignKey("runs.id", ondelete="CASCADE"))
    number: Mapped[int]
    candidate: Mapped[Document]
    result: Mapped[Document | None]
    created_at: Mapped[float] = mapped_column(default=time.time)
    finished_at: Mapped[float | None]


class Event(Base):
    __tablename__ = "events"

    id: Mapped[int] = mapped_column(primary_key=True)
    run_id: Mapped[str] = mapped_column(ForeignKey("runs.id", ondelete="CASCADE"), index=True)
    message: Mapped[str]
    created_at: Mapped[float] = mapped_column(default=time.time)


class Job(Base):
    __tablename__ = "jobs"
    __table_args__ = (UniqueConstraint("run_id", "kind", "subject"),)

    id: Mapped[str] = mapped_column(primary_key=True, default=new_id)
    run_id: Mapped[str] = mapped_column(ForeignKey("runs.id", ondelete="CASCADE"))
    kind: Mapped[str]
    subject: Mapped[str] = mapped_column(default="")
    """What it works on, such as a trial's id. A run has one job of a kind for a subject."""
    state: Mapped[str] = mapped_column(default="queued", index=True)
    """queued, leased, done or cancelled."""
    epoch: Mapped[int] = mapped_column(default=0)
    """Raised by every claim. A holder's writes count only while its epoch is the latest."""
    expiries: Mapped[int] = mapped_column(default=0)
    """How often a holder died with the lease."""
    holder: Mapped[str | None]
    device: Mapped[str | None] = mapped_column(unique=True)
    """Set while leased; being unique, it is the lease on the device."""
    leased_until: Mapped[float | None]
    woken_at: Mapped[float | None]
    created_at: Mapped[float] = mapped_column(default=time.time)


class Deployment(Base):
    __tablename__ = "deployments"

    id: Mapped[str] = mapped_column(primary_key=True, default=new_id)
    endpoint: Mapped[str] = mapped_column(ForeignKey("endpoints.name", ondelete="CASCADE"), index=True)
    run_id: Mapped[str] = mapped_column(ForeignKey("runs.id", ondelete="CASCADE"))
    machine: Mapped[str]
    recipe: Mapped[Document]
    state: Mapped[str] = mapped_column(default="starting", index=True)
    """starting, live, draining, retired or failed."""
    url: Mapped[str | None]
    """Where its engine answers; None while no engine runs."""
    error: Mapped[str | None]
    created_at: Mapped[float] = mapped_column(default=time.time)
    live_at: Mapped[float | None]
    retired_at: Mapped[float | None]


class PublishedRoutes(Base):
    """One row: the route table as last handed out, kept so that each change gets a higher version."""

    __tablename__ = "published_routes"

    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    content: Mapped[Document]


class Gateway(Base):
    __tablename__ = "gateways"

    name: Mapped[str] = mapped_column(primary_key=True)
    acknowledgement: Mapped[Document]
    seen_at: Mapped[float]
