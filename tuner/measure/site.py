"""Where a run's engines are started: on the worker's machine, or as pods in a cluster."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, TypeVar

from profiler.meters import GpuWatch
from search_space.candidate import Candidate
from search_space.common.progress import Say
from search_space.engines.base import Server

T = TypeVar("T")


@dataclass(frozen=True)
class Ending:
    """Of an engine that ended by itself."""

    status: int
    is_out_of_memory: bool
    """It was killed for its memory, which leaves no line in its log."""
    cause: str = ""


class StartedEngine(ABC):
    """An engine from its start to its end."""

    url: str
    key: str | None
    model: str
    """The name that it serves."""
    log: Path
    pid: int | None = None
    """The root of its processes, where this process can see their work."""
    gpu_watch: GpuWatch | None = None
    """None for an engine on another machine, of which this one's meters tell nothing."""

    @abstractmethod
    async def ready(self) -> None:
        """Raises StartupError if it ends or hangs first."""

    @abstractmethod
    def log_tail(self, lines: int) -> str: ...

    @abstractmethod
    def ending(self) -> Ending | None:
        """As far as it is known by now."""

    @abstractmethod
    async def await_ending(self, *, has_failed: bool) -> Ending | None:
        """The requests of a dead engine fail sooner than its death is told, so then it waits a while."""

    async def require_undisturbed(self) -> None:
        """Raises if the site took the engine away. What was seen of it then says nothing of its candidate."""
        return

    def freeze(self) -> None:
        raise NotImplementedError("only where the site lets engines take turns")

    def thaw(self) -> None:
        raise NotImplementedError("only where the site lets engines take turns")


class Site(ABC):
    """A job does its measuring while the site is `held`, and each launch inside `undisturbed`."""

    gives_corpora: ClassVar[bool] = False
    """Whether it writes the file of a candidate's corpus where the engine finds it."""

    @abstractmethod
    def servers(self, candidate: Candidate, say: Say) -> list[Server]:
        """As users are shown them."""

    @abstractmethod
    def held(self, say: Say) -> AbstractAsyncContextManager[None]:
        """Keeps other jobs off the device."""

    @abstractmethod
    async def undisturbed(self, candidates: Sequence[Candidate], work: Callable[[], Awaitable[T]]) -> T:
        """Does the candidates' work, and does it anew if something that is no fault of theirs ends it."""

    @abstractmethod
    async def can_take_turns(self, candidates: Sequence[Candidate], say: Say) -> bool:
        """Whether they may run side by side, with all but one frozen."""

    def forget_weights(self, candidates: Sequence[Candidate], say: Say) -> None:
        """Has the next launches read their weights anew, where an earlier reading could favour one."""
        return

    @abstractmethod
    def started(
        self, candidate: Candidate, log: Path, say: Say
    ) -> AbstractAsyncContextManager[StartedEngine]:
        """Its engine runs for the block."""
