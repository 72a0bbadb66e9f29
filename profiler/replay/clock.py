"""The time by which a replay runs."""

import asyncio
import bisect
import time


class Clock:
    """Stands still while its engine is frozen, so that arrivals, waits and latencies never see the pause."""

    def __init__(self) -> None:
        self._paused_s = 0.0
        self._paused_at: float | None = None
        self._pauses: list[tuple[float, float, float]] = []
        """When each ended, when it had begun, and how long the clock had stood before."""
        self._running = asyncio.Event()
        self._running.set()
        self._alarms: set[asyncio.Future[None]] = set()

    def now(self) -> float:
        return (self._paused_at or time.monotonic()) - self._paused_s

    def at(self, moment: float) -> float:
        """What it showed at a past moment of `time.monotonic`, which is all that another process knows."""
        place = bisect.bisect(self._pauses, (moment,))
        if place < len(self._pauses):
            _, began, paused_s = self._pauses[place]
            return min(moment, began) - paused_s
        return min(moment, self._paused_at or moment) - self._paused_s

    def pause(self) -> None:
        if self._paused_at is None:
            self._paused_at = time.monotonic()
            self._running.clear()

    def resume(self) -> None:
        if self._paused_at is not None:
            now = time.monotonic()
            self._pauses.append((now, self._paused_at, self._paused_s))
            self._paused_s += now - self._paused_at
            self._paused_at = None
            self._running.set()

    def skip_to(self, moment: float) -> None:
        """Jumps ahead, and lets every sleeper look at the time again."""
        if self._paused_at is not None or (gap_s := moment - self.now()) <= 0:
            return
        now = time.monotonic()
        self._pauses.append((now, now, self._paused_s))
        self._paused_s -= gap_s
        for alarm in self._alarms:
            alarm.set_result(None)
        self._alarms.clear()

    async def sleep_until(self, moment: float) -> None:
        await asyncio.sleep(0)
        while (left_s := moment - self.now()) > 0 or self._paused_at is not None:
            if self._paused_at is None:
                await self._sleep_unless_skipped(left_s)
            else:
                await self._running.wait()

    async def _sleep_unless_skipped(self, seconds: float) -> None:
        self._alarms.add(alarm := asyncio.get_running_loop().create_future())
        try:
            await asyncio.wait([alarm], timeout=seconds)
        finally:
            self._alarms.discard(alarm)
