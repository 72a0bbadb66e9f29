"""What happened to an endpoint: kept as its history, and told to its webhooks."""

from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict, JsonValue
from sqlalchemy.orm import Session

from deployer.spec import serving_spec
from search_space.candidate import Knobs
from search_space.command import FlagChange, describe_edits
from store.json_columns import JsonColumn
from store.tables import Delivery, Deployment, Endpoint, HistoryEntry

Action = Literal[
    "created",
    "changed",
    "run_started",
    "run_finished",
    "deployed",
    "approved",
    "promoted",
    "rolled_back",
    "called_off",
    "adopted",
    "moved",
    "failed",
    "drifted",
    "regressed",
]
WEBHOOK_TYPES: dict[Action, str] = {
    "run_finished": "run.finished",
    "promoted": "endpoint.promoted",
    "adopted": "endpoint.promoted",
    "rolled_back": "endpoint.rolled_back",
    "failed": "endpoint.failed",
    "drifted": "endpoint.drifted",
    "regressed": "endpoint.regressed",
}


class Serving(BaseModel):
    engine: str
    knobs: Knobs
    edits: list[FlagChange] | None = None
    """How it differs from stock, in the engine's flags. None where an earlier version stored it."""

    def describe(self) -> str:
        return f"{self.engine} {describe_edits(self.edits, self.knobs)}"


class SettingChange(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    setting: str
    """A field of the spec, or one entry of it, as in `slo.ttft_p95`."""
    before: JsonValue
    after: JsonValue


class AuditEvent(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    action: Action
    actor: str
    """`trimtab` where it acted by itself. Otherwise what the request's X-Trimtab-Actor claims."""
    reason: str = ""
    run_id: str | None = None
    outcome: str | None = None
    """Of a run that ended: its outcome, `failed` or `cancelled`."""
    gain: float | None = None
    before: Serving | None = None
    after: Serving | None = None
    changes: list[FlagChange] | None = None
    """From `before` to `after`, in the engine's flags."""
    settings: list[SettingChange] | None = None
    """Of a change of the spec."""


class EndpointEvent(AuditEvent):
    endpoint: str


class WebhookMessage(BaseModel):
    type: str
    timestamp: str
    data: EndpointEvent


HISTORY = JsonColumn(HistoryEntry, "content", AuditEvent, action="changed", actor="")
HISTORY_ACTION = HISTORY.field("action").as_string()
CAUSE = JsonColumn(Deployment, "cause", AuditEvent, action="changed", actor="")
MESSAGE = JsonColumn(Delivery, "body", WebhookMessage)


def action_of(row: Deployment) -> Action:
    return CAUSE.readable(row).action


def record(session: Session, endpoint: str, event: AuditEvent) -> None:
    session.add(HistoryEntry(endpoint=endpoint, content=HISTORY.dump(event)))
    if kind := WEBHOOK_TYPES.get(event.action):
        data = EndpointEvent(**dict(event), endpoint=endpoint)
        body = MESSAGE.dump(WebhookMessage(type=kind, timestamp=datetime.now(UTC).isoformat(), data=data))
        urls = serving_spec(session.get_one(Endpoint, endpoint)).webhooks
        session.add_all(Delivery(endpoint=endpoint, url=url, body=body) for url in urls)
