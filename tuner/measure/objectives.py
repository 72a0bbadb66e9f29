"""The objectives: how a launch is measured for each, and what its figure means."""

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from profiler.capacity import MOST_WINDOWS, capacity, search_loads
from profiler.edge import (
    FURTHEST_CARRY,
    NEAR,
    WALL_SLOPE,
    Slope,
    bracketed_slope,
    distance,
    fit_edge,
    fit_slope,
    telling,
    with_idle_time,
)
from profiler.replay.fillers import OutOfTextError
from profiler.sample import MAX_PRESSURE, Sample, at_one_mix, without_void_stretches
from tuner.measure.promptness import lead_at_one_length
from tuner.measure.running_engine import RunningEngine
from tuner.measure.windows import loaded_window, stretches_in
from tuner.schemas.run_state import Measurement, Protocol, Setup
from tuner.schemas.spec import ObjectiveName

_FEWEST_SINGLE_REQUESTS = 4
_OVERLOAD, _OVERLOADED_PRESSURE = 1.5, 1.25
_FAR, _FAR_BY_CHANCE = 1.0, 7.0
"""In log pressure. A replay further from the edge than this does not tell where it lies.

The second is for one request. Among a few, one long prompt moves the pressure, whatever the load.
"""
_NEAR_ON_A_GPU = 0.1
"""A large batch gains much throughput from a little more latency, so an edge is not guessed from afar."""
SWAMPED = 3.0
_MOST_EXTRA_WINDOWS = 3
_CARRY_ERROR = 0.5
"""Of the part of a lead that is inferred from latency. The line to the edge bends, most near a wall."""
_PAST_THE_EDGE, _PAST_A_WALL = 1.1, 1.4
_SLOPES = {"cpu": Slope(0.1, 0.12), "card": Slope(0.6, 0.4)}
"""For a server that is never idle. The first is from the recorded tables; the second is an assumption."""
_LAUNCH_NOISE = {"in turns": 0.011, "cpu": 0.07, "card": 0.025}
"""Of one launch's speed. The first two were measured on shared cores; the last is an assumption."""


@dataclass(frozen=True)
class Objective(ABC):
    setup: Setup
    protocol: Protocol

    figure: ClassVar[str]
    unit: ClassVar[str]
    seeks_an_edge: ClassVar[bool]
    """Whether a faster configuration is measured at a higher load."""
    scatter: ClassVar[float]
    """How much one request adds to the deviation of a replay's figure, between two that play the same."""

    @abstractmethod
    def first_load(self) -> float | None: ...

    @abstractmethod
    async def complete(
        self, running: RunningEngine, first: Sample, window_s: float, windows: int = MOST_WINDOWS
    ) -> Measurement:
        """Measures whatever else is needed after the first replay."""

    @abstractmethod
    def lead(self, challenger: Sample, rival: Sample, known: Sequence[Sample]) -> float:
        """The ratio of two speeds, from a replay that both played. `known` are the rival's other replays."""

    @abstractmethod
    def read(self, samples: list[Sample], known: Sequence[Sequence[Sample]]) -> Measurement:
        """One launch of a confirmation. `known` holds each arm's earlier replays, and this arm's last."""

    @abstractmethod
    def value(self, speed: float) -> float:
        """A speed in the unit that users see."""

    @abstractmethod
    def speed_of(self, samples: list[Sample]) -> float | None:
        """From one launch's replays alone."""

    def alike(self, samples: Sequence[Sample]) -> list[Sample]:
        """Replays that were played side by side or in turn, made fit to compare."""
        kept = without_void_stretches(samples)
        # A batch makes output tokens cheaper, and prompt tokens hardly. The root errs on the low side.
        batching = math.sqrt(max(1.0, min(sample.in_flight for sample in kept)))
        return at_one_mix(kept, batching * self.protocol.prompt_cost)

    def resolves(self, sample: Sample, known: Sequence[Sample]) -> bool:
        """Whether this replay shows how far ahead or behind a server is, and not only that it is."""
        return True

    def reach(self, lead: float, challenger: Sample, rival: Sample) -> float:
        """How far a log lead may be off because it was not all seen, but in part inferred."""
        return 0.0

    def aim(self, known: Sequence[Sample]) -> float | None:
        """The load at which a configuration's figure is best measured, given its replays so far."""
        return self.first_load()

    def has_wall(self, known: Sequence[Sample]) -> bool:
        """Whether these replays show the SLO to hold almost up to the load that fills a GPU."""
        slope = bracketed_slope(known, self.protocol.slo) if self.protocol.expected_load else None
        return slope is not None and slope.is_wall

    def confirming_load(self, samples: Sequence[Sample], known: Sequence[Sequence[Sample]]) -> float | None:
        """For the arm that played `samples`. `known` is as in `read`."""
        return self.aim(samples)

    async def home_in(
        self,
        running: RunningEngine,
        first: Sample,
        window_s: float,
        known: Sequence[Sequence[Sample]],
        has_time: Callable[[], bool],
    ) -> list[Sample]:
        """Replays on, if the first replay's load turns out to have been ill aimed."""
        return [first]

    def hardest(self, reading: Measurement) -> Sample:
        """The replay that shows what limits it."""
        return reading.samples[0]

    def edge(self, reading: Measurement) -> Sample:
        """The stored replay on which a challenger has to beat it: the nearest to its capacity."""
        if not reading.load:
            return reading.samples[0]
        if self.has_wall(reading.samples):
            return max(reading.samples, key=lambda sample: sample.load or 0)
        # Short of its edge a GPU passes on whatever it is offered, and so does any challenger.
        slo = self.protocol.slo
        past = [sample for sample in telling(reading.samples, slo) if distance(sample, slo) > 0]
        if past and self.protocol.is_crowded:
            return min(past, key=lambda sample: sample.load or 0)
        return min(reading.samples, key=lambda sample: abs(distance(sample, slo) - 0.2))

    def duel_load(self, reading: Measurement, known: Sequence[Sample]) -> float | None:
        """A little past the leader's edge, where a challenger has most to show."""
        load = self.aim(known) if reading.load and reading.speed else None
        return _PAST_THE_EDGE * load if load else self.edge(reading).asked_load

    def launch_noise(self, *, in_turns: bool) -> float:
        return _LAUNCH_NOISE["in turns" if in_turns else self._device_kind]

    def noise(self, requests: float, *, in_turns: bool) -> float:
        return math.hypot(self.launch_noise(in_turns=in_turns), self.scatter / math.sqrt(max(1, requests)))

    def requests_in(self, window_s: float, load: float | None) -> float:
        if load is None:
            return max(_FEWEST_SINGLE_REQUESTS, round(window_s / self.protocol.unloaded_s))
        return load * window_s

    async def with_overload(
        self, running: RunningEngine, reading: Measurement, window_s: float
    ) -> Measurement:
        return reading

    async def play(
        self,
        running: RunningEngine,
        load: float | None,
        window_s: float,
        seed: int,
        fewest_stretches: int = 1,
        *,
        like: Sequence[Sample] = (),
        longer_by: float = 1.0,
    ) -> Sample:
        """`like` are replays that show how many requests such a server has in flight.

        `longer_by` lengthens the stretches of a loaded window and keeps their number, so they still pair up.
        """
        protocol = self.protocol
        if load is None:
            requests, whole_tasks = round(self.requests_in(window_s, load)), protocol.slo.has("task")
            stretches = stretches_in(window_s, protocol.unloaded_s, fewest_stretches)
            sample = await running.play(
                lambda planner: planner.single(requests, seed, whole_tasks=whole_tasks, stretches=stretches)
            )
        else:
            window = loaded_window(protocol, load, window_s, fewest_stretches, like)
            window = replace(window, length_s=longer_by * window.length_s)
            sample = await running.play(lambda planner: planner.steady(load, window, seed))
        return sample.model_copy(update={"asked_load": load, "seed": seed})

    @property
    def _device_kind(self) -> str:
        return "card" if self.setup.target.device.card else "cpu"


class ThroughputObjective(Objective):
    figure = "capacity"
    unit = "tokens/s"
    seeks_an_edge = True
    scatter = 0.35

    def first_load(self) -> float:
        # A few cores gain little from batching, and a GPU much.
        at_once = 4.0 if self.setup.target.device.card else 0.8
        return self.protocol.expected_load or at_once / self.protocol.unloaded_s

    async def complete(
        self, running: RunningEngine, first: Sample, window_s: float, windows: int = MOST_WINDOWS
    ) -> Measurement:
        slo, near = self.protocol.slo, _NEAR_ON_A_GPU if self.protocol.expected_load else NEAR

        def is_enough(samples: Sequence[Sample]) -> bool:
            has_met = any(sample.pressure(slo) <= 1 for sample in samples)
            return has_met and any(abs(distance(sample, slo)) <= near for sample in samples)

        return self._reading(await self._search(running, first, window_s, windows, is_enough))

    async def _search(
        self,
        running: RunningEngine,
        first: Sample,
        window_s: float,
        windows: int,
        is_enough: Callable[[Sequence[Sample]], bool],
    ) -> list[Sample]:
        played = [first]

        async def play(load: float) -> Sample:
            # Built prompts get new text each time, so the same sessions can serve at every load.
            seed = first.seed + len(played) * running.workload.has_recorded_text
            played.append(await self.play(running, load, window_s, seed, len(first.stretches), like=played))
            return played[-1]

        return await search_loads(play, [first], self.protocol.slo, windows, is_enough)

    async def with_overload(
        self, running: RunningEngine, reading: Measurement, window_s: float
    ) -> Measurement:
        """Adds a replay past its capacity if none was: at the edge, what breaks first may not show yet."""
        if not reading.speed or not reading.load:
            return reading
        hardest = self.hardest(reading)
        if self.has_wall(reading.samples):
            # A faster challenger must still find more load there than it can take.
            if (hardest.load or 0) >= _PAST_A_WALL * reading.load:
                return reading
        elif hardest.pressure(self.protocol.slo) > _OVERLOADED_PRESSURE:
            return reading
        try:
            sample = await self.play(
                running,
                _OVERLOAD * reading.load,
                window_s,
                reading.samples[-1].seed + 1,
                like=reading.samples,
            )
        except OutOfTextError:
            return reading
        return self._reading([*reading.samples, sample])

    def lead(self, challenger: Sample, rival: Sample, known: Sequence[Sample]) -> float:
        slo, slope = self.protocol.slo, self._slope([known, [challenger], [rival]])

        def at_the_edge(sample: Sample) -> float:
            # A full GPU's queue grows without bound, and says nothing of how far its edge lies below.
            is_full = sample.smooth_pressure(slo) > SWAMPED
            # Nor does the line of a rival that is limited by its pace hold for a server that queues.
            is_full |= sample.misses_by_queueing(slo) and not rival.misses_by_queueing(slo)
            is_at_a_wall = self.protocol.is_crowded and is_full
            line = Slope(min(slope.mean, WALL_SLOPE), slope.deviation) if is_at_a_wall else slope
            return fit_edge([sample], slo, line).tokens_per_s

        return at_the_edge(challenger) / at_the_edge(rival)

    def reach(self, lead: float, challenger: Sample, rival: Sample) -> float:
        seen = max(challenger.throughput, 1e-9) / max(rival.throughput, 1e-9)
        return _CARRY_ERROR * abs(math.log(lead / seen))

    def confirming_load(self, samples: Sequence[Sample], known: Sequence[Sequence[Sample]]) -> float:
        """Short of a wall, a throughput is only the load that was offered. Past it, it is the server's."""
        slope = self._slope(known)
        if self.protocol.is_crowded and slope.is_wall and any(map(self.has_wall, known)):
            return _PAST_A_WALL * fit_edge(samples, self.protocol.slo, slope).load
        return self.aim(samples)

    def resolves(self, sample: Sample, known: Sequence[Sample]) -> bool:
        if sample.smooth_pressure(self.protocol.slo) <= SWAMPED:
            return True
        return self.has_wall(known)

    def aim(self, known: Sequence[Sample]) -> float:
        return fit_edge(known, self.protocol.slo, self._prior(known)).load if known else self.first_load()

    async def home_in(
        self,
        running: RunningEngine,
        first: Sample,
        window_s: float,
        known: Sequence[Sequence[Sample]],
        has_time: Callable[[], bool],
    ) -> list[Sample]:
        slope = self._slope(self._like_the_last(known))

        def is_enough(samples: Sequence[Sample]) -> bool:
            return not (self._is_far(samples[-1], slope) and has_time())

        return await self._search(running, first, window_s, 1 + _MOST_EXTRA_WINDOWS, is_enough)

    def read(self, samples: list[Sample], known: Sequence[Sequence[Sample]]) -> Measurement:
        """The slope comes from earlier replays alone, so that a launch's luck cannot bend it."""
        alike = self._like_the_last(known)
        slo, slope, last = self.protocol.slo, self._slope(alike), samples[-1]
        if self._is_far(last, slope) or last.outran_the_client:
            return self._reading(samples)
        edge = fit_edge([last], slo, slope)
        deviations = [
            part.throughput / edge.tokens_per_s * math.exp(-slope.mean * edge.distance)
            - slope.mean * (distance(part, slo) if part.requests else edge.distance)
            for part in last.stretches
        ]
        middle = statistics.fmean(deviations or [0.0])
        return Measurement(
            samples=samples,
            speed=edge.tokens_per_s / self.setup.target.device.count,
            load=edge.load,
            deviations=[deviation - middle for deviation in deviations],
            reach=slope.deviation * edge.distance,
            has_own_slope=len(alike) < len(known),
        )

    def value(self, speed: float) -> float:
        return speed

    def speed_of(self, samples: list[Sample]) -> float | None:
        return self._reading(samples).speed

    def hardest(self, reading: Measurement) -> Sample:
        pick = max if reading.speed else min
        return pick(reading.samples, key=lambda sample: sample.load or 0)

    def _reading(self, samples: list[Sample]) -> Measurement:
        found = capacity(samples, self.protocol.slo, self._prior(samples))
        speed = found.tokens_per_s / self.setup.target.device.count if found.tokens_per_s else None
        return Measurement(samples=samples, speed=speed, load=found.load, settled=found.settled)

    def _slope(self, known: Sequence[Sequence[Sample]]) -> Slope:
        slope = self._prior([sample for samples in known for sample in samples])
        for samples in known:
            slope = fit_slope(samples, self.protocol.slo, slope)
        brackets = (bracketed_slope(samples, self.protocol.slo) for samples in known)
        if slope.is_wall and (walls := [found for found in brackets if found and found.is_wall]):
            # Walls differ mostly by where a replay happened to fall, and that must not pass for a gain.
            return min(walls, key=lambda wall: wall.mean)
        return slope

    def _like_the_last(self, known: Sequence[Sequence[Sample]]) -> list[Sequence[Sample]]:
        """An arm that idles at its edge has much more to give, so it shares no slope with a saturated one."""
        if not (known and known[-1]):
            return list(known)
        last = self._prior(known[-1])

        def is_alike(samples: Sequence[Sample]) -> bool:
            other = self._prior(samples)
            return not samples or abs(other.mean - last.mean) <= math.hypot(other.deviation, last.deviation)

        return list(filter(is_alike, known))

    def _prior(self, samples: Sequence[Sample]) -> Slope:
        return with_idle_time(_SLOPES[self._device_kind], samples, self.protocol.slo)

    def _is_far(self, sample: Sample, slope: Slope) -> bool:
        past = distance(sample, self.protocol.slo)
        if sample.missed_by_priming(self.protocol.slo):
            return True
        if self.protocol.is_crowded and past > _FAR:
            return slope.mean * past > FURTHEST_CARRY
        by_chance = _FAR_BY_CHANCE / math.sqrt(max(1, sample.requests))
        is_swamped = sample.smooth_pressure(self.protocol.slo) >= MAX_PRESSURE
        return is_swamped or abs(past) > math.hypot(_FAR, by_chance)


class CostObjective(ThroughputObjective):
    figure = "cost at capacity"
    unit = "$/M tokens"

    def value(self, speed: float) -> float:
        assert self.setup.price_per_hour is not None
        return self.setup.price_per_hour / 3600 / (speed * self.setup.target.device.count) * 1e6


class LatencyObjective(Objective):
    figure = "model time per task"
    unit = "s"
    seeks_an_edge = False
    scatter = 0.06

    def first_load(self) -> float | None:
        return self.protocol.recorded_load

    async def complete(
        self, running: RunningEngine, first: Sample, window_s: float, windows: int = MOST_WINDOWS
    ) -> Measurement:
        return self.read([first], [])

    def lead(self, challenger: Sample, rival: Sample, known: Sequence[Sample]) -> float:
        return lead_at_one_length(challenger, rival)

    def read(self, samples: list[Sample], known: Sequence[Sequence[Sample]]) -> Measurement:
        sample = samples[-1]
        request_s = sample.latencies["e2e"].mean()
        if not request_s:
            return Measurement(samples=samples, speed=None)
        usual_s = request_s * sample.requests / max(1, len(sample.stretches))
        times = [part.latencies["e2e"] for part in sample.stretches]
        return Measurement(
            samples=samples,
            speed=1 / request_s if sample.pressure(self.protocol.slo) <= 1 else None,
            speed_despite_slo=1 / request_s,
            deviations=[part.count * (request_s - (part.mean() or 0.0)) / usual_s for part in times],
        )

    def value(self, speed: float) -> float:
        return self.setup.turns_per_task / speed

    def speed_of(self, samples: list[Sample]) -> float | None:
        return self.read(samples, []).speed


OBJECTIVES: dict[ObjectiveName, type[Objective]] = {
    "throughput": ThroughputObjective,
    "latency": LatencyObjective,
    "cost": CostObjective,
}
