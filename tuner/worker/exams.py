"""The full gates as a run holds them: what they ask, and each engine's part on a launch that is running."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from profiler.demand import Pace
from profiler.replay.workload import Workload
from profiler.sample import Sample
from search_space.engines import get_engine
from store.blobs import read_blob
from tuner.endpoints.workloads import load_workload, profile_of
from tuner.gates.cases import CASES
from tuner.gates.duration import EngineSpeed, estimate_s
from tuner.gates.exam import Exam, Reference, Sitting, demands_of, examine, judge, record_reference
from tuner.gates.limits import Limits
from tuner.gates.prompt_parts import Fate
from tuner.gates.reliability import Demands, Drills, Ordeal
from tuner.measure.running_engine import RunningEngine
from tuner.schemas.report import GateResult
from tuner.schemas.run_state import Setup
from tuner.worker.job import JobContext

_BATCHING_GAIN = {"card": 30, "cpu": 2}
"""How many times one stream's tokens a batch gives. It only enters an estimate of time."""


@dataclass(frozen=True)
class Examiner:
    job: JobContext
    setup: Setup
    workload: Workload
    """Both halves of the traffic."""
    overload_s: float

    @classmethod
    def of(cls, job: JobContext) -> Self:
        """Once the baseline is stored."""
        workload = load_workload(job.lease.db, job.spec, job.setup.target.context)
        return cls(job, job.setup, workload, job.schedule.search_window_s)

    @cached_property
    def exam(self) -> Exam:
        spec = self.job.spec
        with self.job.lease.db.read() as session:
            cases = CASES.validate_json(read_blob(session, spec.evaluation)) if spec.evaluation else []
        stock = self.setup.stock.candidate
        kv_tokens = get_engine(stock.engine).fit(stock, self.setup.target).kv_tokens
        unseen = self.workload.without(self.setup.calibrated_on)
        return Exam.of(unseen, cases, self._demands(kv_tokens), spec.seed)

    def estimate_s(
        self, unloaded: Sample, fates: Mapping[str, Fate], reasoning_tokens: float = 0.0
    ) -> tuple[float, float]:
        """For stock's part and for the finalist's."""
        prompt_token_s, token_s = Pace.of_prompts(unloaded), unloaded.latencies["tpot"].mean() or 1e-3
        gain = _BATCHING_GAIN["card" if self.setup.target.device.card else "cpu"]
        return estimate_s(
            self.exam, EngineSpeed(1 / prompt_token_s, gain / token_s, token_s, reasoning_tokens), fates
        )

    async def record(self, stock: RunningEngine, limits: Limits) -> Reference:
        return await record_reference(stock.client, self.exam, stock.say, is_noisy=limits.is_raised)

    async def examine(self, finalist: RunningEngine, reference: Reference) -> Sitting:
        """It must be the last work of its launch, since the engine may not survive the drills."""
        sitting = await examine(
            finalist.client, reference, self._demands(finalist.cache_tokens), finalist.say
        )
        await finalist.require_undisturbed()
        return sitting

    async def repeat(
        self, stock: RunningEngine, kv_tokens: int | None, sitting: Sitting
    ) -> dict[str, Ordeal]:
        """The drills in which the finalist lost requests, at the size of the finalist's cache."""
        drills = Drills(stock.client, self._demands(kv_tokens), self.job.spec.seed)
        return await drills.run(stock.say, sitting.drills_to_repeat)

    def judge(self, reference: Reference, sitting: Sitting, repeated: dict[str, Ordeal]) -> list[GateResult]:
        return judge(reference, sitting, self.job.limits, self.job.spec.task_tolerance, repeated)

    def _demands(self, kv_tokens: int | None) -> Demands:
        demands = demands_of(self.workload, self.setup.target.context, kv_tokens)
        burst = max(demands.burst, self._busiest_second)
        return replace(demands, burst=burst, overload_s=self.overload_s)

    @cached_property
    def _busiest_second(self) -> int:
        arrivals = profile_of(self.job.lease.db, self.job.spec).arrivals
        return arrivals.busiest_second.requests if arrivals and arrivals.busiest_second else 0


def stored_reference(job: JobContext) -> Reference | None:
    if (digest := job.baseline.exam_blob) is None:
        return None
    with job.lease.db.read() as session:
        return Reference.model_validate_json(read_blob(session, digest))
