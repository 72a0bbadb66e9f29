"""Spans that are pushed by OTLP, cut down to what a tuning needs before they are kept."""

from profiler.traffic.files.json_records import Record
from profiler.traffic.formats.base import folded
from profiler.traffic.formats.otel import COUNTS, MODEL, OPERATION, SESSION
from profiler.traffic.formats.span_prompts import span_messages, span_settings, span_tools
from profiler.traffic.formats.spans import Span, spans_of
from profiler.traffic.masking import SAMPLING, hashed, masked_message, masked_tools
from search_space.errors import BadInputError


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
            messages = messages and [masked_message(message, key) for message in messages]
            tools, session = masked_tools(tools, key), session and hashed(str(session), key)
            settings = {name: float(settings[name]) for name in SAMPLING if settings.get(name) is not None}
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
