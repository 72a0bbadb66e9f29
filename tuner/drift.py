"""An endpoint's pushed traffic against the traffic that it was tuned on."""

from sqlalchemy import select

from deployer.history import Happening, record
from profiler.traffic.drift import Drift, compare
from profiler.traffic.profile import profile_traffic
from search_space.errors import BadInputError
from store.database import Database, lock
from store.settings import Settings
from store.tables import Endpoint, Push, Run
from tuner.errors import NotFoundError
from tuner.uploads import read_stream, stored_profile

WINDOW_HOURS = 24.0


def endpoint_drift(db: Database, settings: Settings, name: str, other_traffic: str | None = None) -> Drift:
    """Against `other_traffic` if given, else the last day's pushes to the stream of the endpoint's name."""
    new = stored_profile(db, other_traffic) if other_traffic else None
    try:
        if (tuned_on := _tuned_on(db, name)) is None:
            return Drift(drifted=False, reasons=[], notes=["It has not been tuned on any traffic."])
        return compare(
            stored_profile(db, tuned_on),
            new or profile_traffic(read_stream(db, settings, name, WINDOW_HOURS)),
        )
    except (NotFoundError, BadInputError) as error:
        return Drift(drifted=False, reasons=[], notes=[str(error)])


def announce_drift(db: Database, settings: Settings) -> None:
    """Once for each traffic that an endpoint was tuned on."""
    with db.read() as session:
        pushed_to = select(Endpoint.name, Endpoint.drift_told).where(Endpoint.name.in_(select(Push.stream)))
        endpoints = session.execute(pushed_to).all()
    for name, told in endpoints:
        if (tuned_on := _tuned_on(db, name)) not in (None, told) and (
            drift := endpoint_drift(db, settings, name)
        ).drifted:
            with db.write() as session:
                if (endpoint := lock(session, Endpoint, name)) and endpoint.drift_told != tuned_on:
                    endpoint.drift_told = tuned_on
                    record(
                        session,
                        name,
                        Happening(action="drifted", actor="trimtab", reason="; ".join(drift.reasons)),
                    )


def _tuned_on(db: Database, name: str) -> str | None:
    with db.read() as session:
        latest = select(Run.spec).filter_by(endpoint=name, phase="finished").order_by(Run.id.desc()).limit(1)
        traffic: str | None = (session.scalar(latest) or {}).get("traffic")
    return traffic
