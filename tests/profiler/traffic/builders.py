"""Small traces of our own."""

import json
from collections.abc import Callable
from typing import Any

from profiler.traffic.table import Traffic

Read = Callable[..., Traffic]
Row = dict[str, Any]


def jsonl(*rows: Row) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def mooncake(ms: float, tokens: int, ids: list[int]) -> Row:
    return {"timestamp": ms, "input_length": tokens, "output_length": 5, "hash_ids": ids}


def weka_call(t: float, ids: list[int], **more: Any) -> Row:
    return {"t": t, "type": "n", "in": 64 * len(ids), "out": 7, "hash_ids": ids, "api_time": 1} | more


def subagent(t: float, *calls: Row, status: str = "completed") -> Row:
    return {"t": t, "type": "subagent", "status": status, "requests": calls}


def weka(*entries: Row) -> Row:
    return {"id": "trace", "block_size": 64, "hash_id_scope": "local", "requests": entries}


def span(name: str, parent: str, attributes: Row) -> Row:
    pairs = [
        {"key": key, "value": {"intValue" if isinstance(value, int) else "stringValue": str(value)}}
        for key, value in attributes.items()
    ]
    times = {"startTimeUnixNano": "1750000000000000000", "endTimeUnixNano": "1750000002000000000"}
    return {"traceId": "t", "spanId": name, "parentSpanId": parent, "attributes": pairs} | times


def otlp(*spans: Row) -> Row:
    return {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}


def user(text: str) -> Row:
    return {"role": "user", "content": text}
