"""Dividing a run's time between search and confirmation."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from profiler.sample import Sample
from tuner.gain import log_margin
from tuner.records import Protocol, Round, Schedule
from tuner.spec import TuneSpec

OVERRUN = 1.06
"""Measuring is broken off at this multiple of the budget."""
_LONGEST_WINDOW_S = 120.0
_CONFIRM_SHARE = 0.55
_MOST_CONFIRM_SHARE = 0.8
_MOST_GATES_SHARE = 0.15
_GATES_IN_FIDELITIES = 8
_MOST_STRETCH = 1.5


@dataclass(frozen=True)
class Costs:
    """Measured in the baseline."""

    launch_s: float
    overhead_s: float
    gate_s: float
    windows_per_launch: float
    arms: int

    def confirmation_s(self, pairs: int, window_s: float) -> float:
        launch_s = self.launch_s + self.windows_per_launch * (self.overhead_s + window_s)
        return pairs * self.arms * launch_s + self.gate_s


def shortest_window_s(spec: TuneSpec, protocol: Protocol) -> float:
    """Much shorter, and a window would show how it began rather than a steady state."""
    if spec.goal == "latency" and protocol.recorded_load is None:  # One request at a time has no such state.
        return spec.window or max(2.0, 4 * protocol.unloaded_s)
    return spec.window or max(2.0, 4 * protocol.pace_s)


def search_window_s(spec: TuneSpec, protocol: Protocol) -> float:
    """A hundredth of the budget, or up to twice that where a window would hold only a few requests."""
    wanted_s = min(max(spec.budget / 100, 10 * protocol.pace_s), spec.budget / 50, _LONGEST_WINDOW_S / 2)
    return spec.window or max(shortest_window_s(spec, protocol), wanted_s)


def make_schedule(spec: TuneSpec, protocol: Protocol, costs: Costs, left_s: float) -> Schedule:
    shortest = shortest_window_s(spec, protocol)
    gates_s = min(2 * costs.launch_s + _GATES_IN_FIDELITIES * costs.gate_s, _MOST_GATES_SHARE * spec.budget)
    left_s -= gates_s
    affordable = (n for n in (5, 4) if costs.confirmation_s(n, shortest) <= _MOST_CONFIRM_SHARE * left_s)
    pairs = spec.pairs or next(affordable, 3)
    fixed_s = costs.confirmation_s(pairs, 0)
    per_window_s = costs.confirmation_s(pairs, 1) - fixed_s
    window_s = _bounded(spec, protocol, (_CONFIRM_SHARE * left_s - fixed_s) / per_window_s)
    return Schedule(
        pairs=pairs,
        search_window_s=search_window_s(spec, protocol),
        confirm_window_s=window_s,
        confirm_s=costs.confirmation_s(pairs, window_s),
        launch_s=costs.launch_s,
        gates_s=gates_s,
        trial_s=costs.launch_s + costs.overhead_s + search_window_s(spec, protocol),
    )


def next_window_s(
    spec: TuneSpec, protocol: Protocol, schedule: Schedule, rounds: Sequence[Round], left_s: float
) -> float:
    """The window that lets the remaining rounds end on time. It depends on the clock, never on results."""
    if not rounds:
        return _bounded(
            spec, protocol, schedule.confirm_window_s * min(_MOST_STRETCH, left_s / schedule.confirm_s)
        )
    timed = [sum(s.window_s for reading in r.readings.values() for s in reading.samples) for r in rounds]
    untimed_s = statistics.fmean(r.duration_s - own for r, own in zip(rounds, timed, strict=True))
    windows = statistics.fmean(own / r.window_s for r, own in zip(rounds, timed, strict=True))
    fitting = (left_s / (schedule.pairs - len(rounds)) - untimed_s) / windows
    return _bounded(spec, protocol, min(fitting, _MOST_STRETCH * schedule.confirm_window_s))


def provable_gain(sample: Sample, schedule: Schedule, launch_noise: float) -> float:
    """An estimate: a launch's own noise, plus that of drawing a window's few requests."""
    times = sample.latencies["e2e"].values
    spread = statistics.pstdev(times) / statistics.fmean(times) if times else 1.0
    requests = max(1.0, sample.requests * schedule.confirm_window_s / sample.window_s)
    deviation = math.sqrt(2 * (launch_noise**2 + spread**2 / requests))
    return math.exp(log_margin(deviation, schedule.pairs))


def _bounded(spec: TuneSpec, protocol: Protocol, window_s: float) -> float:
    return spec.window or max(shortest_window_s(spec, protocol), min(window_s, _LONGEST_WINDOW_S))
