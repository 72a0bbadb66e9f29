"""Files named by the SHA-256 of their content."""

import hashlib
import io
import os
import re
import tempfile
from pathlib import Path
from typing import BinaryIO

from store.home import create_home
from store.settings import Settings

CHUNK_BYTES = 1 << 20


class Blobs:
    """A blob is whole or absent, and is on disk by the time its digest is returned."""

    def __init__(self, settings: Settings) -> None:
        self._folder = create_home(settings) / "blobs"
        self._folder.mkdir(mode=0o700, exist_ok=True)

    def put_file(self, path: Path) -> str:
        with path.open("rb") as source:
            return self._put(source)

    def put_bytes(self, data: bytes) -> str:
        return self._put(io.BytesIO(data))

    def path(self, digest: str) -> Path:
        if not re.fullmatch(r"[0-9a-f]{64}", digest):
            raise ValueError(f"not a blob's digest: {digest!r}")
        return self._folder / digest

    def _put(self, source: BinaryIO) -> str:
        descriptor, name = tempfile.mkstemp(dir=self._folder, suffix=".partial")
        partial = Path(name)
        try:
            # Hashed while copied, so that the name is true even of a source that changes.
            digest = hashlib.sha256()
            with os.fdopen(descriptor, "wb") as copy:
                while chunk := source.read(CHUNK_BYTES):
                    digest.update(chunk)
                    copy.write(chunk)
                copy.flush()
                os.fsync(descriptor)
            partial.replace(self.path(digest.hexdigest()))
        finally:
            partial.unlink(missing_ok=True)
        self._sync_folder()
        return digest.hexdigest()

    def _sync_folder(self) -> None:
        descriptor = os.open(self._folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
