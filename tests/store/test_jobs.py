import os
import random
import subprocess
import sys
from dataclasses import dataclass

import pytest
from sqlalchemy import delete, select

from store import jobs
from store.database import Database
from store.jobs import Lease, LeaseLost, cancel_jobs, claim, enqueue, waiting_jobs
from store.settings import Settings
from store.tables import Endpoint, Event, Job, Run

LEASE_S = 10


@dataclass
class Clock:
    now: float = 1000.0


@pytest.fixture
def clock(monkeypatch: pytest.MonkeyPatch) -> Clock:
    clock = Clock()
    monkeypatch.setattr(jobs, "time", lambda: clock.now)
    return clock


def queue(db: Database, count: int) -> list[str]:
    with db.write() as session:
        return [enqueue(session, "run", "trial", str(number)) for number in range(count)]


def lease_of(db: Database, job_id: str, device: str | None = "cpu") -> Lease:
    lease = claim(db, job_id, holder="worker", device=device, lease_s=LEASE_S)
    assert lease is not None
    return lease


def messages(db: Database) -> list[str]:
    with db.read() as session:
        return list(session.scalars(select(Event.message).order_by(Event.id)))


def test_enqueueing_again_neither_adds_nor_revives_a_job(db: Database) -> None:
    first = queue(db, 2)
    with lease_of(db, first[0]).finish():
        pass
    assert queue(db, 2) == first
    assert [job.job_id for job in waiting_jobs(db)] == first[1:]


def test_runs_share_workers_by_what_they_hold_and_then_by_turns(db: Database) -> None:
    greedy = queue(db, 3)
    with db.write() as session:
        session.add_all(
            Run(id=own, endpoint="chat", spec={}, pinned_model={}, ticked_at=at)
            for own, at in (("b", 9), ("c", 5))
        )
        later = [enqueue(session, run, "trial") for run in "bc"]
    lease_of(db, greedy[0])
    assert [job.job_id for job in waiting_jobs(db)] == [later[1], later[0], *greedy[1:]]
    assert [job.run_is_served for job in waiting_jobs(db)] == [False, False, True, True]


def test_a_finish_that_raises_keeps_the_lease_and_writes_nothing(db: Database) -> None:
    lease = lease_of(db, queue(db, 1)[0])
    with pytest.raises(InterruptedError), lease.finish() as session:
        session.add(Event(run_id="run", message="first"))
        raise InterruptedError
    with lease.finish() as session:
        session.add(Event(run_id="run", message="second"))
    assert messages(db) == ["second"]


def test_a_job_may_cancel_its_run_as_it_finishes(db: Database) -> None:
    ids = queue(db, 2)
    with lease_of(db, ids[0]).finish() as session:
        cancel_jobs(session, "run")
    with db.read() as session:
        assert [session.get_one(Job, job_id).state for job_id in ids] == ["done", "cancelled"]


def test_deleting_the_endpoint_ends_the_lease(db: Database) -> None:
    lease = lease_of(db, queue(db, 1)[0])
    with db.write() as session:
        session.execute(delete(Endpoint))
    with pytest.raises(LeaseLost), lease.write():
        pass


@dataclass
class Expected:
    """What a job should be, in plain Python."""

    state: str = "queued"
    device: str | None = None
    expiries: int = 0
    until: float = 0.0
    lease: Lease | None = None

    def leave(self, state: str) -> None:
        self.state, self.device, self.lease = state, None, None


class Simulation:
    """Takes each step on the database and on a model of it. Holders never learn that they are stale."""

    def __init__(self, db: Database, clock: Clock, seed: int) -> None:
        self.db, self.clock, self.random = db, clock, random.Random(seed)
        self.jobs = {job_id: Expected() for job_id in queue(db, 10)}
        self.leases: list[Lease] = []
        self.messages: list[str] = []

    def wait(self) -> None:
        self.clock.now += self.random.uniform(0, LEASE_S)

    def claim(self) -> None:
        job_id, job = self.random.choice(list(self.jobs.items()))
        device = self.random.choice(["gpu0", "gpu1", None])
        in_the_way = [
            other
            for other in self.jobs.values()
            if other.lease and (other is job or (device and other.device == device))
        ]
        possible = job.state in ("queued", "leased") and all(o.until < self.clock.now for o in in_the_way)
        lease = claim(self.db, job_id, holder="worker", device=device, lease_s=LEASE_S)
        assert (lease is not None) == possible
        if lease:
            for other in in_the_way:
                other.leave("queued")
                other.expiries += 1
            job.state, job.device, job.lease, job.until = "leased", device, lease, self.clock.now + LEASE_S
            assert lease.expiries == job.expiries
            self.leases.append(lease)

    def use(self) -> None:
        if not self.leases:
            return
        lease = self.random.choice(self.leases[-6:])
        job = self.jobs[lease.job_id]
        state = self.random.choices(["leased", "queued", "done"], [6, 2, 1])[0]
        transaction = lease.finish if state == "done" else lease.write
        if state == "queued":
            lease.release()
        elif job.lease is lease:
            self.messages.append(f"{lease.job_id} {lease.epoch}")
            with transaction() as session:
                session.add(Event(run_id="run", message=self.messages[-1]))
        else:
            with pytest.raises(LeaseLost), transaction() as session:
                session.add(Event(run_id="run", message="stale"))
        if job.lease is lease:
            job.until = self.clock.now + LEASE_S
            if state != "leased":
                job.leave(state)

    def cancel(self) -> None:
        with self.db.write() as session:
            cancel_jobs(session, "run")
        for job in self.jobs.values():
            job.leave("done" if job.state == "done" else "cancelled")

    def compare(self) -> None:
        with self.db.read() as session:
            stored = {job.id: (job.state, job.device, job.expiries) for job in session.scalars(select(Job))}
        assert stored == {key: (job.state, job.device, job.expiries) for key, job in self.jobs.items()}


@pytest.mark.parametrize("seed", range(5))
def test_random_histories_follow_the_model(db: Database, clock: Clock, seed: int) -> None:
    simulation = Simulation(db, clock, seed)
    steps = simulation.random.choices([simulation.claim, simulation.use, simulation.wait], [4, 4, 1], k=170)
    steps.insert(150, simulation.cancel)
    for step in steps:
        step()
        simulation.compare()
    assert messages(db) == simulation.messages != []


RACER = """
import sys
from store.database import Database
from store.jobs import claim, waiting_jobs
from store.settings import Settings
from store.tables import Event

db = Database(Settings(home=sys.argv[1]))
print("ready", flush=True)
sys.stdin.read()
while due := [job.job_id for job in waiting_jobs(db)]:
    for job_id in due:
        if lease := claim(db, job_id, holder="racer", device="gpu0", lease_s=600):
            with lease.write() as session:
                session.add(Event(run_id="run", message=job_id))
            with lease.finish() as session:
                session.add(Event(run_id="run", message=job_id))
"""


def test_racing_processes_share_no_device_and_repeat_no_job(db: Database, settings: Settings, stack) -> None:
    ids = queue(db, 30)
    command = [sys.executable, "-c", RACER, str(settings.home)]
    racers = [
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | stack)
        for _ in range(4)
    ]
    for racer in racers:
        assert racer.stdout and racer.stdout.readline() == b"ready\n"
    for racer in racers:
        assert racer.stdin and racer.stdout
        racer.stdin.close()
        racer.stdout.close()
    assert [racer.wait() for racer in racers] == [0] * 4
    starts, ends = messages(db)[::2], messages(db)[1::2]
    assert starts == ends
    assert sorted(starts) == sorted(ids)
