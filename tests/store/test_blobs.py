import hashlib

import pytest
from sqlalchemy import func, select, true

from store.blobs import delete_unused, keep_blobs, put_blob, read_blob
from store.tables import BlobChunk


def test_the_same_content_is_one_blob(db, tmp_path):
    (tmp_path / "trace").write_bytes(data := b"traffic" * 400_000)
    with db.write() as session, (tmp_path / "trace").open("rb") as file:
        assert (
            put_blob(session, file) == put_blob(session, data) == (digest := hashlib.sha256(data).hexdigest())
        )
    with db.read() as session:
        assert read_blob(session, digest) == data
        assert session.scalar(select(func.count()).select_from(BlobChunk)) == 3


def test_only_what_nothing_uses_is_deleted(db):
    with db.write() as session:
        kept, dropped = put_blob(session, b"kept"), put_blob(session, b"dropped")
        keep_blobs(session, [kept], "chat", "run")
    with db.write() as session:
        assert delete_unused(session, true()) == [len(b"dropped")]
        assert read_blob(session, kept) == b"kept"
        with pytest.raises(LookupError):
            read_blob(session, dropped)
