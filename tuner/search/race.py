"""A candidate against the leader, on a replay that both play. Only one that is ahead is measured in full."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property

from profiler.replay.script import Script
from profiler.sample import Sample
from tuner.decision import worse_tail
from tuner.explanation import point_of
from tuner.goals import Goal
from tuner.records import Duel, Reading, TrialResult, Tried
from tuner.report import GateResult, TrialStatus
from tuner.rig import Measured, Rig, Stand
from tuner.search.proposer import Search
from tuner.search.prospects import LEAST_LEAD

_WINDOWS = 4
_HEAT_SHARE, _FEWEST_IN_A_HEAT, _HEAT_IN_PACES = 1 / 3, 30, 2
_HOPELESS_SIGMAS, _FAR_LEAD = 1.0, 0.25
_WORTH_KEEPING = 1.03
_TAIL_ALLOWANCE = 2
"""One short replay shows a tail roughly, so it may grow by this multiple of what a confirmation allows."""


@dataclass(frozen=True)
class Race:
    rig: Rig
    goal: Goal
    script: Script
    window_s: float
    search: Search
    trial: Tried
    gate: Callable[[Stand], Awaitable[GateResult]]
    max_tail_growth: float

    async def run(self) -> Measured[TrialResult]:
        label, rival, noisy = f"Trial {self.trial.number}", self.goal.edge(self._leading), False
        if self.trial.aim.rematch:
            load, seed = rival.asked_load, rival.seed + 10 * self.trial.number
            fresh = await self.rig.run(
                f"{label}, the leader",
                self.search.leader.candidate,
                self.script,
                lambda stand: self.goal.play(stand, load, self.window_s, seed),
            )
            rival, noisy = fresh.value, fresh.noisy
        own = await self.rig.run(label, self.trial.candidate, self.script, lambda s: self._contest(s, rival))
        return Measured(own.value, own.noisy or noisy)

    async def _contest(self, stand: Stand, rival: Sample) -> TrialResult:
        if self._needs_a_heat(rival):
            # On other sessions, since none may be sent twice and the full replay needs the leader's.
            heat = await self.goal.play(stand, rival.asked_load, _HEAT_SHARE * self.window_s, rival.seed + 5)
            mean, deviation = self.search.expect(self.trial, duel := self._duel(heat, rival))
            if mean + _HOPELESS_SIGMAS * deviation < math.log(LEAST_LEAD):
                return self._stopped(duel, [heat], "in a short heat")
        own = await self.goal.play(stand, rival.asked_load, self.window_s, rival.seed)
        duel, where = (
            self._duel(own, rival),
            "in a rematch" if self.trial.aim.rematch else "on the same replay",
        )
        if not self._wins(duel, [own]):
            return self._stopped(duel, [own], where)
        if tail := self._worse_tail(own):
            return self._stopped(duel, [own], f"{where}, but {tail}").model_copy(update={"worse_tail": tail})
        reading = await self.goal.complete(stand, own, self.window_s, _WINDOWS, self._leading)
        if len(reading.samples) > 1 and reading.speed and self._leading.speed and not self.trial.aim.rematch:
            duel = _with_capacity(duel, reading.speed / self._leading.speed)
            where = "on the same replay and in capacity"
            if not self._wins(duel, reading.samples):
                return self._stopped(duel, reading.samples, where)
        gate, result = await self.gate(stand), self._stopped(duel, reading.samples, where)
        status: TrialStatus = "passed"
        if gate.verdict != "passed":
            status, reason = "gate_failed", f"{result.reason}, but {gate.summary}"
        elif reading.speed is None:
            status, reason = "slo_unmet", "it met the SLO at no load that was tried"
        else:
            reason = result.reason
        pressure = min(point.pressure for point in result.points)
        found = {"status": status, "reason": reason, "pressure": pressure, "reading": reading, "gate": gate}
        return result.model_copy(update=found)

    @cached_property
    def _leading(self) -> Reading:
        result = self.search.leader.result
        assert result and result.reading
        return result.reading

    def _needs_a_heat(self, rival: Sample) -> bool:
        """It saves time on a likely loser, if a part of the window still holds enough to judge by."""
        return (
            _HEAT_SHARE * rival.requests >= _FEWEST_IN_A_HEAT
            and _HEAT_SHARE * self.window_s >= _HEAT_IN_PACES * self.goal.protocol.pace_s
            and self._leading.speed is not None
            and not (self.trial.aim.rematch or self.trial.aim.undoes)
            and self.search.expect(self.trial)[0] < 0
        )

    def _duel(self, own: Sample, rival: Sample) -> Duel:
        return Duel(
            rival=self.search.leader.number,
            lead=self.goal.lead(own, rival, self._leading),
            noise=self.goal.noise(own),
            predicted=self.search.predicted(self.trial),
        )

    def _wins(self, duel: Duel, samples: list[Sample]) -> bool:
        """It must be ahead as measured, and given all else known. With a change less, level will do."""
        if self._leading.speed is None and any(s.pressure(self.goal.protocol.slo) <= 1 for s in samples):
            return True
        believed = math.exp(self.search.expect(self.trial, duel)[0])
        if self.trial.aim.undoes:
            return duel.lead >= 1 / LEAST_LEAD and believed >= 1 / _WORTH_KEEPING
        return min(duel.lead, believed) > LEAST_LEAD

    def _worse_tail(self, own: Sample) -> str | None:
        same = [s for s in self.search.outlook.incumbent.samples if s.asked_load == own.asked_load]
        if not same or self.search.outlook.incumbent.speed is None:
            return None
        return worse_tail([(same[0], own)], self.goal.protocol.slo, _TAIL_ALLOWANCE * self.max_tail_growth)

    def _stopped(self, duel: Duel, samples: list[Sample], where: str) -> TrialResult:
        first, slo, leader = samples[0], self.goal.protocol.slo, self.search.leader.result
        assert leader and leader.score
        reason = f"an estimated {duel.lead:.2f} times the leader {where}"
        if first.first_error:
            reason += f"; {first.failed} requests failed: {first.first_error}"
        return TrialResult(
            status="stopped_early",
            reason=reason,
            score=leader.score * math.exp(self.search.expect(self.trial, duel)[0]),
            # Past the leader's edge a miss shows no more than that it is slower.
            pressure=first.pressure(slo) if self._leading.speed is None or first.load is None else None,
            duel=duel,
            points=[point_of(sample, slo) for sample in samples],
        )


def _with_capacity(duel: Duel, ratio: float) -> Duel:
    """The replay that both played is the steadier figure, but it cannot show a lead far past its load."""
    far = math.log(ratio) ** 2
    weight = (1 + far / (far + _FAR_LEAD**2)) / 2
    return duel.model_copy(update={"lead": ratio**weight * duel.lead ** (1 - weight)})
