"""What is noted of one request as its answer passes. Parsing it would cost more than relaying it."""

import re
import time
from collections import deque

_OUTPUT = re.compile(rb'"(?:content|reasoning_content|reasoning|text|arguments)": ?"((?:[^"\\]++|\\.)++)"')
_COUNT = re.compile(
    rb'"(prompt_tokens|completion_tokens|prompt_n|cache_n|predicted_n|draft_n|draft_n_accepted)":'
    rb" ?(\d{1,9})\b"
)
_ERROR = re.compile(rb'^(?:error:|data: ?\{\s*"error")', re.MULTILINE)
BYTES_PER_TOKEN = 4
_TAIL_BYTES = 4096


class Passage:
    __slots__ = (
        "_began",
        "_first",
        "_output_bytes",
        "_tail",
        "at",
        "deployment",
        "e2e",
        "status",
        "streamed",
    )

    def __init__(self) -> None:
        self.at, self._began = time.time(), time.monotonic()
        self.deployment = ""
        self.status = 0
        """0 until the engine answers, and 502 if it broke off."""
        self.streamed = False
        self.e2e: float | None = None
        """None if the client left first."""
        self._first: float | None = None
        self._output_bytes = 0
        self._tail: deque[bytes] = deque(maxlen=3)

    def see(self, chunk: bytes) -> None:
        self._tail.append(chunk)
        if chunk.endswith(b"[DONE]\n\n"):  # A client may hang up on this, before the engine has closed.
            self.end()
        for text in _OUTPUT.findall(chunk):
            self._output_bytes += len(text)
            if self._first is None:
                self._first = time.monotonic() - self._began

    def end(self) -> None:
        self.e2e = time.monotonic() - self._began

    @property
    def was_invalid(self) -> bool:
        """The client's fault, and so neither an error of the engine nor traffic to tune for."""
        return 400 <= self.status < 500 and self.status != 429

    def read(self) -> tuple[dict[str, object], int | None, int | None]:
        """Its outcome, and its input and output tokens. Unreported output is estimated from its size."""
        tail = b"".join(self._tail)[-_TAIL_BYTES:]
        counts = {name.decode(): int(number) for name, number in _COUNT.findall(tail)}
        failed = self.status >= 429 or bool(self.streamed and _ERROR.search(tail))
        inputs = counts.get("prompt_tokens") or counts.get("prompt_n", 0) + counts.get("cache_n", 0) or None
        outputs = counts.get("completion_tokens") or counts.get("predicted_n")
        outputs = outputs or -(-self._output_bytes // BYTES_PER_TOKEN) or None
        ttft, e2e = (None, None) if failed else (self._first if self.streamed else None, self.e2e)
        outcome: dict[str, object] = {
            "at": self.at,
            "deployment": self.deployment,
            "failed": failed,
            "ttft": ttft,
            "tpot": (e2e - ttft) / (outputs - 1) if ttft and e2e and outputs and outputs > 1 else None,
            "e2e": e2e,
            "drafted": counts.get("draft_n", 0),
            "accepted": counts.get("draft_n_accepted", 0),
        }
        return outcome, inputs, outputs if e2e else None
