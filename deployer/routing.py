"""The database's side of routing: the table for the gateways, and what they have acknowledged."""

import time

from sqlalchemy import delete, func, select, update
from sqlalchemy.orm import Session

from deployer.routes import Acknowledgement, Canary, Route, RouteTable
from store.database import Database, insert_new
from store.tables import Deployment, Endpoint, Gateway, PublishedRoutes

GATEWAY_GONE_AFTER_S = 60.0


def route_table(db: Database) -> RouteTable:
    """The live deployments that have a URL. The version is raised if they changed since the last call."""
    with db.read() as session:
        published = RouteTable.model_validate(session.scalars(select(PublishedRoutes.content)).one())
        if _current_table(session, published.version) == published:
            return published
    with db.write() as session:
        row = session.scalars(select(PublishedRoutes).with_for_update()).one()
        published = RouteTable.model_validate(row.content)
        table = _current_table(session, published.version)
        if table != published:
            table.version += 1
            row.content = table.model_dump()
        return table


def acknowledge(db: Database, ack: Acknowledgement) -> None:
    now = time.time()
    with db.write() as session:
        heard = {"acknowledgement": ack.model_dump(), "seen_at": now}
        if not insert_new(session, Gateway, name=ack.gateway, **heard):
            session.execute(update(Gateway).filter_by(name=ack.gateway).values(heard))
        # Only while one gateway is heard does another's silence mean that it is gone, and not the API.
        session.execute(delete(Gateway).where(Gateway.seen_at < now - GATEWAY_GONE_AFTER_S))


def is_routed(db: Database, deployment_id: str) -> bool:
    """Whether the deployment is live, and a gateway has acknowledged a table with its present URL."""
    with db.read() as session:
        url = session.scalar(select(Deployment.url).filter_by(id=deployment_id, state="live"))
        return url is not None and any(ack.routed.get(deployment_id) == url for ack in _acks(session))


def is_drained(db: Database, deployment_id: str, *, since_version: int) -> bool:
    """Whether every gateway is done with a deployment that has been out of the table since that version.

    The version matters: an acknowledgement from before the deployment went live does not hold it either.
    """
    with db.read() as session:
        acks = _acks(session)
    return bool(acks) and all(
        ack.version >= since_version and deployment_id not in [*ack.routed, *ack.finishing] for ack in acks
    )


def _acks(session: Session) -> list[Acknowledgement]:
    return [Acknowledgement.model_validate(ack) for ack in session.scalars(select(Gateway.acknowledgement))]


def _current_table(session: Session, version: int) -> RouteTable:
    serving = session.execute(
        select(Deployment, Endpoint.spec)
        .join(Endpoint)
        .where(Deployment.state.in_(["live", "canary"]), Deployment.url.is_not(None))
        .where(func.coalesce(Deployment.paused_until, 0) < time.time())
        .order_by(Deployment.endpoint, Deployment.id)
    ).all()
    canaries = {
        row.endpoint: Canary(deployment_id=row.id, url=row.url, share=row.canary["share"])
        for row, _ in serving
        if row.state == "canary" and row.canary
    }
    routes = [
        Route(
            endpoint=row.endpoint,
            deployment_id=row.id,
            url=row.url,
            live_at=row.live_at or 0.0,
            canary=canaries.get(row.endpoint),
            adapters=tuple(row.recipe.get("models", {}).get("adapters", ())),
            **{name: spec[name] for name in ("record_text", "max_in_flight", "max_queue") if name in spec},
        )
        for row, spec in serving
        if row.state == "live"
    ]
    unserved = select(Endpoint.name, Endpoint.spec["fallback_url"].as_string()).order_by(Endpoint.name)
    rows = session.execute(unserved.where(Endpoint.name.not_in([route.endpoint for route in routes]))).all()
    fallbacks = {name: url.rstrip("/").removesuffix("/v1") for name, url in rows if url}
    return RouteTable(
        version=version, routes=routes, unavailable=[name for name, _ in rows], fallbacks=fallbacks
    )
