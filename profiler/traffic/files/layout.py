"""Where a file names its fields: a header under any title, a Parquet schema, or the first records."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import polars as pl

from profiler.traffic.files.json_records import json_records
from profiler.traffic.files.source import Source, fold

SEPARATORS = ",;\t| "
LINES_SEARCHED = 50


@dataclass(frozen=True)
class Layout:
    names: tuple[str, ...]
    line: int = 0
    separator: str = ","

    @cached_property
    def spellings(self) -> dict[str, str]:
        return {fold(name): name for name in reversed(self.names)}

    def has(self, *names: str) -> bool:
        return all(fold(name) in self.spellings for name in names)

    def find(self, names: Iterable[str]) -> str | None:
        """The file's spelling of the first of these names that it has."""
        return next((self.spellings[fold(name)] for name in names if self.has(name)), None)


def possible_layouts(source: Source) -> Iterator[Layout]:
    """Likeliest first. Which line is the header shows only when a format knows its names."""
    if source.kind == "parquet":
        yield Layout(tuple(scan_parquet(source).collect_schema()))
    elif source.kind == "json":
        records = islice(json_records(source, Counter()), LINES_SEARCHED)
        yield Layout(tuple(dict.fromkeys(name for _, record in records for name in record)))
    else:
        for number, line in enumerate(source.head.splitlines()[:LINES_SEARCHED], 1):
            text = line.decode(errors="replace")
            for separator in sorted(SEPARATORS, key=lambda mark: (mark == " ", -text.count(mark))):
                if names := next(csv.reader([text], delimiter=separator, skipinitialspace=True), None):
                    yield Layout(tuple(names), number, separator)


def scan_parquet(source: Source) -> pl.LazyFrame:
    try:
        with source.path.open("rb") as stream:
            compressed = stream.read(4) != b"PAR1"
        scan = pl.scan_parquet(io.BytesIO(source.whole()) if compressed else source.path, glob=False)
        scan.collect_schema()
    except pl.exceptions.PolarsError:
        raise source.error("the Parquet file is damaged or cut off.") from None
    return scan
