"""Traffic that is pushed by OTLP over HTTP."""

import asyncio
import gzip
import io
import json
import zlib
from typing import Annotated, Any

from fastapi import APIRouter, Header, HTTPException, Path, Query, Request, Response
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import DecodeError
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from api.rest.admission import PUSH_LIMIT
from api.rest.context import Given
from api.rest.uploads import TrafficUpload
from search_space.errors import BadInputError
from tuner import uploads
from tuner.spec import NAME_PATTERN

JSON, PROTOBUF = "application/json", "application/x-protobuf"
_CONTENT = {
    JSON: {"schema": {"type": "object"}, "example": {"resourceSpans": []}},
    PROTOBUF: {"schema": {"type": "string", "format": "binary"}},
}

router = APIRouter(prefix="/streams/{stream}", tags=["streams"])
Stream = Annotated[str, Path(pattern=NAME_PATTERN, examples=["chat"], description="Best an endpoint's name.")]


@router.post(
    "/v1/traces",
    response_class=Response,
    responses={200: {"content": _CONTENT}},
    openapi_extra={"requestBody": {"required": True, "content": _CONTENT}},
)
async def push_spans(
    stream: Stream,
    request: Request,
    context: Given,
    record_text: Annotated[
        bool, Header(alias="X-Trimtab-Record-Text", description="Keep the prompts' text.")
    ] = False,
) -> Response:
    """An OTLP exporter's endpoint is this path without `/v1/traces`."""
    if (kind := request.headers.get("content-type", "").partition(";")[0].strip().lower()) not in _CONTENT:
        raise HTTPException(415, f"Send {JSON} or {PROTOBUF}.")
    body, is_gzip = await request.body(), request.headers.get("content-encoding", "").lower() == "gzip"
    export = await asyncio.to_thread(_decoded, body, kind, is_gzip)
    await asyncio.to_thread(
        uploads.push, context.db, context.settings, stream, export, record_text=record_text
    )
    return Response(b"{}" if kind == JSON else b"", media_type=kind)


@router.post("/traffic", status_code=201)
def take_traffic(
    stream: Stream, context: Given, hours: Annotated[float, Query(gt=0, le=24 * 366)] = 24
) -> TrafficUpload:
    """Store what was pushed in the last hours as traffic, to tune on."""
    traffic = uploads.read_stream(context.db, context.settings, stream, hours)
    traffic_id, profile = uploads.store_traffic(context.db, context.settings, traffic)
    return TrafficUpload(id=traffic_id, profile=profile)


def _decoded(body: bytes, kind: str, is_gzip: bool) -> Any:
    try:
        if is_gzip and len(body := gzip.GzipFile(fileobj=io.BytesIO(body)).read(PUSH_LIMIT + 1)) > PUSH_LIMIT:
            raise HTTPException(413, f"Unpacked, the body is larger than {PUSH_LIMIT // 2**20} MiB.")
        # TracesData is an export request in all but name, and spares the import of gRPC's stubs.
        return json.loads(body) if kind == JSON else MessageToDict(TracesData.FromString(body))
    except (OSError, EOFError, zlib.error, ValueError, RecursionError, DecodeError):
        raise BadInputError(f"the body is not {kind}{' in gzip' * is_gzip}") from None
