"""A replay's requests in flight: its primers, and the bound that keeps a full engine from thrashing."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Sequence

from profiler.concurrency import cancel_all
from profiler.replay.client import Body, Client, Record

_TICK_S, _LONGEST_PRIMING_S = 0.05, 300.0
_FEWEST_AT_ONCE = 8
_KEPT_SHARE, _AT_THE_LIMIT = 0.9, 0.96
_REAL_GROWTH = 1.03
"""A full cache holds a few more requests whenever they happen to be shorter."""


class Crowd:
    """Once priming has filled an engine's KV cache, further requests wait here. The wait counts as theirs.

    A full engine preempts requests and computes them again, and so delivers less than just short of that.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._primers: dict[asyncio.Task[None], Record] = {}
        self._in_flight, self._bound = 0, math.inf
        self.filled_by: int | None = None
        """How many requests filled the KV cache, if priming got that far."""
        self._held: deque[asyncio.Future[None]] = deque()

    @property
    def is_empty(self) -> bool:
        return not self._in_flight

    async def stream(self, body: Body, record: Record) -> None:
        if self._in_flight >= self._bound:
            self._held.append(turn := asyncio.get_running_loop().create_future())
            await turn  # It takes the place of the one that woke it.
        else:
            self._in_flight += 1
        try:
            await self._client.stream(body, record)
        finally:
            self._make_room()

    async def prime(self, bodies: Sequence[Callable[[], Body]], most_sequences: int | None) -> list[Record]:
        """Starts them a few at a time, until all stream or the engine has no room for more."""
        left, waiting, clock = deque(bodies), set[asyncio.Task[None]](), self._client.clock
        at_once, deadline = max(_FEWEST_AT_ONCE, len(bodies) // 20), clock.now() + _LONGEST_PRIMING_S
        peak = grown_to = ended_by_then = 0
        while (left or waiting) and clock.now() < deadline:
            while left and len(waiting) < at_once:
                record = Record(clock.now())
                task = asyncio.create_task(self.stream(left.popleft()(), record))
                self._primers[task] = record
                waiting.add(task)
            await clock.sleep_until(clock.now() + _TICK_S)
            waiting = {task for task in waiting if not (task.done() or self._primers[task].deltas)}
            streaming = self._in_flight - len(waiting)
            ended = len(self._primers) - self._in_flight
            peak = max(peak, streaming)
            if streaming > _REAL_GROWTH * grown_to:
                grown_to, ended_by_then = streaming, ended
            elif waiting and ended - ended_by_then > max(_FEWEST_AT_ONCE, peak // 20):
                # One starts only as another ends. At its limit of sequences, an engine merely queues.
                if most_sequences and not _AT_THE_LIMIT * most_sequences - 1 <= peak <= most_sequences:
                    self.filled_by, self._bound = peak, max(1, round(_KEPT_SHARE * peak))
                break
        await cancel_all(waiting)
        return [record for task, record in self._primers.items() if task not in waiting]

    async def stop(self) -> None:
        await cancel_all(self._primers)

    def _make_room(self) -> None:
        while self._held and self._in_flight <= self._bound:
            if not (turn := self._held.popleft()).done():
                turn.set_result(None)
                return
        self._in_flight -= 1
