"""A candidate against the leader, on replays that both play."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from profiler.replay.script import Script
from profiler.sample import Sample
from search_space.candidate import Candidate
from tuner.goals import Goal
from tuner.records import Reading, TrialResult
from tuner.report import GateResult, TrialStatus
from tuner.rig import Measured, Rig, Stand

LEAST_LEAD = 1.04
CLEAR_LEAD = 1.4
"""Below this, a lead could be the machine's drift since the leader was measured, or one lucky replay."""
_WINDOWS = 4


@dataclass(frozen=True)
class Leader:
    candidate: Candidate
    reading: Reading
    score: float


@dataclass(frozen=True)
class Race:
    rig: Rig
    goal: Goal
    script: Script
    window_s: float
    leader: Leader
    gate: Callable[[Stand], Awaitable[GateResult]]

    async def run(self, number: int, candidate: Candidate) -> Measured[TrialResult]:
        label, stored = f"Trial {number}", self.goal.hardest(self.leader.reading)
        load = stored.asked_load

        async def first_heat(stand: Stand) -> TrialResult | None:
            own = await self.goal.play(stand, load, self.window_s, stored.seed)
            close = LEAST_LEAD <= self._lead(own, stored) < CLEAR_LEAD and not self._first_to_meet_slo(own)
            return None if close else await self._decide(stand, own, stored, "on the same replay")

        heat = await self.rig.run(label, candidate, self.script, first_heat)
        if heat.value:
            return Measured(heat.value, heat.noisy)

        # The first replay chose this candidate, so only a new one can judge it without bias.
        async def play_anew(stand: Stand) -> Sample:
            return await self.goal.play(stand, load, self.window_s, stored.seed + 10 * number)

        fresh = await self.rig.run(f"{label}, the leader", self.leader.candidate, self.script, play_anew)

        async def rematch(stand: Stand) -> TrialResult:
            return await self._decide(stand, await play_anew(stand), fresh.value, "in a rematch")

        final = await self.rig.run(f"{label}, rematch", candidate, self.script, rematch)
        return Measured(final.value, final.noisy or fresh.noisy)

    async def _decide(self, stand: Stand, own: Sample, rival: Sample, where: str) -> TrialResult:
        """Only a candidate that is ahead is measured in full and gated."""
        lead, slo = self._lead(own, rival), self.goal.protocol.slo
        reason, score = f"an estimated {lead:.2f} times the leader {where}", self.leader.score * lead
        if lead < LEAST_LEAD and not self._first_to_meet_slo(own):
            if own.first_error:
                reason += f"; {own.failed} requests failed: {own.first_error}"
            # Past the leader's edge a miss shows no more than that it is slower.
            unmet = own.pressure(slo) if self.leader.reading.speed is None or own.load is None else None
            return TrialResult(status="stopped_early", reason=reason, score=score, pressure=unmet)
        reading = await self.goal.complete(stand, own, self.window_s, _WINDOWS)
        gate = await self.gate(stand)
        status: TrialStatus = "passed"
        if gate.verdict != "passed":
            status, reason = "gate_failed", gate.summary
        elif reading.speed is None:
            status, reason = "slo_unmet", "it met the SLO at no load that was tried"
        pressure = min(sample.pressure(slo) for sample in reading.samples)
        return TrialResult(
            status=status, reason=reason, score=score, pressure=pressure, reading=reading, gate=gate
        )

    def _lead(self, own: Sample, rival: Sample) -> float:
        return self.goal.merit(own) / self.goal.merit(rival)

    def _first_to_meet_slo(self, own: Sample) -> bool:
        return self.leader.reading.speed is None and own.pressure(self.goal.protocol.slo) <= 1
