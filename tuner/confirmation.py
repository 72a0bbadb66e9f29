"""One round of a confirmation: a fresh launch of each arm on the same held-out sessions."""

import contextlib
import statistics
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from profiler.replay.fillers import OutOfTextError
from profiler.replay.script import Script
from profiler.sample import Sample
from search_space.candidate import Candidate
from tuner.goals import Goal
from tuner.records import Arm, Reading, Round
from tuner.rig import Rig, Stand

_EQUAL_LOAD_ROUNDS = 2
_SATURATED_ROUND = 2
_SATURATING = 2.0
_BELOW_THE_EDGE = 0.9


@dataclass(frozen=True)
class Contest:
    rig: Rig
    goal: Goal
    script: Script
    arms: Mapping[Arm, Candidate]
    pairs: int
    incumbent_load: float | None
    """Where the baseline found the incumbent's edge."""
    seed: int
    may_repeat: Callable[[], bool] = lambda: True

    async def play_round(
        self,
        earlier: Sequence[Round],
        window_s: float,
        afterwards: Callable[[Arm, Stand], Awaitable[None]] | None = None,
    ) -> Round:
        number = len(earlier)
        seed = self.seed + 1000 * (number + 1)
        saturated: dict[Arm, Sample] = {}
        durations_s: dict[Arm, float] = {}

        async def work(arm: Arm, stand: Stand) -> Reading:
            began = time.monotonic()
            first = await self.goal.play(stand, self._first_load(arm, earlier), window_s, seed)
            reading = await self.goal.complete(stand, first, window_s)
            durations_s[arm] = stand.launch_s + time.monotonic() - began
            if number == _SATURATED_ROUND and reading.load:
                with contextlib.suppress(OutOfTextError):
                    saturated[arm] = await self.goal.play(
                        stand, _SATURATING * reading.load, window_s / 2, seed - 1
                    )
            if afterwards:
                await afterwards(arm, stand)
            return reading

        # Alternating the order cancels a machine that slowly warms up or cools down.
        launches = {
            arm: await self.rig.run(
                f"Pair {number + 1} of {self.pairs}, {arm}",
                self.arms[arm],
                self.script,
                partial(work, arm),
                may_repeat=self.may_repeat,
            )
            for arm in list(self.arms)[:: -1 if number % 2 else 1]
        }
        return Round(
            readings={arm: launch.value for arm, launch in launches.items()},
            saturated=saturated,
            window_s=window_s,
            duration_s=sum(durations_s.values()),
            noisy=any(launch.noisy for launch in launches.values()),
        )

    def _first_load(self, arm: Arm, earlier: Sequence[Round]) -> float | None:
        """All arms begin at the incumbent's edge, so the search's optimism gives the finalist no head start.

        Those replays also compare the arms' tails at equal load. Later each arm begins near its own edge.
        """
        if self.incumbent_load is None:
            return self.goal.first_load()
        whose: Arm = "incumbent" if len(earlier) < _EQUAL_LOAD_ROUNDS else arm
        loads = [load for r in earlier if (load := r.readings[whose].load)]
        return _BELOW_THE_EDGE * statistics.median(loads or [self.incumbent_load])
