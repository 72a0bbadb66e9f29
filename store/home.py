"""The folder in which a service keeps its state."""

import os
import secrets
import shutil
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

from store.settings import Settings


def create_home(settings: Settings) -> Path:
    """A new home is private, since it holds prompts. One that exists keeps its owner's choice."""
    settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
    return settings.home


def machine_name(settings: Settings) -> str:
    """Names this home in the fleet. A container's host name changes, and homes may share one."""
    return _kept(settings, "machine", f"{socket.gethostname()}-{secrets.token_hex(3)}")


def hash_key(settings: Settings) -> bytes:
    """Keys the hashes of prompts. It stays out of the database, whose reader could else confirm a guess."""
    return _kept(settings, "hash.key", secrets.token_hex(32)).encode()


def free_bytes(folder: Path) -> int:
    """On the disk that holds the folder, or will once it is made."""
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free


def disk_problem(settings: Settings) -> str | None:
    for name, folder in (("home", settings.home), ("cache", settings.cache)):
        if (free_mib := free_bytes(folder) // 2**20) < settings.least_free_mib:
            return f"the disk of its {name} has {free_mib} MiB free; `trimtab gc` there may make room"
    return None


def _kept(settings: Settings, name: str, new: str) -> str:
    path = create_home(settings) / name
    if not path.exists():
        with tempfile.NamedTemporaryFile("w", dir=settings.home) as draft, suppress(FileExistsError):
            draft.write(new)
            draft.flush()
            os.fsync(draft.fileno())
            path.hardlink_to(draft.name)  # Of processes that race, one wins, and all read its value.
    return path.read_text()
