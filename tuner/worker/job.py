"""What a step works with while it holds its lease."""

import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property

from sqlalchemy.orm import Session

from deployer.drafter_text import DrafterText, read_warm_up
from deployer.gpu_locks import spare_group
from deployer.kubernetes.client import Cluster
from deployer.kubernetes.pods import Pods
from profiler.replay.warm_up import WarmUp
from profiler.replay.workload import Workload
from profiler.slo import Slo
from search_space.candidate import Candidate
from search_space.hardware import detect_device
from store.blobs import read_blob
from store.database import UNAVAILABLE
from store.jobs import Lease, LeaseLost, enqueue
from store.settings import Settings
from store.states import ENDED, JobKind
from store.tables import Run
from tuner.endpoints.run_events import add_event
from tuner.endpoints.workloads import load_workload
from tuner.fleet.matching import group_count, online_capabilities
from tuner.gates.fidelity import REFERENCE
from tuner.gates.limits import Limits
from tuner.gates.scoring import GreedyAnswer
from tuner.measure.budget import is_worth_confirming, provable_gain
from tuner.measure.cluster_site import ClusterSite
from tuner.measure.device_sharing import Sharing
from tuner.measure.launcher import EngineLauncher
from tuner.measure.machine_site import MachineSite
from tuner.measure.objectives import OBJECTIVES, Objective
from tuner.reporting.run_summary import SUMMARY, summarize_run
from tuner.schemas.run_state import Baseline, RunState, Schedule, Setup
from tuner.schemas.steps import STEPS
from tuner.schemas.workers import NEEDS
from tuner.search.outlook import Outlook
from tuner.search.study import Search
from tuner.worker.clock import BudgetClock

DATABASE_PATIENCE_S = 600.0
"""A result that took minutes to measure is worth waiting with."""
_MOST_SHARED = 0.9
"""Of the device's memory, for engines side by side. The rest allows for the estimate's error."""


class JobContext:
    def __init__(self, lease: Lease, settings: Settings, gpu_ids: tuple[str, ...] = ()) -> None:
        self.gpu_ids = gpu_ids
        """The group of GPUs that is locked for it."""
        self.lease, self.settings, self.step = lease, settings, STEPS[lease.kind]
        with lease.db.read() as session:
            try:
                self.state = RunState.load(session, lease.run_id)
            except LookupError as error:
                raise LeaseLost(str(error)) from None
        self.spec = self.state.spec
        self.clock = BudgetClock(self.state, settings.lease_s)
        self.drafter_text = DrafterText.of(lease.db, self.spec.name)
        self._reference: list[GreedyAnswer] | None = None
        self._sharings: list[Sharing] = []

    @property
    def setup(self) -> Setup:
        assert self.state.setup is not None
        return self.state.setup

    @property
    def baseline(self) -> Baseline:
        assert self.state.baseline is not None
        return self.state.baseline

    @property
    def limits(self) -> Limits:
        """Of fidelity, with room for stock's noise once that is measured."""
        limits = Limits.of(self.spec)
        return limits.above(self.state.baseline.noise_floor) if self.state.baseline else limits

    @property
    def seed(self) -> int:
        """Runs that Trimtab starts each draw their own, or every night would confirm on the same sessions."""
        if baseline := self.state.baseline:
            return self.spec.seed if baseline.seed is None else baseline.seed
        row = self.state.row
        return self.spec.seed if row.cause == "request" else zlib.crc32(row.id.encode(), self.spec.seed) // 2

    @property
    def schedule(self) -> Schedule:
        leader = None if self.has_slight_leader else self.state.leader()
        return self.baseline.schedule.with_finalist(
            leader.result.launch_s if leader and leader.result else None
        )

    @property
    def provable_gain(self) -> float:
        return provable_gain(self.goal, self.goal.aim(self.baseline.reading.samples), self.baseline.schedule)

    @property
    def has_slight_leader(self) -> bool:
        """Its confirmation would all but surely end undecided. Meeting the SLO at all is never slight."""
        leader = self.state.leader()
        if self.state.confirmation or not (leader and leader.result and self.baseline.reading.speed):
            return False
        return not is_worth_confirming(leader.result, self.provable_gain)

    @property
    def goal(self) -> Objective:
        return OBJECTIVES[self.spec.goal](self.setup, self.baseline.protocol)

    @cached_property
    def pods(self) -> Pods:
        cluster, origin = Cluster.configured(self.settings), self.spec.origin
        assert cluster and origin  # Or this worker would not have matched the run.
        namespace = origin.namespace or cluster.namespaces[0]
        return Pods(cluster, self.settings, namespace, self.lease.run_id, self._off_the_clock, self.announce)

    @cached_property
    def launcher(self) -> EngineLauncher:
        return self.launcher_for(self.setup, self.gpu_ids)

    def launcher_for(self, setup: Setup, gpu_ids: Sequence[str] = ()) -> EngineLauncher:
        """On these GPUs, or else on those that the setup was made for."""
        logs = self.settings.home / "logs" / "runs" / self.lease.run_id
        origin = self.spec.origin if setup.pod else None
        site = ClusterSite(self.pods, origin, setup) if origin else self._machine_site(setup, gpu_ids)
        return EngineLauncher(
            self.settings, setup.stock, site, logs, self.say, self.announce, setup.target_of, self._warm_up
        )

    @cached_property
    def _warm_up(self) -> WarmUp | None:
        """This run's alone, since another's may have the requests that this one holds out."""
        if not (self.state.baseline and (digest := self.state.baseline.drafting.warm_up_blob)):
            return None
        with self.lease.db.read() as session:
            return read_warm_up(session, digest)

    def _machine_site(self, setup: Setup, gpu_ids: Sequence[str]) -> MachineSite:
        device = detect_device(setup.target.build.accelerator, gpu_ids or setup.target.device.gpu_ids)
        sharing = Sharing(self.lease.db, self.settings, device, self._off_the_clock)
        self._sharings.append(sharing)

        def occupancy(candidates: Sequence[Candidate]) -> float:
            return sum(map(setup.occupancy, candidates))

        async def may_share(candidates: Sequence[Candidate]) -> bool:
            needed = occupancy(candidates)
            # An energy counter cannot tell two engines apart.
            minds_power = Slo.parse(self.spec.slo).has("watts")
            return needed <= _MOST_SHARED and not minds_power and await sharing.has_room(needed)

        return MachineSite(
            self.settings,
            setup.stock,
            device,
            lambda candidates, work: sharing.alone(occupancy(candidates), work),
            may_share,
            lambda candidate: sharing.before_launch(setup.occupancy(candidate)),
            self.drafter_text,
        )

    @contextmanager
    def twin(self) -> Iterator[EngineLauncher | None]:
        """A launcher on a second group of GPUs, locked for the block. None if there is none to spare."""
        if not self.gpu_ids or (request := NEEDS.of(self.state.row).gpus) is None:
            yield None
            return
        with spare_group(self.lease.db, request, like=self.setup.target.device) as device:
            yield self.launcher_for(self.setup, device.gpu_ids) if device else None

    def groups(self) -> int:
        """How many of the run's trials the fleet can hold at once."""
        with self.lease.db.read() as session:
            return group_count(NEEDS.of(self.state.row), online_capabilities(session).values(), time.time())

    @property
    def outlook(self) -> Outlook:
        return Outlook.of(self.goal, self.baseline, first_guesses=self.spec.first_guesses)

    def search(self, *, heats_only: bool = False) -> Search:
        outlook = replace(self.outlook, heats_only=heats_only)
        return Search(outlook, self.state.trials, self.seed, self.spec.sampler)

    def workloads(self) -> tuple[Workload, Workload]:
        """The sessions to search on, and those held out. Neither has one that a candidate has learnt from."""
        search, held_out = load_workload(self.lease.db, self.spec, self.setup.target.context).split(self.seed)
        set_aside = (*self.baseline.drafting.set_aside, *self.setup.calibrated_on)
        return search.without(set_aside), held_out.without(set_aside)

    def reference(self) -> list[GreedyAnswer]:
        if self._reference is None:
            with self.lease.db.read() as session:
                self._reference = REFERENCE.validate_json(read_blob(session, self.baseline.reference_blob))
        return self._reference

    def say(self, activity: str) -> None:
        """A measurement goes on while the database is away."""
        with suppress(*UNAVAILABLE), self.lease.write() as session:
            self._tick(session).activity = activity

    def renew(self) -> bool:
        """False if the job must end, since the room that it was given is needed again."""
        with self.lease.write() as session:
            self._tick(session)
        return all(sharing.keep_room() for sharing in self._sharings)

    @contextmanager
    def _off_the_clock(self, activity: str, lost_s: float) -> Iterator[None]:
        self.clock.refund(lost_s)
        self.say(activity)
        with self.clock.stopped(lost_s):
            try:
                yield
            finally:
                self.say(activity)

    def announce(self, message: str) -> None:
        with self.write() as (session, run):
            add_event(session, run, message)

    @contextmanager
    def write(self) -> Iterator[tuple[Session, Run]]:
        """A transaction that counts only while the lease is ours, and renews it."""
        self.lease.db.wait_until_up(DATABASE_PATIENCE_S)
        with self.lease.write() as session:
            yield session, self._tick(session)

    @contextmanager
    def finish(self) -> Iterator[tuple[Session, Run]]:
        """The job's last transaction. Its result and the step after it are stored together or not at all."""
        self.lease.db.wait_until_up(DATABASE_PATIENCE_S)
        with self.lease.finish() as session:
            yield session, (run := self._tick(session))
            session.flush()
            SUMMARY.set(run, summarize_run(RunState.load(session, run.id)))
            if self.lease.kind != JobKind.ADVANCE and run.phase not in ENDED:
                enqueue(session, self.lease.run_id, JobKind.ADVANCE, self.lease.job_id)

    def _tick(self, session: Session) -> Run:
        run = session.get_one(Run, self.lease.run_id)
        self.clock.charge(run)
        return run
