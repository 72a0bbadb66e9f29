"""Questions of the Berkeley Function Calling Leaderboard, as requests that offer tools."""

from collections.abc import Iterator
from typing import Any

from profiler.traffic.files.json_records import Record, decoded
from profiler.traffic.formats.base import Format, TraceFile
from profiler.traffic.formats.calls import Call, read_calls
from profiler.traffic.formats.chat import Message, sent_messages, tool_list

_JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}


def question_of(row: Record) -> tuple[list[Message] | None, list[Any] | None]:
    """Its messages and its tools. Servers refuse dots in a function's name."""
    functions = [
        function | {"name": function["name"].replace(".", "_"), "parameters": _schema(function["parameters"])}
        for function in decoded(row["function"])
    ]
    return sent_messages(decoded(row["question"])[0]), tool_list(functions)


def _calls(file: TraceFile) -> Iterator[Call]:
    for messages, tools in map(question_of, file.records()):
        if messages:
            yield Call(file.line, messages=messages, tools=tools)
        else:
            file.skip("an empty question")


def _schema(value: Any) -> Any:
    """BFCL names Python's types where JSON Schema has its own."""
    if isinstance(value, list):
        return [_schema(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _JSON_TYPES.get(item, item) if key == "type" and isinstance(item, str) else _schema(item)
        for key, item in value.items()
    }


BFCL = Format(
    "bfcl",
    lambda source, layout: source.kind != "text" and layout.has("question", "function"),
    lambda file: read_calls(file, _calls(file)),
)
