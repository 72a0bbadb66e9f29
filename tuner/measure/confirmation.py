"""One round of a confirmation: a fresh launch of each arm on the same held-out sessions."""

import math
import statistics
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from profiler.replay.workload import Workload
from profiler.sample import Sample
from search_space.candidate import Candidate
from tuner.measure.decision import FEWEST_PAIRS, ever_met, samples_of
from tuner.measure.launcher import EngineLauncher, SideBySide
from tuner.measure.objectives import Objective
from tuner.measure.running_engine import RunningEngine
from tuner.measure.twins import on_twins
from tuner.schemas.run_state import Arm, Round

_SAME_LOAD, _SAME_FIRST_LOAD = 1.2, 1.6
"""Arms whose edges lie this close play one and the same replay, which compares them best.

The search's estimates of the edges are rough and flatter the finalist, so at first they count for less.
"""
OPENING_SHARE = 1 / 3
_CROWDED_OPENING_LOAD = 0.9
"""Of the incumbent's edge. There the pairs are played past the edge, so the opening shows the SLO met."""
_FEWEST_STRETCHES, _MOST_LENGTHENING = 2, 4.0
_LEAST_UNSEEN_SHARE = 0.25

Afterwards = Callable[[Arm, RunningEngine], Awaitable[None]]


@dataclass(frozen=True)
class _Played:
    opening: Sample | None
    samples: list[Sample]
    sessions: set[str]
    noisy: bool


@dataclass(frozen=True)
class Contest:
    launcher: EngineLauncher
    goal: Objective
    workload: Workload
    arms: Mapping[Arm, Candidate]
    seed: int
    searched: Mapping[Arm, Sequence[Sample]] = field(default_factory=dict)
    """The search's replays. They aim the first loads, and are no evidence."""
    may_repeat: Callable[[], bool] = lambda: True
    twin: EngineLauncher | None = None
    """A second group of GPUs. Two arms then play at once, and swap their groups from round to round."""
    lead: float | None = None
    """The finalist's speed over the incumbent's, if the search measured that side by side."""

    def arms_after(self, earlier: Sequence[Round]) -> dict[Arm, Candidate]:
        """Nothing is decided by stock's figure, so beside a finalist it plays only until it has one."""
        shown = sum("stock" in r.readings and r.readings["stock"].settled for r in earlier)
        is_done = shown >= FEWEST_PAIRS and "finalist" in self.arms
        return {arm: candidate for arm, candidate in self.arms.items() if not (arm == "stock" and is_done)}

    async def play_round(
        self, earlier: Sequence[Round], window_s: float, afterwards: Afterwards | None = None
    ) -> Round:
        began, arms, label = time.monotonic(), self.arms_after(earlier), f"Pair {len(earlier) + 1}"
        seed, workload = self.seed + 1000 * (len(earlier) + 1), self._unseen(earlier)
        known = {arm: [*self.searched.get(arm, ()), *samples_of(earlier, arm)] for arm in arms}
        loads = self._loads(known, earlier)
        opening_load, is_crowded = loads["incumbent"], self.goal.protocol.is_crowded
        if is_crowded and (edge := self.goal.aim(known["incumbent"])):
            opening_load = _CROWDED_OPENING_LOAD * edge
        is_first = not earlier or (is_crowded and not ever_met(earlier, self.goal.protocol.slo))
        opens = is_first and "finalist" in arms and loads["finalist"] != opening_load
        in_turns, afterwards_s = await self.launcher.can_take_turns(list(arms.values())), 0.0
        self.launcher.forget_weights(list(arms.values()))

        async def play(arm: Arm, running: RunningEngine) -> _Played:
            opening = None
            if opens and arm != "stock":
                opening = await self.goal.play(
                    running, opening_load, OPENING_SHARE * window_s, seed - 1, like=known[arm]
                )
            # Recorded text may be scarce, and is kept for further pairs.
            has_room = in_turns and not is_crowded and not running.workload.has_recorded_text
            first = await self.goal.play(
                running,
                loads[arm],
                window_s,
                seed,
                _FEWEST_STRETCHES,
                like=known[arm] or known["incumbent"],
                longer_by=_lengthening(arm, loads, known) if has_room else 1.0,
            )
            return _Played(
                opening,
                await self.goal.home_in(running, first, window_s, _ending_in(arm, known), self.may_repeat),
                running.sessions,
                running.noisy,
            )

        async def finish(arm: Arm, running: RunningEngine) -> None:
            nonlocal afterwards_s
            if afterwards:
                started = time.monotonic()
                await afterwards(arm, running)
                afterwards_s += time.monotonic() - started

        async def alone(arm: Arm, running: RunningEngine) -> _Played:
            played = await play(arm, running)
            await finish(arm, running)
            return played

        async def together(side_by_side: SideBySide[Arm]) -> dict[Arm, _Played]:
            played = await side_by_side.each(play)
            for arm in arms:
                await side_by_side.one(arm, partial(finish, arm))
            return played

        # Alternating the order cancels what going first is worth, and a machine that warms up or cools down.
        arms = dict(reversed(arms.items())) if len(earlier) % 2 else arms
        if in_turns:
            played = await self.launcher.run_together(
                label, arms, workload, together, may_repeat=self.may_repeat
            )
        else:
            played = {}
            if self.twin:
                pair = {arm: candidate for arm, candidate in arms.items() if arm != "stock" or len(arms) == 2}
                launchers = (self.launcher, self.twin)
                played = await on_twins(launchers, label, pair, workload, play, finish, self.may_repeat)
            for arm in [arm for arm in arms if arm not in played]:
                work = partial(alone, arm)
                measured = await self.launcher.run(
                    f"{label}, {arm}", arms[arm], workload, work, may_repeat=self.may_repeat, side=arm
                )
                played[arm] = measured.value

        lasts = self.goal.alike([launch.samples[-1] for launch in played.values()])
        noise = self.goal.launch_noise(in_turns=in_turns)
        if is_crowded:  # Its stretches share their long answers, and so do not show all of the draw's luck.
            noise = self.goal.noise(min(last.requests for last in lasts), in_turns=in_turns)
        return Round(
            readings={
                arm: self.goal.read([*launch.samples[:-1], last], _ending_in(arm, known))
                for (arm, launch), last in zip(played.items(), lasts, strict=True)
            },
            opening={arm: launch.opening for arm, launch in played.items() if launch.opening},
            window_s=window_s,
            duration_s=time.monotonic() - began - afterwards_s,
            noisy=any(launch.noisy for launch in played.values()),
            in_turns=in_turns,
            on_twins=self.twin is not None,
            launch_noise=math.sqrt(2) * noise,
            sessions=sorted({session for launch in played.values() for session in launch.sessions}),
        )

    def _loads(
        self, known: Mapping[Arm, Sequence[Sample]], earlier: Sequence[Round]
    ) -> dict[Arm, float | None]:
        """Each arm plays at its own edge, where nothing has to be assumed of how it bears more or less."""
        loads = {
            arm: self.goal.confirming_load(samples or known["incumbent"], _ending_in(arm, known))
            for arm, samples in known.items()
        }
        before, after = loads["incumbent"], loads.get("finalist")
        if self.goal.protocol.is_crowded:  # At a wall, a few percent of load decide which side is measured.
            return loads
        if not (before and after and self.goal.seeks_an_edge):
            return loads
        if ratio := self._paired_ratio(earlier):
            after = loads["finalist"] = ratio * before
        if max(before / after, after / before) <= (_SAME_LOAD if earlier else _SAME_FIRST_LOAD):
            loads["incumbent"] = loads["finalist"] = statistics.geometric_mean([before, after])
        return loads

    def _paired_ratio(self, earlier: Sequence[Round]) -> float | None:
        """Of the two edges, from replays side by side. The machine's speed differed between the others."""
        if not earlier:
            return self.lead
        if not all(played.in_turns for played in earlier):
            return None
        before, after = (self.goal.aim(samples_of(earlier, arm)) for arm in ("incumbent", "finalist"))
        return after / before if before and after else None

    def _unseen(self, earlier: Sequence[Round]) -> Workload:
        """Each round gets new sessions. Only a small recording is used again, by fresh launches."""
        seen = {session for played in earlier for session in played.sessions}
        if not seen:
            return self.workload
        unseen = tuple(session for session in self.workload.sessions if session.id not in seen)
        largest = max(len(played.sessions) for played in earlier)
        if len(unseen) < max(2 * largest, _LEAST_UNSEEN_SHARE * len(self.workload.sessions)):
            return self.workload
        return replace(self.workload, sessions=unseen)


def _lengthening(arm: Arm, loads: Mapping[Arm, float | None], known: Mapping[Arm, Sequence[Sample]]) -> float:
    """Side by side, idle time is skipped, so an arm that idles plays a longer window in the same time."""
    load = loads[arm]
    played = [sample for other in known if loads[other] == load for sample in known[other] if sample.load]
    busy_s = sum((sample.busy_share or 1.0) * sample.window_s for sample in played)
    offered = sum((sample.load or 0.0) * sample.window_s for sample in played)
    if not (load and played):
        return 1.0
    return min(_MOST_LENGTHENING, max(1.0, offered / busy_s / load))


def _ending_in(arm: Arm, known: Mapping[Arm, Sequence[Sample]]) -> list[Sequence[Sample]]:
    return [samples for _, samples in sorted(known.items(), key=lambda item: item[0] == arm)]
