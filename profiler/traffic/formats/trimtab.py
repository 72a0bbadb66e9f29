"""Trimtab's own JSONL: one request a line, with its whole prompt or only its token counts."""

from collections.abc import Iterator, Mapping

import polars as pl

from profiler.traffic.files.json_records import Record
from profiler.traffic.files.layout import Layout
from profiler.traffic.files.source import Source, fold
from profiler.traffic.formats.base import Format, TraceFile
from profiler.traffic.formats.calls import Call, read_calls
from profiler.traffic.formats.chat import sent_messages, tool_list

FIELDS = {
    "time": ("time", "timestamp", "start_time", "started_at", "arrival_time", "created_at", "created", "ts"),
    "session": ("session", "session_id", "conversation_id"),
    "wait": ("wait", "wait_s"),
    "latency": ("latency_s",),
    "model": ("model", "model_name"),
    "input_tokens": ("input_tokens", "prompt_tokens", "input_length"),
    "output_tokens": ("output_tokens", "completion_tokens", "output_length"),
    "messages": ("messages", "prompt"),
    "tools": ("tools",),
}
"""Each field with the names under which it is found without a mapping."""


def field_names(layout: Layout, mapping: Mapping[str, str]) -> dict[str, str]:
    return {field: mapping.get(field) or layout.find(names) or names[0] for field, names in FIELDS.items()}


def calls_of_rows(file: TraceFile, rows: Iterator[Record]) -> Iterator[Call]:
    names = {field: fold(name) for field, name in field_names(file.layout, file.reading.columns).items()}
    for row in rows:
        values = {field: row.get(name) for field, name in names.items()}
        messages = sent_messages(values["messages"])
        if messages is None and values["input_tokens"] in (None, ""):
            file.skip("neither messages nor an input length")
            continue
        yield Call(
            file.line,
            time=values["time"],
            wait_s=values["wait"],
            latency_s=values["latency"],
            session=values["session"],
            model=values["model"],
            input_tokens=values["input_tokens"],
            output_tokens=values["output_tokens"],
            messages=messages,
            tools=tool_list(values["tools"]),
            settings=row,
        )


def read_rows(file: TraceFile) -> pl.DataFrame:
    return read_calls(file, calls_of_rows(file, file.records()))


def _recognises(source: Source, layout: Layout) -> bool:
    return source.kind == "json" and (layout.has("messages") or layout.has("input_tokens"))


TRIMTAB = Format("trimtab", _recognises, read_rows)
