"""The objectives: how a launch is measured for each, and what its figure means."""

import math
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar

from profiler.capacity import MOST_WINDOWS, bracket, capacity, search_loads
from profiler.replay.fillers import OutOfTextError
from profiler.replay.planner import Window
from profiler.sample import Sample
from tuner.records import Protocol, Reading, Setup
from tuner.rig import Stand
from tuner.spec import Objective

_FEWEST_SINGLE_REQUESTS = 4
_PRESSURE_WEIGHT, _LEAST_PRESSURE_WEIGHT = 0.3, 0.03
_OVERLOAD = 1.5
_LAUNCH_NOISE = {"cpu": 0.07, "card": 0.025}
"""The first was measured on shared cores; the second is an assumption."""


@dataclass(frozen=True)
class Goal(ABC):
    setup: Setup
    protocol: Protocol

    figure: ClassVar[str]
    unit: ClassVar[str]
    windows_per_launch: ClassVar[float]
    """What a launch typically needs, for planning."""
    scatter: ClassVar[float]
    """How much one request adds to the deviation of a replay's merit."""

    @abstractmethod
    def first_load(self) -> float | None: ...

    @abstractmethod
    async def complete(
        self,
        stand: Stand,
        first: Sample,
        window_s: float,
        windows: int = MOST_WINDOWS,
        like: Reading | None = None,
    ) -> Reading:
        """Measures whatever else is needed after the first replay. `like` is of a similar candidate."""

    @abstractmethod
    def merit(self, sample: Sample) -> float:
        """Ranks two candidates on one and the same replay. It is never reported."""

    @abstractmethod
    def value(self, speed: float) -> float:
        """A speed in the unit that users see."""

    def lead(self, own: Sample, rival: Sample, leading: Reading) -> float:
        """An estimate of the ratio of two speeds, from one replay. `leading` is all known of the rival."""
        return self.merit(own) / self.merit(rival)

    def hardest(self, reading: Reading) -> Sample:
        """The replay that shows what limits it."""
        return reading.samples[0]

    def edge(self, reading: Reading) -> Sample:
        """The replay on which a challenger has to beat it: the first past its capacity."""
        met, missed = bracket(reading.samples, self.protocol.slo) if reading.load else (None, None)
        return missed or met or reading.samples[0]

    @property
    def launch_noise(self) -> float:
        return _LAUNCH_NOISE["card" if self.setup.target.device.card else "cpu"]

    def noise(self, sample: Sample) -> float:
        return math.hypot(self.launch_noise, self.scatter / math.sqrt(max(1, sample.requests)))

    async def with_overload(self, stand: Stand, reading: Reading, window_s: float) -> Reading:
        """Adds a replay well past its capacity: at the edge itself, what breaks first may not show yet."""
        if (
            not reading.speed
            or not reading.load
            or (self.hardest(reading).load or 0) > _OVERLOAD * reading.load
        ):
            return reading
        try:
            sample = await self.play(stand, _OVERLOAD * reading.load, window_s, reading.samples[-1].seed + 1)
        except OutOfTextError:
            return reading
        return reading.model_copy(update={"samples": [*reading.samples, sample]})

    async def play(self, stand: Stand, load: float | None, window_s: float, seed: int) -> Sample:
        protocol, whole_tasks = self.protocol, self.protocol.slo.has("task")
        if load is None:
            requests = max(_FEWEST_SINGLE_REQUESTS, round(window_s / protocol.unloaded_s))
            sample = await stand.play(lambda planner: planner.single(requests, seed, whole_tasks=whole_tasks))
        else:
            window = Window(window_s, protocol.pace_s, protocol.drain_s, whole_tasks)
            sample = await stand.play(lambda planner: planner.steady(load, window, seed))
        return sample.model_copy(update={"asked_load": load, "seed": seed})


class Throughput(Goal):
    figure = "capacity"
    unit = "tokens/s"
    windows_per_launch = 2.6
    scatter = 0.25

    def first_load(self) -> float:
        # Batching gives more than the one request at a time that was measured.
        return (1.0 if self.setup.target.device.accelerator == "cpu" else 4.0) / self.protocol.unloaded_s

    async def complete(
        self,
        stand: Stand,
        first: Sample,
        window_s: float,
        windows: int = MOST_WINDOWS,
        like: Reading | None = None,
    ) -> Reading:
        seed = first.seed

        async def play(load: float) -> Sample:
            nonlocal seed
            # Built prompts get new text each time, so the same sessions can serve at every load.
            seed += stand.script.has_recorded_text
            return await self.play(stand, load, window_s, seed)

        slo, known = self.protocol.slo, [first]
        if like and first.pressure(slo) > 1 and (met := bracket(like.samples, slo)[0]) and met.asked_load:
            with suppress(OutOfTextError):
                known.append(await play(met.asked_load))
        samples = await search_loads(play, known, slo, windows)
        found = capacity(samples, self.protocol.slo)
        speed = found.tokens_per_s / self.setup.target.device.count if found.tokens_per_s else None
        return Reading(samples=samples, speed=speed, load=found.load, settled=found.settled)

    def merit(self, sample: Sample) -> float:
        return float(max(sample.tokens_per_s, 1e-6) * sample.pressure(self.protocol.slo) ** -_PRESSURE_WEIGHT)

    def lead(self, own: Sample, rival: Sample, leading: Reading) -> float:
        """Where the rival's latency rises steeply with load, a lower one buys little capacity."""
        slo, weight = self.protocol.slo, _PRESSURE_WEIGHT
        met, missed = bracket(leading.samples, slo)
        if met and missed and met.load and missed.load:
            slope = math.log(missed.load / met.load) / math.log(missed.pressure(slo) / met.pressure(slo))
            weight = min(weight, max(_LEAST_PRESSURE_WEIGHT, slope / 2))
        eased = (rival.pressure(slo) / own.pressure(slo)) ** (weight - _PRESSURE_WEIGHT)
        return float(super().lead(own, rival, leading) * eased)

    def value(self, speed: float) -> float:
        return speed

    def hardest(self, reading: Reading) -> Sample:
        pick = max if reading.speed else min
        return pick(reading.samples, key=lambda sample: sample.load or 0)


class Cost(Throughput):
    figure = "cost at capacity"
    unit = "$/M tokens"

    def value(self, speed: float) -> float:
        assert self.setup.price_per_hour is not None
        return self.setup.price_per_hour / 3600 / (speed * self.setup.target.device.count) * 1e6


class Latency(Goal):
    figure = "model time per task"
    unit = "s"
    windows_per_launch = 1.0
    scatter = 0.08

    def first_load(self) -> float | None:
        return self.protocol.recorded_load

    async def complete(
        self,
        stand: Stand,
        first: Sample,
        window_s: float,
        windows: int = MOST_WINDOWS,
        like: Reading | None = None,
    ) -> Reading:
        request_s = first.latencies["e2e"].mean()
        speed, met = 1 / request_s if request_s else None, first.pressure(self.protocol.slo) <= 1
        return Reading(samples=[first], speed=speed if met else None, speed_despite_slo=speed)

    def merit(self, sample: Sample) -> float:
        times = sample.latencies["e2e"]
        if not times.values:
            return 1e-9
        return (times.count / times.size) ** 4 * len(times.values) / sum(times.values)

    def value(self, speed: float) -> float:
        return self.setup.turns_per_task / speed


GOALS: dict[Objective, type[Goal]] = {"throughput": Throughput, "latency": Latency, "cost": Cost}
