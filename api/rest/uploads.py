"""Traffic and text, streamed to disk and kept as blobs."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request

from api.rest.context import Given
from api.schemas import Upload
from api.texts import read_text
from profiler.traffic.profile import Profile, profile_traffic
from profiler.traffic.reading import read_traffic
from store.blobs import Blobs
from store.tables import StoredTraffic

ID_CHARS = 32
FILE_BODY: dict[str, Any] = {
    "requestBody": {
        "required": True,
        "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
    }
}

router = APIRouter(tags=["uploads"])


class TrafficUpload(Upload):
    profile: Profile


async def _body_on_disk(request: Request, context: Given) -> AsyncIterator[Path]:
    """In a private folder of its own under the home, since the system's may be too small."""
    with tempfile.TemporaryDirectory(dir=context.settings.home, prefix=".upload-") as folder:
        path = Path(folder) / "body"
        with path.open("wb") as file:
            async for chunk in request.stream():
                await asyncio.to_thread(file.write, chunk)
        yield path


Body = Annotated[Path, Depends(_body_on_disk, scope="function")]


@router.post("/traffic", status_code=201, openapi_extra=FILE_BODY)
def upload_traffic(
    body: Body,
    context: Given,
    format: Annotated[str | None, Query(description="The format, instead of recognising it.")] = None,
    model: Annotated[str | None, Query(description="Keep only the requests made to this model.")] = None,
    store_text: Annotated[bool, Query(description="False keeps lengths, times and sharing alone.")] = True,
) -> TrafficUpload:
    traffic = read_traffic([body], format=format, model=model, label="the upload")
    if not store_text:
        traffic = traffic.without_text()
    profile = profile_traffic(traffic)
    traffic.save(saved := body.with_name("traffic.parquet"))
    digest = Blobs(context.settings).put_file(saved)
    with context.db.write() as session:
        session.merge(
            StoredTraffic(id=digest[:ID_CHARS], blob=digest, profile=profile.model_dump(mode="json"))
        )
    return TrafficUpload(id=digest[:ID_CHARS], profile=profile)


@router.post("/texts", status_code=201, openapi_extra=FILE_BODY)
def upload_text(body: Body, context: Given) -> Upload:
    """Real text in UTF-8, to fill the prompts of traffic that has none."""
    read_text(body, called="the upload")
    return Upload(id=Blobs(context.settings).put_file(body))
