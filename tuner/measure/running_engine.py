"""One candidate's engine while it is measured."""

import contextlib
import re
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from deployer.processes import StartupError
from profiler.meters import Meters
from profiler.replay.client import Client, ServerError
from profiler.replay.clock import Clock
from profiler.replay.fillers import OutOfTextError
from profiler.replay.measure import measure
from profiler.replay.plan import Plan
from profiler.replay.planner import Planner
from profiler.replay.prompts import Prompter
from profiler.replay.workload import Workload
from profiler.sample import Sample
from profiler.summary import summarize
from search_space.candidate import Candidate
from search_space.common.secrets import redact
from search_space.engines import get_engine
from search_space.engines.base import FailureClass
from tuner.measure.site import StartedEngine

if TYPE_CHECKING:
    from tuner.measure.launcher import EngineLauncher

_KEPT_LINES = 60
_SAMPLING_SEED = 1
_WARM_UP = {"messages": [{"role": "user", "content": "Count from one to ten."}], "max_tokens": 4}


class EngineError(Exception):
    """The engine did not start, or died. The message holds its own words."""

    def __init__(self, kind: FailureClass, what: str, log: str) -> None:
        lines = [line for line in log.splitlines() if line.strip()]
        errors = [line for line in lines if "error" in line.lower() or "fail" in line.lower()]
        # A Python engine's last error only says that its core failed; the cause is in an earlier one.
        raised = list(dict.fromkeys(re.findall(r"\b[A-Z]\w*(?:Error|Exception): .*", log)))
        shown = [line[:400] for line in (raised or errors or lines)[-4:]]
        super().__init__(redact("\n".join([f"{what} ({kind.replace('_', ' ')})", *shown])))
        self.kind, self.log = kind, log
        self.candidate: Candidate | None = None
        self.side: str | None = None
        """Which of several engines it was."""


class RunningEngine:
    """It is launched by `start`, and plays any number of replays until `stop`."""

    _started: StartedEngine
    client: Client
    launch_s: float
    kv_tokens: int | None
    """What the KV cache of one replica holds, if the engine has said."""

    def __init__(
        self,
        launcher: "EngineLauncher",
        label: str,
        candidate: Candidate,
        workload: Workload,
        may_repeat: Callable[[], bool],
    ) -> None:
        self.workload, self.noisy = workload, False
        self.sessions: set[str] = set()
        """The ids of those that it has played."""
        self.neighbours: list[RunningEngine] = []
        """The engines with which it takes turns."""
        self._launcher, self._label, self._candidate, self._may_repeat = (
            launcher,
            label,
            candidate,
            may_repeat,
        )
        self._engine = get_engine(candidate.engine)
        self._target = launcher.target_of(candidate)
        self._traits = self._engine.traits(candidate, self._target)
        self._clock = Clock()
        self._running, self._is_started = contextlib.AsyncExitStack(), False

    @property
    def cache_tokens(self) -> int | None:
        """What one replica's KV cache holds: as the engine said, or else as estimated."""
        return self.kv_tokens or self._engine.fit(self._candidate, self._target).kv_tokens

    @property
    def salt_field(self) -> str | None:
        """The request's field under which this launch forgets a prompt. Drafters and image caches do not."""
        remembers = self._traits.drafter == "lookup" or self.workload.most_images
        return None if remembers else self._engine.cache_salt_field

    def say(self, activity: str) -> None:
        self._launcher.say(f"{self._label}: {activity}")

    def freeze(self) -> None:
        self._started.freeze()
        self._clock.pause()

    def thaw(self) -> None:
        self._clock.resume()
        self._started.thaw()

    @contextlib.contextmanager
    def blamed(self, side: str | None) -> Iterator[None]:
        """Makes a refused request this engine's failure, and names the side that failed."""
        try:
            try:
                yield
            except ServerError as error:
                raise self.failure(f"the engine refused a request: {error}") from error
        except EngineError as error:
            error.side, error.candidate = side, self._candidate
            raise

    async def start(self) -> None:
        launcher = self._launcher
        self.say("launching")
        log = launcher.log_folder / f"{'-'.join(self._label.replace(',', '').lower().split())}.log"
        started = await self._running.enter_async_context(
            launcher.site.started(self._candidate, log, self.say)
        )
        self._started, self._is_started, self.key, began = started, True, started.key, time.monotonic()
        self._running.callback(lambda: setattr(launcher, "last_log", redact(started.log_tail(_KEPT_LINES))))
        try:
            await started.ready()
        except StartupError as error:
            raise self.failure(str(error), hung=error.hung) from error
        self.client = await self._running.enter_async_context(Client(started.url, started.model, started.key))
        self.client.clock = self._clock
        await self.client.complete(_WARM_UP)
        kernels = launcher.stock.serving(self._candidate).kernels
        logged = log.read_text("utf-8", errors="replace")
        self.kv_tokens = self._engine.reported_kv_tokens(logged)
        if kernels.packs and (knob := kernels.not_loaded(logged)):
            raise EngineError("bad_flag", f"the engine's log does not show that it loaded its {knob}", "")
        await self._warm_drafter()
        adapters = self.workload.adapter_names(launcher.stock.name, launcher.stock.models.adapters)
        self._prompter = await Prompter.calibrated(self.workload, self.client, adapters)
        self._planner, self._fresh = Planner(self.workload), True
        self.launch_s = time.monotonic() - began
        launcher.launches_s.append(self.launch_s)

    async def go_on_with(self, workload: Workload) -> None:
        """With fewer sessions, once the others have been set aside for drafters to learn from."""
        self.workload, self._planner = workload, Planner(workload)
        if not self.sessions.isdisjoint(session.id for session in workload.sessions):
            await self._forget()
        else:
            await self._warm_drafter()

    async def _warm_drafter(self) -> None:
        values = self._engine.space(self._target).complete(self._candidate.knobs)
        if self._launcher.warm_up and self._engine.needs_warm_up(values):
            self.say("warming its drafter up")
            await self._launcher.warm_up.send(self.client)

    async def stop(self) -> None:
        self._is_started = False
        await self._running.aclose()

    def failure(self, what: str, *, hung: bool = False) -> EngineError:
        log, ending = self._started.log_tail(300), self._started.ending()
        if hung:
            return EngineError("hang", what, log)
        kind = "out_of_memory" if ending and ending.is_out_of_memory else self._engine.classify(log)
        return EngineError(kind, f"{what}: {ending.cause}" if ending and ending.cause else what, log)

    async def play(self, choose: Callable[[Planner], Plan]) -> Sample:
        """A replay that was disturbed for the most part is played again. Single stretches are only marked."""
        voids = 0
        while True:
            sample = await self._play(await self._plan(choose))
            parts = sample.stretches or (sample,)
            disturbances = [disturbance for part in parts if (disturbance := part.disturbance())]
            if 2 * len(disturbances) <= len(parts):
                return sample
            if voids >= self._launcher.settings.void_repeats or not self._may_repeat():
                self.noisy = True
                return sample
            voids += 1
            self._launcher.announce(
                f"{self._label}: a replay is void and runs again, since {disturbances[0]}"
            )
            if self.workload.has_recorded_text:
                await self._forget()

    async def _plan(self, choose: Callable[[Planner], Plan]) -> Plan:
        try:
            return choose(self._planner)
        except OutOfTextError:
            if self._fresh and not self.salt_field:
                raise
        await self._forget()
        return choose(self._planner)

    async def _forget(self) -> None:
        """Caches and drafters remember. Where a salt is not enough, only a new process forgets everything."""
        if self.salt_field and self.workload.has_recorded_text:
            self._planner = Planner(self.workload, self.salt_field)
            return
        await self.stop()
        await self.start()

    def _engine_pids(self) -> list[int]:
        return [pid for running in (self, *self.neighbours) if (pid := running._started.pid)]

    async def _play(self, plan: Plan) -> Sample:
        if plan.load is not None:
            self.say(f"replaying {plan.load:.3g} requests/s")
        else:
            self.say("replaying one request at a time" if plan.streams == 1 else "replaying a burst")
        gpu_watch = self._started.gpu_watch
        meters = Meters(
            self.client,
            self._engine.metric_names,
            local=bool(gpu_watch) and not self.neighbours,  # The energy would be that of them all.
            metrics_path=self._engine.metrics_path,
            on_gpu=self._target.device.accelerator != "cpu",
            gpus=gpu_watch.gpus if gpu_watch else (),
            gpu_watch=gpu_watch,
            engine_pids=self._engine_pids if self._started.pid else None,
        )
        if self.neighbours:
            is_sparse = plan.load is not None and not plan.primers
            plan = replace(plan, sampling_seed=_SAMPLING_SEED, skips_idle_time=is_sparse)
        replicas = self._target.device.count // (
            self._traits.tensor_parallel * self._traits.pipeline_parallel
        )
        plan = replace(plan, most_sequences=self._traits.sequences * max(1, replicas))
        began = self._clock.now()
        sample = summarize(*await measure(self.client, self._prompter, plan, meters))
        self._fresh = False
        self.sessions |= {visit.session.id for visit in plan.visits}
        self._launcher.overheads_s.append(self._clock.now() - began - sample.window_s)
        await self.require_alive(has_failed=sample.failed > 0)
        return sample

    async def require_alive(self, *, has_failed: bool) -> None:
        if ending := await self._started.await_ending(has_failed=has_failed):
            raise self.failure(f"the engine ended with status {ending.status} under load")

    @contextlib.asynccontextmanager
    async def unless_disturbed(self) -> AsyncIterator[None]:
        """The block's result or failure stands only once the site has told what became of the engine."""
        try:
            yield
        except Exception:
            await self.require_undisturbed()
            raise
        await self.require_undisturbed()

    async def require_undisturbed(self) -> None:
        """Before anything that was seen of the engine is held for or against its candidate."""
        if self._is_started:
            await self._started.require_undisturbed()
