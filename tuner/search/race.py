"""A candidate against the leader, on a replay that both play. Only one that is ahead is measured in full."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from profiler.replay.workload import Workload
from profiler.sample import Sample
from search_space.candidate import Candidate
from tuner.measure.budget import heat_requests
from tuner.measure.launcher import EngineLauncher, Measured, SideBySide
from tuner.measure.objectives import SWAMPED, LatencyObjective, Objective
from tuner.measure.points import point_of
from tuner.measure.promptness import promptness
from tuner.measure.running_engine import RunningEngine
from tuner.measure.tails import ALL_METRICS, PACE_METRICS, Stall, worst_stall
from tuner.schemas.report import GateResult, TrialStatus
from tuner.schemas.run_state import Duel, Measurement, Stage, TrialRecord, TrialResult
from tuner.search.study import Search

Side = Literal["challenger", "leader"]

_WINDOWS, _WINDOWS_IN_A_CROWD = 4, 6
_MORE_THROUGH = 1.06
_HEAT_NOISE = 0.03
"""Mostly for how short prompts differ from the traffic's."""
_FAR_AHEAD = 1.8
"""With this much less pressure than the leader, a challenger's edge is elsewhere, and is looked for."""
_ALTERNATING = {False: "on the same replay", True: "in a rematch"}
_TAIL_ALLOWANCE = 2
"""One short replay shows a tail roughly, so it may grow by this multiple of what a confirmation allows."""


@dataclass(frozen=True)
class Race:
    launcher: EngineLauncher
    goal: Objective
    workload: Workload
    window_s: float
    search: Search
    trial: TrialRecord
    gate: Callable[[RunningEngine], Awaitable[GateResult]]
    max_tail_growth: float

    async def run(self) -> Measured[TrialResult]:
        sides: dict[Side, Candidate] = {
            "leader": self.search.state.leader.candidate,
            "challenger": self.trial.candidate,
        }
        label = f"Trial {self.trial.number}"
        if await self.launcher.can_take_turns(list(sides.values())):
            return await self.launcher.run_together(label, sides, self.workload, self._side_by_side)
        return await self._one_after_the_other(label)

    async def _side_by_side(self, side_by_side: SideBySide[Side]) -> Measured[TrialResult]:
        def measured(result: TrialResult) -> Measured[TrialResult]:
            return Measured(result, side_by_side.noisy)

        heat, gate, seed = None, None, self.search.seed + 10 * self.trial.number
        if self.search.state.shows_in_a_heat(self.search.state.spot(self.trial)):
            heat, sample = await self._heat(side_by_side, seed + 5)
            # A burst is no point on the curve of loads, and says nothing of the SLO.
            heat_result = self._stopped(heat, [sample], "in a short heat").model_copy(
                update={"pressure": None, "points": []}
            )
            if self._is_pruned("heat", heat, []):
                return measured(heat_result)
            # The gate takes less time than the replay, and it is where lighter formats fall.
            gate = await side_by_side.one("challenger", self.gate)
            if gate.verdict != "passed" or self.trial.aim.undoes or self.trial.aim.heat_only:
                return measured(self._gated(heat_result, self._leading, gate))
        load = self.goal.duel_load(
            self._leading, self.search.state.samples_of(self.search.state.leader.number)
        )
        played = await side_by_side.each(lambda _, running: self._play(running, load, seed))
        challenger, rival = self.goal.alike([played["challenger"], played["leader"]])
        duel = self._duel(challenger, rival, in_turns=True)
        duel = _combined(duel, heat) if heat else duel
        result = await side_by_side.one(
            "challenger", lambda running: self._judge(running, duel, challenger, rival, gate)
        )
        return measured(result.model_copy(update={"rival_sample": rival}))

    async def _one_after_the_other(self, label: str) -> Measured[TrialResult]:
        """A launch costs too much to repeat the leader's for every trial, so its stored replay stands in."""
        rival, noisy = self.goal.edge(self._leading), False
        if self.trial.aim.rematch:
            load, seed = rival.asked_load, rival.seed + 10 * self.trial.number
            fresh = await self.launcher.run(
                f"{label}, the leader",
                self.search.state.leader.candidate,
                self.workload,
                lambda running: self._play(running, load, seed),
                side="leader",
            )
            rival, noisy = fresh.value, fresh.noisy

        async def work(running: RunningEngine) -> TrialResult:
            challenger = await self._play(running, rival.asked_load, rival.seed)
            return await self._judge(
                running, self._duel(challenger, rival, in_turns=False), challenger, rival, None
            )

        measured = await self.launcher.run(label, self.trial.candidate, self.workload, work)
        return Measured(measured.value, measured.noisy or noisy)

    async def _play(self, running: RunningEngine, load: float | None, seed: int) -> Sample:
        return await self.goal.play(running, load, self.window_s, seed, like=self._leading.samples)

    async def _heat(self, side_by_side: SideBySide[Side], seed: int) -> tuple[Duel, Sample]:
        """Both answer the same few requests, as many at once as the leader has at its edge.

        The answers have one length, since among so few, another choice of words would decide the heat.
        """
        usual = self.goal.edge(self._leading)
        streams, requests = max(1, round(usual.in_flight)), heat_requests(self.goal.protocol, self.window_s)
        tokens = math.ceil(usual.output_tokens / max(1, usual.requests))
        played = await side_by_side.each(
            lambda _, running: running.play(lambda planner: planner.burst(streams, requests, tokens, seed))
        )
        lead = promptness(played["challenger"]) / promptness(played["leader"])
        noise = math.hypot(_HEAT_NOISE, LatencyObjective.scatter / math.sqrt(requests))
        return self._duel_of(lead, noise, in_turns=True), played["challenger"]

    async def _judge(
        self, running: RunningEngine, duel: Duel, challenger: Sample, rival: Sample, gate: GateResult | None
    ) -> TrialResult:
        slo, leading = self.goal.protocol.slo, self._leading
        where = "side by side" if duel.in_turns else _ALTERNATING[self.trial.aim.rematch]
        is_crowded = self.goal.protocol.is_crowded
        # What a smaller batch would cost it is only inferred, and a launch is dearer than a replay.
        got_more_through = is_crowded and challenger.throughput > _MORE_THROUGH * rival.throughput
        is_behind = self._is_pruned("replay", duel, [challenger])
        if is_behind and not got_more_through:
            return self._stopped(duel, [challenger], where)
        is_far_ahead = rival.smooth_pressure(slo) > _FAR_AHEAD * challenger.smooth_pressure(slo)
        is_far_ahead |= challenger.missed_by_priming(slo)
        # One replay does not show whether a crowded server's edge is a wall, or lies well short of one.
        needs_edge = is_far_ahead or is_crowded
        if leading.speed is None or challenger.load is None or needs_edge or not leading.load:
            windows = _WINDOWS_IN_A_CROWD if is_crowded else _WINDOWS
            reading = await self.goal.complete(running, challenger, self.window_s, windows)
        else:
            reading = Measurement(samples=[challenger], speed=leading.speed, load=self.goal.aim([challenger]))
        # Past two walls the duel itself is the more precise, and a rematch doubts the leader's figure.
        has_walls = all(map(self.goal.has_wall, (reading.samples, leading.samples)))
        stands = (has_walls or self.trial.aim.rematch) and not (is_far_ahead or is_behind)
        # A leader's figure is a product of leads, and holds the luck of each. Its own replays do not.
        to_beat = leading.speed if duel.in_turns else self.goal.speed_of(leading.samples)
        if len(reading.samples) > 1 and reading.speed and to_beat and not stands:
            duel = duel.model_copy(update={"lead": reading.speed / to_beat, "resolved": True, "reach": 0.0})
            where = "in capacity"
            is_behind = self._is_pruned("capacity", duel, reading.samples)
        result = self._stopped(duel, reading.samples, where)
        if is_behind:
            return result
        if stall := self._stall(challenger, rival):
            found = {
                "reason": f"{result.reason}, but {stall}",
                "worse_tail": str(stall),
                "allowed_by": stall.option,
            }
            return result.model_copy(update=found)
        return self._gated(result, reading, gate or await self.gate(running))

    def _gated(self, result: TrialResult, reading: Measurement, gate: GateResult) -> TrialResult:
        assert result.duel
        if reading.speed and self._leading.speed:
            # The ratio is what was measured alike for both, so the figure follows from it.
            reading = reading.model_copy(update={"speed": self._leading.speed * result.duel.lead})
        status: TrialStatus = "passed"
        if gate.verdict != "passed":
            status, reason = "gate_failed", f"{result.reason}, but {gate.summary}"
        elif reading.speed is None:
            status, reason = "slo_unmet", "it met the SLO at no load that was tried"
        else:
            reason = result.reason
        pressure = min((point.pressure for point in result.points), default=None)
        found = {"status": status, "reason": reason, "pressure": pressure, "reading": reading, "gate": gate}
        return result.model_copy(update=found)

    @cached_property
    def _leading(self) -> Measurement:
        result = self.search.state.leader.result
        assert result and result.reading
        return result.reading

    def _duel(self, challenger: Sample, rival: Sample, *, in_turns: bool) -> Duel:
        lead = self.goal.lead(challenger, rival, self._leading.samples)
        duel = self._duel_of(lead, self.goal.noise(challenger.requests, in_turns=in_turns), in_turns=in_turns)
        resolved = all(self.goal.resolves(sample, self._leading.samples) for sample in (challenger, rival))
        reach = self.goal.reach(lead, challenger, rival)
        return duel.model_copy(update={"resolved": resolved and not challenger.failed, "reach": reach})

    def _duel_of(self, lead: float, noise: float, *, in_turns: bool) -> Duel:
        predicted = self.search.state.predicted_lead(self.trial)
        return Duel(
            rival=self.search.state.leader.number,
            lead=lead,
            noise=noise,
            predicted=predicted,
            in_turns=in_turns,
        )

    def _is_pruned(self, stage: Stage, duel: Duel, samples: list[Sample]) -> bool:
        met_slo = any(sample.pressure(self.goal.protocol.slo) <= 1 for sample in samples)
        return self.search.should_prune(self.trial.number, stage, duel, met_slo=met_slo)

    def _stall(self, challenger: Sample, rival: Sample) -> Stall | None:
        if self.search.state.outlook.incumbent.speed is None:
            return None
        slo = self.goal.protocol.slo
        # In an overloaded server, waits show only how long its queue has had to grow.
        is_overloaded = rival.load is not None and rival.smooth_pressure(slo) > SWAMPED
        metrics = PACE_METRICS if is_overloaded else ALL_METRICS
        return worst_stall([(rival, challenger)], slo, _TAIL_ALLOWANCE * self.max_tail_growth, metrics)

    def _stopped(self, duel: Duel, samples: list[Sample], where: str) -> TrialResult:
        first, slo, leader = samples[0], self.goal.protocol.slo, self.search.state.leader.result
        assert leader and leader.score
        rival = f"trial {duel.rival}" if duel.rival else "the incumbent"
        if duel.resolved:
            reason = f"{duel.lead:.2f} times {rival} (+/- {duel.ratio_noise:.0%}) {where}"
        else:
            place = "ahead of" if duel.lead > 1 else "behind"
            reason = f"{place} {rival} {where}, which could not tell by how much"
        if first.first_error:
            reason += f"; {first.failed} requests failed: {first.first_error}"
        return TrialResult(
            status="stopped_early",
            reason=reason,
            score=leader.score * duel.lead,
            # Past the leader's edge a miss shows no more than that it is slower.
            pressure=first.pressure(slo) if self._leading.speed is None or first.load is None else None,
            duel=duel,
            points=[point_of(sample, slo) for sample in samples],
        )


def _combined(duel: Duel, heat: Duel) -> Duel:
    """Each counts by its precision."""
    weight = heat.noise**2 / (heat.noise**2 + duel.noise**2)
    lead = duel.lead**weight * heat.lead ** (1 - weight)
    return (
        duel.model_copy(update={"lead": lead, "noise": duel.noise * math.sqrt(weight)})
        if duel.resolved
        else duel
    )
