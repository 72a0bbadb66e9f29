"""Files named by the SHA-256 of their content. They lie in the database, since machines share no disk."""

import hashlib
import io
import time
from collections.abc import Collection

from sqlalchemy import ColumnElement, delete, exists, insert, select, update
from sqlalchemy.orm import Session

from store.database import insert_new
from store.tables import Blob, BlobChunk, BlobUse

CHUNK_BYTES = 1 << 20


def put_blob(session: Session, source: io.BufferedReader | bytes) -> str:
    """A file must not change meanwhile. Storing a blob again renews its age."""
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    digest = hashlib.file_digest(file, "sha256").hexdigest()
    if insert_new(session, Blob, digest=digest, size=file.seek(0, io.SEEK_END), stored_at=time.time()):
        file.seek(0)
        for number, data in enumerate(iter(lambda: file.read(CHUNK_BYTES), b"")):
            session.execute(insert(BlobChunk).values(digest=digest, number=number, data=data))
    else:
        session.execute(update(Blob).filter_by(digest=digest).values(stored_at=time.time()))
    return digest


def read_blob(session: Session, digest: str) -> bytes:
    chunks = session.scalars(select(BlobChunk.data).filter_by(digest=digest).order_by(BlobChunk.number)).all()
    if not chunks:
        raise LookupError(f"there is no blob {digest}")
    return b"".join(chunks)


def keep_blobs(session: Session, digests: Collection[str], endpoint: str, run_id: str | None) -> None:
    session.add_all(BlobUse(digest=digest, endpoint=endpoint, run_id=run_id) for digest in digests)


def delete_unused(session: Session, which: ColumnElement[bool]) -> list[int]:
    """Returns their sizes."""
    unused = ~exists().where(BlobUse.digest == Blob.digest)
    return list(session.scalars(delete(Blob).where(which, unused).returning(Blob.size)))
