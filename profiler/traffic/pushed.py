"""Spans that are pushed by OTLP, cut down to what a tuning needs before they are kept."""

import hashlib
import json
from typing import Any

from profiler.traffic.files.json_records import Record
from profiler.traffic.formats.base import folded
from profiler.traffic.formats.chat import Message
from profiler.traffic.formats.otel import COUNTS, MODEL, OPERATION, SESSION
from profiler.traffic.formats.span_prompts import span_messages, span_settings, span_tools
from profiler.traffic.formats.spans import Span, spans_of
from search_space.errors import BadInputError

_PIECE = 64
_SAMPLING = ("temperature", "top_p", "max_tokens")


def reduce_spans(export: Record, key: bytes | None) -> Record:
    """As a Jaeger trace. With a `key`, text becomes keyed hashes of the same length and sharing."""
    try:
        return {"traceID": "pushed", "spans": [_reduced(span, key) for span in spans_of(folded(export))]}
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError, OverflowError):
        # Without the cause, which could quote a prompt.
        raise BadInputError("the body is not an OTLP export of spans") from None


def _reduced(span: Span, key: bytes | None) -> Record:
    tags: Record = {
        name: int(span.attributes[name]) for name in COUNTS if span.attributes.get(name) is not None
    }
    if tags or span.first(*OPERATION):
        messages, tools, settings = span_messages(span), span_tools(span), span_settings(span)
        session = span.first(*SESSION)
        if key:
            messages = messages and [_masked_message(message, key) for message in messages]
            tools, session = _masked(tools, key), session and _hashed(str(session), key)
            settings = {name: float(settings[name]) for name in _SAMPLING if settings.get(name) is not None}
        tags |= {OPERATION[0]: span.first(*OPERATION), MODEL[0]: span.first(*MODEL), SESSION[0]: session}
        tags |= {"gen_ai.input.messages": messages, "gen_ai.tool.definitions": tools, "error": span.failed}
        tags |= {f"gen_ai.request.{name}": value for name, value in settings.items() if name != "model"}
    return {
        "traceID": span.trace,
        "spanID": span.id,
        "references": [{"refType": "CHILD_OF", "spanID": span.parent}] if span.parent else [],
        "startTime": span.start_ns // 1000,
        "duration": None if span.duration_ns is None else span.duration_ns // 1000,
        "tags": [{"key": name, "value": value} for name, value in tags.items() if value is not None],
    }


def _masked_message(message: Message, key: bytes) -> Message:
    """Its parts and tool calls become one text, since their names and keys are the user's too."""
    rest = {name: value for name, value in message.items() if name not in ("role", "content") and value}
    content = message.get("content") or ""
    text = (content if isinstance(content, str) else json.dumps(content)) + (json.dumps(rest) if rest else "")
    return {"role": message["role"], "content": _stand_in(text, key)}


def _masked(tools: list[Any] | None, key: bytes) -> list[Any] | None:
    return tools and [
        {"type": "function", "function": {"name": _stand_in(json.dumps(tool), key)}} for tool in tools
    ]


def _stand_in(text: str, key: bytes) -> str:
    """Each piece is hashed with all before it, so equal beginnings stay equal."""
    running, pieces = hashlib.blake2b(key=key[:64], digest_size=8), []
    for start in range(0, len(text), _PIECE):
        running.update((piece := text[start : start + _PIECE]).encode(errors="replace"))
        pieces.append((running.hexdigest() * 4)[: len(piece)])
    return "".join(pieces)


def _hashed(text: str, key: bytes) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), key=key[:64], digest_size=12).hexdigest()
