"""The database's side of routing: the table for the gateways, and what they have acknowledged."""

import time

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from deployer.routes import Acknowledgement, Route, RouteTable
from store.database import Database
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
        session.merge(Gateway(name=ack.gateway, acknowledgement=ack.model_dump(), seen_at=now))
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
    live = session.execute(
        select(Deployment.endpoint, Deployment.id, Deployment.url, Deployment.live_at)
        .filter_by(state="live")
        .order_by(Deployment.endpoint, Deployment.id)
    )
    routes = [
        Route(endpoint=endpoint, deployment_id=deployment_id, url=url, live_at=live_at or 0.0)
        for endpoint, deployment_id, url, live_at in live
        if url
    ]
    unavailable = set(session.scalars(select(Endpoint.name))) - {route.endpoint for route in routes}
    return RouteTable(version=version, routes=routes, unavailable=sorted(unavailable))
