"""Stored traffic: files that were uploaded, and streams of spans that were pushed."""

import gzip
import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import select

from profiler.traffic.files.json_records import Record
from profiler.traffic.profile import Profile, profile_traffic
from profiler.traffic.pushed import reduce_spans
from profiler.traffic.reading import read_traffic
from profiler.traffic.table import Traffic
from store.blobs import delete_unused, put_blob
from store.database import Database, insert_new
from store.home import create_home, hash_key
from store.settings import Settings
from store.tables import Blob, Push, StoredTraffic
from tuner.errors import ConflictError, NotFoundError

ID_CHARS = 32
SCRATCH_PREFIX = ".upload-"


@contextmanager
def scratch_folder(settings: Settings) -> Iterator[Path]:
    """Under the home, since the system's may be too small. A service clears them as it starts."""
    with tempfile.TemporaryDirectory(dir=create_home(settings), prefix=SCRATCH_PREFIX) as folder:
        yield Path(folder)


def store_traffic(
    db: Database, settings: Settings, traffic: Traffic, profile: Profile | None = None
) -> tuple[str, Profile]:
    profile = profile or profile_traffic(traffic)
    with scratch_folder(settings) as folder:
        traffic.save(saved := folder / "traffic.parquet")
        with saved.open("rb") as file, db.write() as session:
            digest = put_blob(session, file)
            insert_new(
                session,
                StoredTraffic,
                id=digest[:ID_CHARS],
                blob=digest,
                profile=profile.model_dump(mode="json"),
            )
    return digest[:ID_CHARS], profile


def stored_profile(db: Database, traffic_id: str) -> Profile:
    with db.read() as session:
        if (stored := session.get(StoredTraffic, traffic_id)) is None:
            raise NotFoundError(f"There is no traffic {traffic_id!r}.")
    return Profile.model_validate(stored.profile)


def delete_upload(db: Database, upload_id: str) -> None:
    """Of traffic or of a text."""
    with db.write() as session:
        traffic = session.get(StoredTraffic, upload_id)
        if session.get(Blob, digest := traffic.blob if traffic else upload_id) is None:
            raise NotFoundError(f"There is no upload {upload_id!r}.")
        if not delete_unused(session, Blob.digest == digest):
            raise ConflictError(
                "An endpoint or one of its runs uses this upload. Delete the endpoint instead."
            )
    db.scrub()


def push(db: Database, settings: Settings, stream: str, export: Record, *, record_text: bool) -> None:
    """A span that arrives twice is counted once when the stream is read."""
    reduced = reduce_spans(export, None if record_text else hash_key(settings))
    if reduced["spans"]:
        line = gzip.compress(json.dumps(reduced).encode() + b"\n", compresslevel=3)
        with db.write() as session:
            session.add(Push(stream=stream, spans=line, has_text=record_text))


def read_stream(db: Database, settings: Settings, stream: str, hours: float) -> Traffic:
    """What arrived in the last hours. It has text only if all of it came with text."""
    recent = select(Push.spans, Push.has_text).where(
        Push.stream == stream, Push.created_at > time.time() - hours * 3600
    )
    with scratch_folder(settings) as folder:
        with_text = set()
        with (path := folder / "spans.jsonl").open("wb") as file, db.read() as session:
            for spans, has_text in session.execute(recent.order_by(Push.id).execution_options(yield_per=100)):
                file.write(gzip.decompress(spans))
                with_text.add(has_text)
        if not with_text:
            raise NotFoundError(f"Nothing was pushed to {stream!r} in the last {hours:g} hours.")
        traffic = read_traffic([path], format="otel", label="the pushed spans")
    return traffic if all(with_text) else traffic.without_text()
