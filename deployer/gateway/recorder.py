"""Records of requests: from a bounded queue to a spool on disk. Serving never waits for it."""

import asyncio
import contextlib
import json
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deployer.gateway.passage import BYTES_PER_TOKEN, Passage
from deployer.routes import Route
from profiler.traffic.masking import SAMPLING, hashed, masked_message, masked_tools

FLUSH_S = 1.0
MOST_QUEUED = 20_000
SPOOL_BYTES = 256 * 2**20
_PROMPT_BYTES, _PROMPT_PERIOD_S = 8 * 2**20, 15.0
"""Beyond this much in a period, requests are recorded by their lengths alone."""
_NOT_KEPT = ("user", "metadata", "safety_identifier", "stream", "stream_options")

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Noted:
    passage: Passage
    model: str
    session: str | None
    size: int
    body: dict[str, Any] | None


class Recorder:
    def __init__(self, spool: Path) -> None:
        self.spool = spool
        self.key: bytes | None = None
        """The API's, so that all gateways hash alike. Until it is known, one of this process's own."""
        self._own_key = secrets.token_bytes(32)
        self._queue: dict[tuple[str, bool], list[_Noted]] = defaultdict(list)
        self._queued = self._dropped = 0
        self._period, self._bytes_left = 0.0, _PROMPT_BYTES
        self._spooled_bytes = 0

    def note(
        self, route: Route, passage: Passage, session: str | None, size: int, body: dict[str, Any]
    ) -> None:
        if passage.was_invalid:
            return
        if self._queued >= MOST_QUEUED:
            self._dropped += 1
            return
        if (period := time.monotonic() // _PROMPT_PERIOD_S) != self._period:
            self._period, self._bytes_left = period, _PROMPT_BYTES
        if kept := size <= self._bytes_left:
            self._bytes_left -= size
        known = body["model"].partition(":")[2] in route.adapters
        noted = _Noted(
            passage, body["model"] if known else route.endpoint, session, size, body if kept else None
        )
        self._queue[route.endpoint, route.record_text].append(noted)
        self._queued += 1

    async def running(self, _app: object) -> AsyncIterator[None]:
        """An aiohttp cleanup context."""

        async def flush_now_and_then() -> None:
            while True:
                await asyncio.sleep(FLUSH_S)
                await self.flush()

        self._spooled_bytes = SPOOL_BYTES  # So that what an earlier process left is counted.
        task = asyncio.create_task(flush_now_and_then())
        yield
        task.cancel()
        await self.flush()

    async def flush(self) -> None:
        queue, self._queue, self._queued = self._queue, defaultdict(list), 0
        for (endpoint, has_text), noted in queue.items():
            try:
                await asyncio.to_thread(self._write, endpoint, has_text, noted)
            except (OSError, RecursionError) as error:
                logger.warning("%d records of %s are lost: %s", len(noted), endpoint, error)
        if self._dropped:
            logger.warning("%d records are lost: their queue was full", self._dropped)
            self._dropped = 0

    def _write(self, endpoint: str, has_text: bool, noted: list[_Noted]) -> None:
        outcomes, requests, key = [], [], self.key or self._own_key
        for own in noted:
            outcome, inputs, outputs = own.passage.read()
            request = own.body and (_as_sent(own.body) if has_text else _masked(own.body, key))
            outcomes.append(outcome)
            requests.append(
                {
                    "time": own.passage.at,
                    "latency_s": own.passage.e2e,
                    "session": own.session and hashed(own.session, key),
                    "model": own.model,
                    "input_tokens": inputs or (None if request else 1 + own.size // BYTES_PER_TOKEN),
                    "output_tokens": outputs,
                    "request": request,
                }
            )
        name = f"{time.time_ns():x}{secrets.token_hex(4)}"
        batch = {
            "id": name,
            "endpoint": endpoint,
            "has_text": has_text,
            "outcomes": outcomes,
            "requests": requests,
        }
        self.spool.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial = self.spool / f"{name}.partial"
        self._spooled_bytes += partial.write_bytes(
            json.dumps(batch, ensure_ascii=False).encode(errors="replace")
        )
        partial.replace(partial.with_suffix(".json"))
        if self._spooled_bytes > SPOOL_BYTES:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        self._spooled_bytes = 0
        for path in sorted(self.spool.iterdir(), reverse=True):
            with contextlib.suppress(FileNotFoundError):
                if self._spooled_bytes > SPOOL_BYTES // 2:
                    path.unlink()
                else:
                    self._spooled_bytes += path.stat().st_size


def _as_sent(body: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in body.items() if name not in _NOT_KEPT}


def _masked(body: dict[str, Any], key: bytes) -> dict[str, Any] | None:
    messages = body.get("messages") or [{"role": "user", "content": body.get("prompt")}]
    try:
        return {
            "messages": [masked_message(message, key) for message in messages],
            "tools": masked_tools(body.get("tools"), key),
            **{name: body[name] for name in SAMPLING if isinstance(body.get(name), int | float)},
        }
    except (LookupError, TypeError, AttributeError):
        return None
