"""What the gateways saw: stored, and read back as outcomes or as traffic."""

import gzip
import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pydantic import TypeAdapter
from pydantic_core import PydanticSerializationError, to_json
from sqlalchemy import select
from sqlalchemy.orm import Session

from deployer.routes import Batch, Outcome
from profiler.traffic.formats.chat import request_settings, sent_messages, tool_list
from profiler.traffic.profile import Profile, profile_traffic
from profiler.traffic.reading import read_traffic
from profiler.traffic.table import Traffic
from store.database import Database, insert_new
from store.settings import Settings
from store.tables import Endpoint, Served
from tuner.uploads import scratch_folder

MOST_REQUESTS = 20_000
_STRETCHES = 4
_MOST_BYTES = 512 * 2**20
_OUTCOMES = TypeAdapter(list[Outcome])
_COUNTS, _LARGEST_COUNT = ("input_tokens", "output_tokens"), 2**24


@dataclass(frozen=True)
class Recent:
    traffic: Traffic
    profile: Profile


def store_batch(db: Database, batch: Batch) -> None:
    """Of an endpoint that is gone nothing is kept, and no text of one that no longer asks for it."""
    with db.read() as session:
        endpoint = session.get(Endpoint, batch.endpoint)
    has_text = batch.has_text and bool(endpoint and endpoint.spec.get("record_text"))
    rows = (
        _row(own, outcome.at, with_request=has_text == batch.has_text)
        for own, outcome in zip(batch.requests, batch.outcomes, strict=False)
    )
    stored = {
        "first_at": min(outcome.at for outcome in batch.outcomes),
        "count": len(batch.outcomes),
        "outcomes": gzip.compress(_OUTCOMES.dump_json(batch.outcomes, exclude_defaults=True), 3),
        "requests": gzip.compress("".join(f"{json.dumps(row)}\n" for row in rows if row).encode(), 3),
    }
    with db.write() as session:
        if session.get(Endpoint, batch.endpoint, with_for_update={"read": True, "key_share": True}):
            insert_new(session, Served, id=batch.id, endpoint=batch.endpoint, has_text=has_text, **stored)


def outcomes(
    session: Session, endpoint: str, since: float, until: float = 2.0**33, most: int = MOST_REQUESTS
) -> list[Outcome]:
    """The latest, where there are very many."""
    found: list[Outcome] = []
    # A batch begins with its longest request, which may have begun well before the others.
    own = select(Served.outcomes).where(
        Served.endpoint == endpoint, Served.created_at >= since, Served.first_at < until
    )
    for packed in session.scalars(own.order_by(Served.first_at.desc()).limit(most)):
        found += (o for o in _OUTCOMES.validate_json(gzip.decompress(packed)) if since <= o.at < until)
        if len(found) >= most:
            break
    return found


def served_traffic(db: Database, settings: Settings, endpoint: str, window_s: float) -> Recent | None:
    """Of a busy endpoint, stretches from all over the window are laid end to end."""
    with db.read() as session, scratch_folder(settings) as folder:
        own = select(Served.id, Served.first_at, Served.count, Served.has_text).filter_by(endpoint=endpoint)
        batches = session.execute(
            own.where(Served.first_at > time.time() - window_s).order_by(Served.first_at)
        ).all()
        counts, starts = np.array([b[2] for b in batches]), np.array([b[1] for b in batches])
        stretches = list(_stretches(counts)) if batches else []
        with (path := folder / "requests.jsonl").open("w", encoding="utf-8") as file:
            skipped_s, ended = 0.0, None
            for number, stretch in enumerate(stretches, start=1):
                skipped_s += starts[stretch[0]] - (ended or starts[stretch[0]])
                for place in stretch:
                    packed = session.scalar(select(Served.requests).filter_by(id=batches[place].id))
                    for row in map(json.loads, gzip.decompress(packed or b"").splitlines()):
                        file.write(json.dumps(row | {"time": row["time"] - skipped_s}) + "\n")
                    ended = starts[place]
                    if file.tell() > _MOST_BYTES * number / len(stretches):
                        break
        if not path.stat().st_size:
            return None
        traffic = read_traffic([path], format="trimtab", time_unit="s", label="the live traffic")
    traffic = traffic if all(batch.has_text for batch in batches) else traffic.without_text()
    note = (
        f"This is live traffic: {len(traffic):,} of the {counts.sum():,} requests that the gateway last saw."
    )
    traffic = replace(traffic, notes=(note, *traffic.notes))
    profile = profile_traffic(traffic)
    if len(traffic) < counts.sum() and profile.arrivals and (span_s := float(starts[-1] - starts[0])):
        steps = np.histogram(starts, len(profile.arrivals.timeline), weights=counts)[0]
        profile.arrivals.timeline = (steps * len(steps) / span_s).tolist()
        profile.duration_s, profile.requests_per_s = span_s, float(counts.sum()) / span_s
    return Recent(traffic, profile)


def _stretches(counts: Any) -> Iterator[Sequence[int]]:
    """Whole stretches keep sessions and shared prefixes together, which single requests would not."""
    before = np.cumsum(counts) - counts
    if (total := int(counts.sum())) <= MOST_REQUESTS:
        yield range(len(counts))
        return
    size = MOST_REQUESTS // _STRETCHES
    for first in np.linspace(0, total - size, _STRETCHES):
        if places := np.flatnonzero((before >= first) & (before < first + size)).tolist():
            yield places


def _row(record: dict[str, Any], at: float, *, with_request: bool) -> dict[str, Any] | None:
    """Only what the reader takes, since one row that it refused would hide all the others."""
    row: dict[str, Any] = {"time": at}
    row |= {name: n for name in _COUNTS if type(n := record.get(name)) is int and 0 <= n < _LARGEST_COUNT}
    row |= {name: text for name in ("session", "model") if isinstance(text := record.get(name), str)}
    if isinstance(latency_s := record.get("latency_s"), float) and 0 <= latency_s < _LARGEST_COUNT:
        row["latency_s"] = latency_s
    try:
        request = record["request"] if with_request else {}
        to_json(request)  # It refuses what is nested deeper than the reader goes.
        tools = tool_list(request.get("tools"))
        if messages := sent_messages(request.get("messages") or request.get("prompt")):
            row |= request_settings(request, has_tools=bool(tools)) | {"messages": messages, "tools": tools}
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, PydanticSerializationError):
        pass
    return row if row.keys() & {"messages", "input_tokens"} else None
