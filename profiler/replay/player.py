"""Playing a plan: sessions arrive on their schedule, and each turn waits for the one before."""

import asyncio
import contextlib
import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial

from profiler.concurrency import cancel_all, together
from profiler.replay.client import Body, Client, Record, ServerError
from profiler.replay.crowd import Crowd
from profiler.replay.plan import MAIN, Entry, Plan, Visit, lane_turns
from profiler.replay.prompts import Prompter
from profiler.traffic.session import Turn

_TICK_S = 0.05
_WARMING_AT_ONCE = 4
_Ends = defaultdict[tuple[int, int], asyncio.Future[float]]
"""When each turn of a session ended, by lane and index."""


@dataclass(slots=True)
class Task:
    """A session that is played from its first turn to its last."""

    started: float
    ended: float | None = None
    failed: bool = False


@dataclass
class Replay:
    plan: Plan
    opened: float
    closed: float = math.inf
    stopped: float = math.inf
    """When the requests that were still open were cancelled."""
    filled_by: int | None = None
    records: list[Record] = field(default_factory=list)
    tasks: list[Task] = field(default_factory=list)
    lags: list[tuple[float, float]] = field(default_factory=list)
    """Each time that this process looked at the clock, and how late it or another of its pool woke."""

    def in_window(self, moment: float) -> bool:
        return self.opened <= moment < self.closed


class Player:
    def __init__(self, client: Client, prompter: Prompter, plan: Plan) -> None:
        self._client, self._prompter, self._plan = client, prompter, plan
        self._clock = client.clock
        self._replay = Replay(plan, opened=math.inf)
        self._unended, self._crowd = 0, Crowd(client)
        self._dues = Counter[float]()
        """How many requests wait for each moment."""
        self._last_stir = math.inf

    async def warm(self) -> None:
        """Gives the server the prefixes that sessions joining mid-conversation would have left with it."""
        if self._plan.streams:
            return
        joining = [(visit, entry) for visit in self._plan.visits for entry in visit.entries if entry.first]
        await together((self._warm(visit, entry) for visit, entry in joining), limit=_WARMING_AT_ONCE)

    async def play(self, on_window: Callable[[bool], None] = lambda _: None) -> Replay:
        """`on_window` is told when the timed window opens (True) and closes (False)."""
        self._client.pool.forget_losses()
        try:
            self._replay.records += await self._crowd.prime(
                [partial(self._body, turn, salt) for turn, salt in self._plan.primers],
                self._plan.most_sequences,
            )
            self._replay.filled_by = self._crowd.filled_by
            return await self._play_schedule(on_window)
        finally:
            await self._crowd.stop()

    async def _play_schedule(self, on_window: Callable[[bool], None]) -> Replay:
        plan, replay = self._plan, self._replay
        self._client.pool.take_lag_s()  # Lag from before the schedule delayed no timed request.
        begin = self._clock.now()
        replay.opened = begin + plan.lead_s
        replay.closed = replay.opened + plan.window_s
        load = asyncio.create_task(self._load(begin))
        try:
            await self._tick(lambda now: now >= replay.opened)
            on_window(True)
            await self._tick(lambda now: now >= replay.closed or (load.done() and math.isinf(plan.window_s)))
            if math.isinf(plan.window_s):
                ends = (record.ended or 0.0 for record in replay.records)
                replay.closed = math.nextafter(max(ends, default=begin), math.inf)
            on_window(False)
            await self._tick(
                lambda now: not self._unended or load.done() or now >= replay.closed + plan.drain_s
            )
            replay.stopped = self._clock.now()
        finally:
            await cancel_all([load])
        return replay

    def _body(self, turn: Turn, salt: Hashable) -> Body:
        plan, body = self._plan, self._prompter.body(turn, salt)
        if plan.sampling_seed is not None:
            body = {"seed": plan.sampling_seed} | body
        if plan.forced_tokens:
            body = _with_limit(body, plan.forced_tokens) | {"ignore_eos": True}
        if plan.salt_field and turn.body:
            # A recorded salt goes on separating its tenants.
            named = repr((salt, body.get(plan.salt_field)))
            body = body | {plan.salt_field: hashlib.sha256(named.encode()).hexdigest()}
        return body

    async def _tick(self, until: Callable[[float], bool]) -> None:
        while not until(now := self._clock.now()):
            await self._clock.sleep_until(now + _TICK_S)
            lag_s = max(self._clock.now() - now - _TICK_S, self._client.pool.take_lag_s())
            self._replay.lags.append((now, lag_s))
            if self._plan.skips_idle_time and not until(self._clock.now()):
                self._skip_idle_time()

    def _skip_idle_time(self) -> None:
        """A quiet tick first lets the engine tidy up, and each turn that was let go name its time."""
        now, replay = self._clock.now(), self._replay
        if not self._crowd.is_empty or now < self._last_stir + _TICK_S:
            return
        bounds = [bound for bound in (replay.opened, replay.closed) if now < bound < math.inf]
        self._clock.skip_to(min([*(+self._dues), *bounds], default=now))

    async def _wait_until(self, due: float) -> None:
        self._dues[due] += 1
        self._last_stir = self._clock.now()
        await self._clock.sleep_until(due)
        self._dues[due] -= 1

    async def _load(self, begin: float) -> None:
        if self._plan.streams:
            await together(map(self._visit_now, self._plan.visits), limit=self._plan.streams)
        else:
            await together([self._visit(visit, begin) for visit in self._plan.visits])

    async def _visit_now(self, visit: Visit) -> None:
        for entry in visit.entries:
            await self._warm(visit, entry)
        await self._visit(visit, self._clock.now())

    async def _warm(self, visit: Visit, entry: Entry) -> None:
        if entry.first:
            body = self._body(lane_turns(visit.session, entry.lane)[entry.first - 1], visit.salt)
            # A server that refuses it will refuse the timed turn too, and that is counted.
            with contextlib.suppress(ServerError):
                await self._client.complete(_with_limit(body, 1), session=id(visit))

    async def _visit(self, visit: Visit, begin: float) -> None:
        task = Task(begin + min(entry.at_s for entry in visit.entries if entry.at_s is not None))
        scored = visit.is_whole and self._replay.in_window(task.started)
        followed = scored and self._plan.whole_tasks
        if followed or (scored and math.isinf(self._plan.window_s)):
            self._replay.tasks.append(task)
        self._unended += followed
        ends: _Ends = defaultdict(asyncio.get_running_loop().create_future)
        ends[MAIN, -1].set_result(task.started)
        await together([self._lane(visit, entry, begin, ends, task) for entry in visit.entries])
        task.ended = self._clock.now()
        self._unended -= followed

    async def _lane(self, visit: Visit, entry: Entry, begin: float, ends: _Ends, task: Task) -> None:
        turns, subagents = lane_turns(visit.session, entry.lane), visit.session.subagents
        ready = (
            begin + entry.at_s
            if entry.at_s is not None
            else await ends[MAIN, subagents[entry.lane].after_turn]
        )
        for index in range(entry.first, entry.stop or len(turns)):
            for other in visit.entries if entry.lane == MAIN else ():
                if (
                    other.lane != MAIN
                    and subagents[other.lane].after_turn < index == subagents[other.lane].before_turn
                ):
                    ready = max(ready, await ends[other.lane, len(subagents[other.lane].turns) - 1])
            scheduled = index == entry.first and entry.at_s is not None
            due = ready + (turns[index].wait_s if self._plan.waits and not scheduled else 0.0)
            await self._wait_until(due)
            reusable = self._prompter.reusable_share(turns[index - 1], turns[index]) if index else 0.0
            cacheable = reusable if index else self._common_share(visit, turns[0])
            record = Record(due, reusable, session=id(visit), cacheable=cacheable)
            self._replay.records.append(record)
            awaited = due < self._replay.closed
            self._unended += awaited
            await self._crowd.stream(self._body(turns[index], visit.salt), record)
            self._unended -= awaited
            task.failed |= not record.succeeded
            ready = self._last_stir = self._clock.now()
            ends[entry.lane, index].set_result(ready)

    def _common_share(self, visit: Visit, turn: Turn) -> float:
        other = next((other for other in self._plan.visits if other is not visit), None)
        return self._prompter.reusable_share(other.session.turns[0], turn) if other else 0.0


def _with_limit(body: Body, tokens: int) -> Body:
    others = {name: value for name, value in body.items() if name != "max_completion_tokens"}
    return others | {"max_tokens": tokens}
