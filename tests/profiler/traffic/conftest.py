from itertools import count
from pathlib import Path
from typing import Any

import pytest

from profiler.traffic.reading import read_traffic
from profiler.traffic.table import Traffic
from tests.profiler.traffic.builders import Read


@pytest.fixture
def read(tmp_path: Path) -> Read:
    """Reads each content from a file whose name gives no hint of its format."""
    numbers = count()

    def read_contents(*contents: str | bytes, **options: Any) -> Traffic:
        paths = [tmp_path / f"trace{next(numbers)}" for _ in contents]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_traffic(paths, **options)

    return read_contents
