"""Launching candidates to measure them, alone or side by side."""

import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from deployer.recipe import Recipe
from profiler.concurrency import together
from profiler.replay.warm_up import WarmUp
from profiler.replay.workload import Workload
from search_space.candidate import Candidate
from search_space.engines.base import Server, Target
from store.settings import Settings
from tuner.measure.running_engine import RunningEngine
from tuner.measure.site import Site
from tuner.measure.turns import in_turns

T = TypeVar("T")
K = TypeVar("K", bound=str)


@dataclass(frozen=True)
class Measured(Generic[T]):
    value: T
    noisy: bool


@dataclass
class EngineLauncher:
    settings: Settings
    stock: Recipe
    site: Site
    log_folder: Path
    say: Callable[[str], None]
    """Tells what is being done now."""
    announce: Callable[[str], None]
    """Tells something that is worth keeping."""
    target_of: Callable[[Candidate], Target]
    warm_up: WarmUp | None = None
    """For every launch whose drafter learns as it serves."""
    launches_s: list[float] = field(default_factory=list)
    overheads_s: list[float] = field(default_factory=list)
    """For each replay, the time that it took outside its window."""
    last_log: str = ""
    """The end of what the latest engine wrote."""

    def servers(self, candidate: Candidate) -> list[Server]:
        """As users are shown them."""
        return self.site.servers(candidate, self.say)

    async def can_take_turns(self, candidates: Sequence[Candidate]) -> bool:
        return await self.site.can_take_turns(candidates, self.say)

    def forget_weights(self, candidates: Sequence[Candidate]) -> None:
        self.site.forget_weights(candidates, self.say)

    async def run(
        self,
        label: str,
        candidate: Candidate,
        workload: Workload,
        work: Callable[[RunningEngine], Awaitable[T]],
        *,
        may_repeat: Callable[[], bool] = lambda: True,
        side: str | None = None,
    ) -> Measured[T]:
        """Does `work` on a fresh launch."""

        async def launch_and_work() -> Measured[T]:
            running = RunningEngine(self, label, candidate, workload, may_repeat)
            try:
                with running.blamed(side):
                    async with running.unless_disturbed():
                        await running.start()
                        return Measured(await work(running), running.noisy)
            finally:
                await running.stop()

        return await self.site.undisturbed([candidate], launch_and_work)

    async def run_together(
        self,
        label: str,
        candidates: Mapping[K, Candidate],
        workload: Workload,
        work: Callable[["SideBySide[K]"], Awaitable[T]],
        *,
        may_repeat: Callable[[], bool] = lambda: True,
    ) -> T:
        """Does `work` on a fresh launch of each. The last one's log is kept as `last_log`."""

        async def launch_and_work() -> T:
            running_engines = {
                side: RunningEngine(self, f"{label}, {side}", candidate, workload, may_repeat)
                for side, candidate in candidates.items()
            }

            async def start(side: K, running: RunningEngine) -> None:
                running.neighbours = [other for other in running_engines.values() if other is not running]
                with running.blamed(side):
                    await running.start()
                running.freeze()

            try:
                # A drafter's warm-up is limited in time, and would learn less beside another launch.
                at_once = 1 if self.warm_up else len(running_engines)
                await together((start(*entry) for entry in running_engines.items()), limit=at_once)
                return await work(SideBySide(running_engines))
            finally:
                await _stop_all(list(running_engines.values()))

        return await self.site.undisturbed(list(candidates.values()), launch_and_work)


async def _stop_all(running_engines: Sequence[RunningEngine]) -> None:
    async with contextlib.AsyncExitStack() as stopping:
        for running in reversed(running_engines):
            stopping.push_async_callback(running.stop)


@dataclass(frozen=True)
class SideBySide(Generic[K]):
    """Engines that run side by side. Each is frozen except while it has the turn."""

    running_engines: Mapping[K, RunningEngine]

    @property
    def noisy(self) -> bool:
        return any(running.noisy for running in self.running_engines.values())

    async def each(self, work: Callable[[K, RunningEngine], Coroutine[Any, Any, T]]) -> dict[K, T]:
        async def blamed(side: K, running: RunningEngine) -> T:
            with running.blamed(side):
                return await work(side, running)

        return await in_turns(self.running_engines, blamed)

    async def one(self, side: K, work: Callable[[RunningEngine], Awaitable[T]]) -> T:
        async def on_it(_: K, running: RunningEngine) -> T:
            return await work(running)

        return (await SideBySide({side: self.running_engines[side]}).each(on_it))[side]
