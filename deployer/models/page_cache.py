"""The kernel's copy of a model's file."""

import glob
import os
import sys
from pathlib import Path

from deployer.models.selection import PART_SUFFIX


def drop_from_page_cache(gguf: Path) -> None:
    """With its further parts. The kernel keeps the pages that a process has mapped."""
    if sys.platform != "linux":
        return
    for part in gguf.parent.glob(PART_SUFFIX.sub(r"-*-of-\2", glob.escape(gguf.name))):
        with part.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
