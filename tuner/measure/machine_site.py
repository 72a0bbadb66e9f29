"""Engines as processes on the worker's own machine."""

import asyncio
import contextlib
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from filelock import Timeout

from deployer.drafter_text import NO_TEXT, DrafterText
from deployer.launch import Launch
from deployer.models.page_cache import drop_from_page_cache
from deployer.processes import GuardedProcess, device_lock, free_port
from deployer.recipe import Recipe
from profiler.meters import GpuWatch
from search_space.candidate import Candidate
from search_space.common.progress import Say
from search_space.engines import get_engine
from search_space.engines.base import Server
from search_space.gpus import gpus_by_id
from search_space.hardware import Device
from store.settings import Settings
from tuner.measure.site import Ending, Site, StartedEngine

T = TypeVar("T")
SHOWN_PORT = 8080
_DYING_S = 2.0


@contextlib.asynccontextmanager
async def holding(device: Device, say: Say) -> AsyncIterator[None]:
    """The database's lease keeps out this service's workers; these locks keep out other homes'."""
    with contextlib.ExitStack() as locks:
        for unit in device.units:
            while True:
                try:
                    locks.enter_context(device_lock(unit).acquire(blocking=False))
                    break
                except Timeout:
                    say(f"waiting for {unit}, which another Trimtab on this machine is measuring on")
                    await asyncio.sleep(1)
        yield


async def _always(_: Sequence[Candidate]) -> bool:
    return True


async def _at_once(_: Candidate) -> None:
    pass


@dataclass(frozen=True)
class MachineSite(Site):
    settings: Settings
    stock: Recipe
    device: Device
    alone: Callable[[Sequence[Candidate], Callable[[], Awaitable[Any]]], Awaitable[Any]] = lambda _, work: (
        work()
    )
    """Does the candidates' work while the device is free of live requests."""
    may_share: Callable[[Sequence[Candidate]], Awaitable[bool]] = _always
    """Whether the device has room for them all, and the run's figures would still be their own."""
    before_launch: Callable[[Candidate], Awaitable[None]] = _at_once
    """Returns once the GPUs have the memory free that the candidate needs."""
    drafter_text: DrafterText = NO_TEXT
    gives_corpora = True

    def servers(self, candidate: Candidate, say: Say) -> list[Server]:
        return self._launch(candidate, SHOWN_PORT, say, to_show=True).servers

    def held(self, say: Say) -> AbstractAsyncContextManager[None]:
        return holding(self.device, say)

    async def undisturbed(self, candidates: Sequence[Candidate], work: Callable[[], Awaitable[T]]) -> T:
        found: T = await self.alone(candidates, work)
        return found

    async def can_take_turns(self, candidates: Sequence[Candidate], say: Say) -> bool:
        """A GPU goes on with the work that a frozen process queued, and our signals miss a container."""
        if self.device.accelerator != "cpu" or not await self.may_share(candidates):
            return False
        return not any(self._launch(c, SHOWN_PORT, say, to_show=True).contained for c in candidates)

    def forget_weights(self, candidates: Sequence[Candidate], say: Say) -> None:
        """A CPU computes from the page cache, where one copy of a file can be a tenth faster than another.

        That luck would be the same in every pair, and pass for a gain. Drawn anew, it is a launch's noise.
        """
        if self.device.accelerator != "cpu":
            return
        mapping = [candidate for candidate in candidates if get_engine(candidate.engine).loads_gguf]
        files = {self.stock.serving(candidate).weights(self.settings, say) for candidate in mapping}
        if len(files) > 1 or len(mapping) < len(candidates):
            for file in files:
                drop_from_page_cache(file)

    @contextlib.asynccontextmanager
    async def started(self, candidate: Candidate, log: Path, say: Say) -> AsyncIterator[StartedEngine]:
        port = free_port()
        launch = self._launch(candidate, port, say)
        await self.before_launch(candidate)
        gpu_watch = GpuWatch(gpus_by_id(self.device.gpu_ids))
        with self.drafter_text.corpus_files(launch.servers) as files, launch.start(log) as process:
            started = _EngineProcess(launch, process, launch.url(port), self.stock.name, log, gpu_watch)
            started.when_ready = files.close
            yield started

    def _launch(self, candidate: Candidate, port: int, say: Say, *, to_show: bool = False) -> Launch:
        return self.stock.serving(candidate).launch(
            self.settings, port=port, report=say, gpu_ids=self.device.gpu_ids, to_show=to_show
        )


class _EngineProcess(StartedEngine):
    def __init__(
        self, launch: Launch, process: GuardedProcess, url: str, model: str, log: Path, gpu_watch: GpuWatch
    ) -> None:
        self._launch, self._process = launch, process
        self.url, self.key, self.model, self.log, self.gpu_watch = url, launch.key, model, log, gpu_watch
        self.pid = None if launch.contained else process.pid
        self.when_ready: Callable[[], None] = lambda: None

    async def ready(self) -> None:
        await self._launch.ready(self._process, self.url)
        self.when_ready()

    def log_tail(self, lines: int) -> str:
        return self._process.log_tail(lines)

    def ending(self) -> Ending | None:
        status = self._process.poll()
        return None if status is None else Ending(status, is_out_of_memory=status == -signal.SIGKILL)

    async def await_ending(self, *, has_failed: bool) -> Ending | None:
        await asyncio.to_thread(self._process.wait, _DYING_S if has_failed else 0)
        return self.ending()

    def freeze(self) -> None:
        self._process.freeze()

    def thaw(self) -> None:
        self._process.thaw()
