"""JSON objects from one a line, from an array, or from documents set one after another."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from profiler.traffic.files.source import Source

Record = dict[str, Any]
_TOO_DEEP = "the JSON is nested too deeply; 500 levels are always accepted."
_BETWEEN_RECORDS = re.compile(r"[\s,\[\]\ufeff]*")


def is_one_a_line(source: Source) -> bool:
    """Whether the file can be streamed by lines. Any other JSON is read whole."""
    first, newline, rest = re.sub(rb"\r\n?", b"\n", source.head.lstrip()).partition(b"\n")
    if not first.startswith(b"{"):
        return False
    if not newline:
        return source.first_line_fits()
    return first.rstrip().endswith(b"}") or rest.startswith(b"{")


def json_records(source: Source, skipped: Counter[str]) -> Iterator[tuple[int, Record]]:
    if is_one_a_line(source):
        for line, chunk in source.chunks():
            yield from records_of_lines(source, line, chunk, skipped)
    else:
        yield from _records_of_text(source, 1, source.decode(source.whole(), 1))


def records_of_lines(
    source: Source, first_line: int, chunk: bytes, skipped: Counter[str]
) -> Iterator[tuple[int, Record]]:
    for line, text in enumerate(source.decode(chunk, first_line).split("\n"), first_line):
        # Only the file's last line can lack its newline: a log that was copied while being written.
        if line > 1 and not chunk.endswith(b"\n") and _is_cut_off(text):
            skipped["the last line is cut off"] += 1
        else:
            yield from _records_of_text(source, line, text)


def _is_cut_off(text: str) -> bool:
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        text = text.rstrip()
        ran_out = error.pos >= len(text) or error.msg.startswith("Unterminated") or not text.endswith("}")
        return ran_out and text.lstrip().startswith("{")
    except (ValueError, RecursionError):
        return False
    return False


def _records_of_text(source: Source, line: int, text: str) -> Iterator[tuple[int, Record]]:
    """Walks an array item by item, so that each has its line and only one is in memory."""
    decoder, counted, position, open_arrays = json.JSONDecoder(), 0, 0, 0
    while gap := _BETWEEN_RECORDS.match(text, position):
        position = gap.end()
        open_arrays += gap[0].count("[") - gap[0].count("]")
        line, counted = line + text.count("\n", counted, position), position
        if position == len(text):
            break
        try:
            record, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            line += text.count("\n", counted, error.pos)
            raise source.error(f"not valid JSON at column {error.colno}: {error.msg}.", line) from None
        except RecursionError:
            raise source.error(_TOO_DEEP, line) from None
        except ValueError:
            raise source.error("a number has too many digits.", line) from None
        if not isinstance(record, dict):
            raise source.error(f"expected a JSON object, found {str(record)[:40]!r}.", line)
        yield line, record
    if open_arrays > 0:
        raise source.error("the JSON array is not closed; the file is cut off.", line)


def decoded(value: Any) -> Any:
    """A JSON column's value, which exports often write as a string."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        try:
            return json.loads(value)
        except ValueError:
            return value
    return value


def as_object(value: Any) -> Record:
    value = decoded(value)
    return value if isinstance(value, dict) else {}
