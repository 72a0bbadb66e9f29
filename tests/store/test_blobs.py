import errno
import hashlib
import os
from pathlib import Path

import pytest

from store.blobs import Blobs
from store.settings import Settings


def test_the_same_content_is_one_blob(settings: Settings, tmp_path: Path) -> None:
    blobs, data = Blobs(settings), b"traffic" * 400_000
    (tmp_path / "trace").write_bytes(data)
    digest = blobs.put_file(tmp_path / "trace")
    assert digest == blobs.put_bytes(data) == hashlib.sha256(data).hexdigest()
    assert blobs.path(digest).read_bytes() == data
    assert list(blobs.path(digest).parent.iterdir()) == [blobs.path(digest)]


def test_a_full_disk_leaves_no_part_behind(settings: Settings, monkeypatch: pytest.MonkeyPatch) -> None:
    def full(_: int) -> None:
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        Blobs(settings).put_bytes(b"traffic")
    assert list((settings.home / "blobs").iterdir()) == []


@pytest.mark.parametrize("digest", ["", "../trimtab.db", "a" * 63, "a" * 64 + "\n"])
def test_only_a_digest_becomes_a_path(settings: Settings, digest: str) -> None:
    with pytest.raises(ValueError, match="digest"):
        Blobs(settings).path(digest)
