from contextlib import nullcontext
from types import SimpleNamespace

from tuner.measure.launcher import SideBySide


class SideBySideLauncher:
    """A launcher that is also each engine that it launches. A subclass adds `play`."""

    noisy, sessions, in_turns = False, frozenset(), True
    workload = SimpleNamespace(has_recorded_text=False)

    def __init__(self):
        self.launched, self.forgotten = [], 0

    def forget_weights(self, _):
        self.forgotten += 1

    async def can_take_turns(self, _):
        return self.in_turns

    async def run_together(self, label, candidates, workload, work, **_):
        self.launched += candidates.values()
        return await work(SideBySide(dict.fromkeys(candidates, self)))

    def freeze(self):
        pass

    thaw = freeze

    def blamed(self, _):
        return nullcontext()
