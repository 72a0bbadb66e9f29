"""This machine's logs and cached models, held to their limits."""

import os
import shutil
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from store.settings import Settings

DAY_S = 86400
_JUST_USED_S = 3600
"""Another home that shares the cache may be about to launch it."""


@dataclass(frozen=True)
class Removal:
    kind: str
    what: str
    bytes: int


def mark_used(folders: Iterable[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            os.utime(folder)


def remove_logs(settings: Settings, stale: Iterable[Path], *, dry_run: bool) -> Iterator[Removal]:
    """The `stale` ones, the old ones, and the first half of any that is too long."""
    yield from (remove("log", path, dry_run) for path in stale)
    oldest, limit = time.time() - settings.keep_logs_days * DAY_S, int(settings.log_limit_mib * 2**20)
    written_now = {
        settings.home / "logs" / f"{name}.log" for name in ("api", "gateway", "supervisor", "worker")
    }
    for log in (*(settings.home / "logs").rglob("*.log*"), *(settings.cache / "logs").glob("*.log")):
        with suppress(FileNotFoundError):
            if (
                (stat := log.stat()).st_mtime < oldest
                and log not in written_now
                and log.parent.name != "deployments"
            ):
                yield remove("log", log, dry_run)
            elif stat.st_size > limit:
                if not dry_run:
                    _keep_end(log, limit // 2)
                yield Removal("log", f"the start of {log}", stat.st_size - limit // 2)


def remove_models(settings: Settings, in_use: Collection[Path], *, dry_run: bool) -> Iterator[Removal]:
    """Those unused for too long, then the least recently used until the rest fit the limit."""
    folders = [f for f in (settings.cache / "models").glob("*-*") if f.is_dir()]
    sizes, now = {folder: _size(folder) for folder in folders}, time.time()
    total = sum(sizes.values())
    for folder in sorted(set(folders) - set(in_use), key=lambda folder: folder.stat().st_mtime):
        idle_s, too_many = now - folder.stat().st_mtime, total > settings.models_limit_gib * 2**30
        if idle_s > settings.keep_models_days * DAY_S or (too_many and idle_s > _JUST_USED_S):
            total -= sizes[folder]
            yield remove("model", folder, dry_run)


def remove(kind: str, path: Path, dry_run: bool) -> Removal:
    removal = Removal(kind, str(path), _size(path))
    if not dry_run and path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif not dry_run:
        path.unlink(missing_ok=True)
    return removal


def _keep_end(log: Path, size: int) -> None:
    with log.open("r+b") as file:
        file.seek(-size, os.SEEK_END)
        end = file.read(size).partition(b"\n")[2]
        file.seek(0)
        file.write(end)
        file.truncate()


def _size(path: Path) -> int:
    total = 0
    for file in (path, *path.rglob("*")):
        with suppress(FileNotFoundError):
            total += 0 if file.is_dir() else file.lstat().st_size
    return total
