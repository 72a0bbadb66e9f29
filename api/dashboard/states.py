"""An endpoint's state in one word, and what a user can do about it."""

from dataclasses import dataclass
from typing import Literal, Self

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from api.schemas import EndpointView
from store.tables import Deployment
from tuner.records import RunState
from tuner.report import ENDED
from tuner.rollout import recommendation

Tone = Literal["good", "busy", "warn", "bad", "plain"]


def state_of(endpoint: EndpointView) -> tuple[str, Tone]:
    run, serving, successor = endpoint.run, endpoint.deployment, endpoint.successor
    if serving and serving.error:
        return "down", "bad"
    if successor:
        return f"canary at {successor.share:.0%}" if successor.share else "starting", "busy"
    if run and run.phase not in ENDED:
        return "live, tuning" if serving and serving.state == "live" else "tuning", "busy"
    if run and run.outcome == "recommended" and run.best:
        winner = (run.best.engine, run.best.knobs)
        if not serving or (serving.run_id <= run.id and (serving.engine, serving.knobs) != winner):
            return "winner waiting", "warn"
    if serving:
        return "live" if serving.state == "live" else "served by you", "good"
    return ("run failed", "bad") if run and run.phase == "failed" else ("not served", "plain")


@dataclass(frozen=True)
class Choices:
    waiting: RunState | None
    """The run whose winner can be approved."""
    can_roll_back: bool

    @classmethod
    def of(cls, session: Session, endpoint: EndpointView) -> Self:
        undone = Deployment.rolled_back_at.is_not(None)
        changes = select(func.count()).where(
            Deployment.endpoint == endpoint.name,
            Deployment.live_at.is_not(None),
            Deployment.cause["action"].as_string().in_(["promoted", "adopted"]),
            ~undone,
        )
        is_changing = bool(endpoint.successor and endpoint.deployment)
        return cls(recommendation(session, endpoint.name), is_changing or bool(session.scalar(changes)))
