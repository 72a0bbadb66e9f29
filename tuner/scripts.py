"""A run's traffic, ready to replay."""

from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path

from profiler.replay.script import Script, Shaping, write_script
from profiler.traffic.grouping import to_workload
from profiler.traffic.profile import Profile, profile_traffic
from profiler.traffic.reading import read_traffic
from profiler.traffic.table import Traffic
from store.blobs import read_blob
from store.database import Database
from store.tables import StoredTraffic
from tuner.spec import TuneSpec
from tuner.uploads import stored_profile

_ASSUMED = Path("chat")


def load_script(db: Database, spec: TuneSpec, context: int | None) -> Script:
    return _script(
        db, spec.traffic, spec.text, Shaping(spec.shrink, spec.max_wait, context, spec.prefix_hit_ratio)
    )


def profile_of(db: Database, spec: TuneSpec) -> Profile:
    return stored_profile(db, spec.traffic) if spec.traffic else assumed_profile()


@cache
def assumed_profile() -> Profile:
    return profile_traffic(read_traffic([_ASSUMED]))


@lru_cache(maxsize=2)
def _script(db: Database, traffic_id: str | None, text_id: str | None, shaping: Shaping) -> Script:
    """Kept in memory alone, so that a worker's disk never holds the text."""
    with db.read() as session:
        saved = read_blob(session, session.get_one(StoredTraffic, traffic_id).blob) if traffic_id else None
        text = read_blob(session, text_id).decode("utf-8-sig", errors="replace") if text_id else None
    traffic = Traffic.load(saved) if saved else read_traffic([_ASSUMED])
    return write_script(to_workload(traffic), replace(shaping, text=text))
