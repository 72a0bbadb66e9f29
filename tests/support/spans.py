"""An OTLP export, as an exporter writes it in JSON."""

import json


def otlp_export(numbers, text="question", input_tokens=300):
    def span(n):
        messages = [
            {"role": "system", "content": f"{text} " * 60},
            {"role": "user", "content": f"{n} {text} " * 20},
        ]
        attributes = {
            "gen_ai.operation.name": {"stringValue": "chat"},
            "gen_ai.usage.input_tokens": {"intValue": str(input_tokens)},
            "gen_ai.usage.output_tokens": {"intValue": "20"},
            "gen_ai.conversation.id": {"stringValue": f"{text}-{n}"},
            "gen_ai.input.messages": {"stringValue": json.dumps(messages)},
            "gen_ai.tool.definitions": {"stringValue": json.dumps([{"type": "function", "name": text}])},
            "gen_ai.request.stop": {"stringValue": text},
            "note": {"stringValue": text},
        }
        return {
            "traceId": f"{n + 1:032x}",
            "spanId": f"{n + 1:016x}",
            "name": text,
            "startTimeUnixNano": str((1_700_000_000 + n) * 10**9),
            "endTimeUnixNano": str((1_700_000_001 + n) * 10**9),
            "attributes": [{"key": key, "value": value} for key, value in attributes.items()],
        }

    return {"resourceSpans": [{"scopeSpans": [{"spans": list(map(span, numbers))}]}]}
