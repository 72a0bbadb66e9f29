"""A run's traffic, ready to replay."""

from functools import lru_cache
from pathlib import Path

from profiler.replay.script import Script, Shaping, write_script
from profiler.traffic.grouping import to_workload
from profiler.traffic.reading import read_traffic
from profiler.traffic.table import Traffic
from store.blobs import Blobs
from store.database import Database
from store.settings import Settings
from store.tables import StoredTraffic
from tuner.spec import TuneSpec


def load_script(db: Database, settings: Settings, spec: TuneSpec, context: int | None) -> Script:
    blobs = Blobs(settings)
    with db.read() as session:
        path = blobs.path(session.get_one(StoredTraffic, spec.traffic).blob) if spec.traffic else None
    text = blobs.path(spec.text).read_text(encoding="utf-8-sig") if spec.text else None
    return _script(path, Shaping(spec.shrink, spec.max_wait, context, spec.prefix_hit_ratio, text))


@lru_cache(maxsize=2)
def _script(path: Path | None, shaping: Shaping) -> Script:
    traffic = Traffic.load(path) if path else read_traffic([Path("chat")])
    return write_script(to_workload(traffic), shaping)
