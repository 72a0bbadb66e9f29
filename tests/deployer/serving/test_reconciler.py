from collections.abc import Callable, Iterator
from pathlib import Path
from socket import gethostname

import aiohttp
import httpx
import psutil
import pytest
from sqlalchemy import delete

from deployer.routes import Acknowledgement
from deployer.routing import acknowledge, route_table
from deployer.supervisor.reconciler import DRAIN_LIMIT_S, STABLE_AFTER_S, Reconciler, Slot
from store.database import Database
from store.tables import Endpoint
from tests.deployer.serving.helpers import deploy, eventually, prepare_tiny, row


class Harness:
    """A reconciler that takes a step only when told to, on a clock that stands still."""

    def __init__(self, db: Database, logs: Path) -> None:
        self.db, self.now = db, 0.0
        self.reconciler = Reconciler(
            db, prepare_tiny, machine=gethostname(), logs=logs, clock=lambda: self.now
        )

    async def step_until(self, condition: Callable[[], object]) -> None:
        def stepped() -> object:
            self.reconciler.step()
            return condition()

        await eventually(stepped)

    async def engine_of(self, name: str) -> psutil.Process:
        await self.step_until(lambda: row(self.db, name).url)
        return psutil.Process(int(httpx.get(f"{row(self.db, name).url}/health", trust_env=False).text))

    async def promote(self, name: str) -> psutil.Process:
        deploy(self.db, name)
        return await self.engine_of(name)


@pytest.fixture
def harness(db: Database, tmp_path: Path) -> Iterator[Harness]:
    harness = Harness(db, tmp_path / "logs")
    yield harness
    harness.reconciler.shut_down()


async def test_the_old_engine_runs_until_the_gateway_is_done_with_it(db: Database, harness: Harness) -> None:
    acknowledge(db, Acknowledgement(gateway="g", version=route_table(db).version))
    old = await harness.promote("old")
    await harness.promote("new")
    assert [row(db, name).state for name in ("old", "new")] == ["draining", "live"]
    for finishing in (["old"], []):
        harness.reconciler.step()
        assert old.is_running()
        acknowledge(db, Acknowledgement(gateway="g", version=route_table(db).version, finishing=finishing))
    harness.reconciler.step()
    assert (row(db, "old").state, row(db, "old").url, old.is_running()) == ("retired", None, False)


async def test_a_drain_that_nobody_acknowledges_ends_in_time(db: Database, harness: Harness) -> None:
    old = await harness.promote("old")
    await harness.promote("new")
    harness.reconciler.step()
    harness.now += DRAIN_LIMIT_S
    harness.reconciler.step()
    assert (row(db, "old").state, old.is_running()) == ("retired", False)


@pytest.mark.parametrize(("name", "cause"), [("broken", "unknown model arch"), ("missing", "not be fetched")])
async def test_a_failed_start_leaves_the_old_one_live(
    db: Database, harness: Harness, name: str, cause: str
) -> None:
    old = await harness.promote("old")
    deploy(db, name)
    await harness.step_until(lambda: row(db, name).state == "failed")
    assert cause in (row(db, name).error or "")
    assert (row(db, "old").state, old.is_running()) == ("live", True)


async def test_a_slow_start_neither_blocks_nor_displaces_a_later_one(
    db: Database, harness: Harness, tmp_path: Path
) -> None:
    deploy(db, "slow", wait_for=tmp_path / "weights")
    await harness.promote("later")
    (tmp_path / "weights").touch()
    await harness.step_until(lambda: row(db, "slow").state != "starting")
    assert [row(db, name).state for name in ("slow", "later")] == ["retired", "live"]


async def test_a_dead_engine_leaves_the_table_and_comes_back(db: Database, harness: Harness) -> None:
    (await harness.promote("a")).kill()
    await harness.step_until(lambda: not route_table(db).routes)
    assert "status -9" in (row(db, "a").error or "")
    harness.now += 1
    assert (await harness.engine_of("a")).is_running()
    assert (row(db, "a").state, row(db, "a").error) == ("live", None)


def test_the_back_off_doubles_to_a_limit_and_a_stable_spell_resets_it() -> None:
    slot, restarts = Slot(), []
    for _ in range(8):
        slot.back_off(0)
        restarts.append(slot.restart_at)
    assert restarts == [1, 2, 4, 8, 16, 32, 60, 60]
    slot.up_since = 0
    slot.back_off(STABLE_AFTER_S + 1)
    assert slot.backoff_s == 1


async def test_after_a_reboot_stale_urls_go_first_and_live_rows_return(
    db: Database, harness: Harness
) -> None:
    stale = "http://127.0.0.1:1"
    deploy(db, "old", state="draining", url=stale)
    deploy(db, "a", state="live", url=stale)
    deploy(db, "foreign", machine="another-machine")
    harness.reconciler.step()
    assert (row(db, "a").url, row(db, "old").state) == (None, "retired")
    assert (await harness.engine_of("a")).is_running()
    assert row(db, "foreign").state == "starting"


async def test_deleting_the_endpoint_stops_its_engine(db: Database, harness: Harness) -> None:
    engine = await harness.promote("a")
    with db.write() as session:
        session.execute(delete(Endpoint))
    harness.reconciler.step()
    assert not engine.is_running()


async def test_an_engine_that_hangs_is_started_again(db: Database, harness: Harness, monkeypatch) -> None:
    monkeypatch.setattr("deployer.supervisor.engine.HEALTH_EVERY_S", 0.05)
    monkeypatch.setattr("deployer.supervisor.engine.MISSES_OF_A_HANG", 2)
    monkeypatch.setattr("deployer.processes.readiness.PROBE_TIMEOUT", aiohttp.ClientTimeout(total=0.5))
    (hung := await harness.promote("a")).suspend()
    await harness.step_until(lambda: "hangs" in (row(db, "a").error or ""))
    harness.now += 1
    assert (await harness.engine_of("a")) != hung and not hung.is_running()


async def test_a_canary_that_dies_is_rolled_back(db: Database, harness: Harness) -> None:
    old = await harness.promote("old")
    deploy(db, "new", canary={"share": 0.25})
    canary = await harness.engine_of("new")
    assert route_table(db).routes[0].canary.share == 0.25
    canary.kill()
    await harness.step_until(lambda: row(db, "new").state == "retired")
    assert row(db, "new").rolled_back_at and old.is_running() and route_table(db).routes[0].canary is None


async def test_without_room_a_successor_waits_for_maintenance_and_then_takes_its_place(
    db: Database, harness: Harness
) -> None:
    large = {"configuration": {"occupancy": 0.9}}
    deploy(db, "old", **large)
    old = await harness.engine_of("old")
    deploy(db, "new", canary={"share": 0}, cause={"action": "promoted", "actor": "trimtab"}, **large)
    await harness.step_until(lambda: "no maintenance window" in (row(db, "new").error or ""))
    with db.write() as session:
        session.get(Endpoint, "chat").spec = {"maintenance": "mon-sun"}
    await harness.step_until(lambda: not route_table(db).routes)
    harness.reconciler.step()
    assert old.is_running() and row(db, "new").device is None
    acknowledge(db, Acknowledgement(gateway="g", version=route_table(db).version))
    await harness.engine_of("new")
    assert (row(db, "new").state, old.is_running()) == ("live", False)
