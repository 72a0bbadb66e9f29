"""A launcher that launches nothing. It answers from a world, and counts the time that would have passed."""

import math
import random
import statistics
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from profiler.distribution import Latencies
from profiler.replay.planner import Window
from profiler.sample import Sample
from replayed.world import Behaviour, World
from search_space.candidate import Candidate
from tuner.measure.launcher import Measured
from tuner.measure.objectives import OBJECTIVES
from tuner.measure.running_engine import EngineError
from tuner.schemas.report import GateResult
from tuner.schemas.run_state import Measurement, Setup

SLOW_LAUNCH_S = 60.0
_NONE = Latencies()


@dataclass(frozen=True)
class Clock:
    as_launched: float = 0.0
    with_slow_launches: float = 0.0

    def later(self, seconds: float, launch_s: float | None = None) -> "Clock":
        slow_s = 0.0 if launch_s is None else SLOW_LAUNCH_S
        return Clock(self.as_launched + seconds + (launch_s or 0), self.with_slow_launches + seconds + slow_s)


class Bench:
    def __init__(self, world: World, seed: int, incumbent: Candidate | None = None) -> None:
        self.world, self.seed, self.rng, self.clock = world, seed, random.Random(seed), Clock()
        self.stock = Candidate(engine=world.target.build.engine)
        self.incumbent = incumbent or self.stock
        stock = SimpleNamespace(candidate=self.stock)
        setup = Setup.model_construct(targets=(world.target,), stock=stock, incumbent=self.incumbent, held=())
        self.goal = OBJECTIVES[world.objective](setup, world.protocol)

    def forget_weights(self, candidates: object) -> None:
        pass

    async def can_take_turns(self, candidates: object) -> bool:
        return self.world.in_turns

    async def run_together(
        self, label: str, candidates: Mapping[Any, Candidate], workload: object, work: Callable, **_: object
    ) -> Any:
        return await work(
            SideBySide({side: self._launch(candidate) for side, candidate in candidates.items()})
        )

    async def run(
        self,
        label: str,
        candidate: Candidate,
        workload: object,
        work: Callable[[Any], Awaitable[Any]],
        **_: object,
    ) -> Measured:
        return Measured(await work(self._launch(candidate)), noisy=False)

    def _launch(self, candidate: Candidate) -> "RunningEngine":
        behaviour = self.world.behaviour(candidate.knobs)
        self.clock = self.clock.later(0, behaviour.launch_s)
        if behaviour.curve is None:
            raise EngineError("crash", "the engine crashed", "")
        return RunningEngine(self, behaviour)

    async def baseline(self) -> Measurement:
        """Every method needs it, so the clock starts after it."""
        goal, window_s = self.goal, self.world.window_s

        async def measure(running: Any) -> Measurement:
            first = await goal.play(running, goal.first_load(), window_s, self.seed)
            return await goal.with_overload(
                running, await goal.complete(running, first, window_s, 12), window_s
            )

        reading = (await self.run("Incumbent", self.incumbent, None, measure)).value
        self.clock = Clock()
        return reading

    async def gate(self, running: Any) -> GateResult:
        self.clock = self.clock.later(running.behaviour.gate_s)
        return GateResult(
            gate="fidelity", verdict="passed" if running.behaviour.is_sound else "failed", summary=""
        )


@dataclass(frozen=True)
class SideBySide:
    running_engines: dict[Any, "RunningEngine"]

    async def each(self, work: Callable) -> dict:
        return {side: await work(side, running) for side, running in self.running_engines.items()}

    async def one(self, side: object, work: Callable) -> Any:
        return await work(self.running_engines[side])


class RunningEngine:
    """It is its own planner too."""

    workload = SimpleNamespace(has_recorded_text=True)
    sessions, noisy = frozenset(), False

    def __init__(self, bench: Bench, behaviour: Behaviour) -> None:
        self._bench, self.behaviour, self._luck = bench, behaviour, bench.rng.gauss(0, 1)
        self.launch_s = behaviour.launch_s

    async def play(self, choose: Callable[["RunningEngine"], Sample]) -> Sample:
        sample = choose(self)
        self._bench.clock = self._bench.clock.later(self.behaviour.untimed_s + sample.window_s)
        return sample

    def single(self, requests: int, seed: int, stretches: int = 1, **_: object) -> Sample:
        window_s = requests * self._bench.world.protocol.unloaded_s
        return self._replay(None, window_s, seed, requests, stretches)

    def steady(self, load: float, window: Window, seed: int) -> Sample:
        return self._replay(
            load, window.length_s, seed, max(1, round(load * window.length_s)), window.stretches
        )

    def _replay(
        self, load: float | None, window_s: float, seed: int, requests: int, stretches: int
    ) -> Sample:
        world, rng, draw = self._bench.world, self._bench.rng, random.Random(seed)
        shortness, share = math.sqrt(stretches * world.window_s / window_s), world.noise.launch_share
        lucks = [
            math.sqrt(share) * self._luck + math.sqrt(1 - share) * shortness * rng.gauss(0, 1)
            for _ in range(stretches)
        ]
        sessions = [shortness * world.noise.sessions * draw.gauss(0, 1) for _ in range(stretches)]
        whole = self._sample(load, window_s, requests, statistics.fmean(lucks), statistics.fmean(sessions))
        if stretches == 1:
            return whole
        parts = (
            self._sample(load, window_s / stretches, max(1, requests // stretches), luck, drawn)
            for luck, drawn in zip(lucks, sessions, strict=True)
        )
        return whole.model_copy(update={"stretches": tuple(parts)})

    def _sample(
        self, load: float | None, window_s: float, requests: int, luck: float, sessions: float
    ) -> Sample:
        world, curve = self._bench.world, self.behaviour.curve
        assert curve
        faster, calmer = world.noise.speed * luck, world.noise.pressure * luck
        tokens, pressure, in_flight, request_s, pace = curve.at(load).tolist()
        request_s = math.exp(request_s - faster + sessions)
        latencies = dict.fromkeys(("ttft", "tpot", "itl", "task"), _NONE) | {"e2e": _all(request_s, requests)}
        for term in world.protocol.slo.terms:
            of_term = min(pace, pressure) if term.metric == "tpot" and world.protocol.is_crowded else pressure
            latencies[term.metric] = _all(term.limit * math.exp(of_term - calmer + sessions), requests)
        is_primed = load and world.protocol.is_crowded
        return Sample(
            load=load,
            window_s=window_s if load else requests * request_s,
            requests=requests,
            output_tokens=requests,
            tokens_per_s=math.exp(tokens + faster),
            offered_tokens_per_s=load * world.demand.output_tokens if is_primed else None,
            latencies=latencies,
            in_flight=math.exp(in_flight),
        )


def _all(seconds: float, requests: int) -> Latencies:
    return Latencies(values=(seconds,), count=requests)
