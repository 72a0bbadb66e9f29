"""Records, the schedule and the watch, on a real API and database with no worker."""

import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import select

from deployer.tenants import Tenant
from profiler.slo import Slo
from store.database import lock
from store.jobs import Waiting
from store.tables import Deployment, Endpoint, Run, Served
from tests.deployer.models.fakes import write_gguf
from tests.support.fleets import questions
from tuner.ending import end_run
from tuner.fleet import Needs, Offer, announce, may_take, obstacle, room_for
from tuner.live import records
from tuner.live.canary import watch_promotions
from tuner.live.schedule import fire_due
from tuner.live.watch import watch_endpoints

HOUR = 3600
embedded_only = pytest.mark.parametrize("stack", ["embedded"], indirect=True)


class Live:
    def __init__(self, api, context, model):
        self.api, self.db, self.settings, self.model = api, context.db, context.settings, model
        self.now, self._ids = time.time(), itertools.count(1)
        traffic = api.post("traffic", content=questions()).json()["id"]
        spec = {"name": "chat", "model": str(model), "traffic": traffic, "record_text": True, "cool_down": 0}
        api.post("endpoints", json=spec, headers={"X-Trimtab-Token": context.token}).raise_for_status()
        self.finish()

    def finish(self):
        with self.db.write() as session:
            run = lock(session, Run, self.runs()[0]["id"])
            run.needs = run.needs | {"hardware": "h100", "builds": {"vllm": "1"}}
            end_run(session, run, "finished", "")

    def runs(self):
        return self.api.get("endpoints/chat/runs").json()

    def causes(self):
        return [run["cause"] for run in self.runs()]

    def serve(self, words, count=80, hours_ago=1.0, **batch):
        ats = [time.time() - hours_ago * HOUR + n for n in range(count)]
        requests = [
            {
                "request": {"messages": [{"role": "user", "content": f"{at % 1e4:.0f} " + "word " * words}]},
                "output_tokens": 8,
            }
            for at in ats
        ]
        outcomes = [{"at": at, "deployment": "d"} for at in ats]
        whole = {"id": f"{next(self._ids):x}", "endpoint": "chat", "has_text": True, "requests": requests}
        self.api.post("routes/records", json=whole | {"outcomes": outcomes} | batch).raise_for_status()

    def look(self, times=1):
        for _ in range(times):
            self.now += HOUR + 1
            watch_endpoints(self.db, self.settings, self.now)

    def told(self):
        return [
            own["reason"]
            for own in self.api.get("endpoints/chat/history").json()
            if own["action"] == "drifted"
        ]


@pytest.fixture
def live(api, context, tmp_path):
    write_gguf(tmp_path / "tiny.gguf")
    return Live(api, context, tmp_path / "tiny.gguf")


def test_a_schedule_fires_once_for_two_apis_missed_nights_and_a_clock_set_back(live):
    due = live.api.get("endpoints/chat").json()["next_run_at"]
    assert time.gmtime(due)[3:5] == (2, 0)
    fire_due(live.db, live.settings, due - 1)
    assert live.causes() == ["request"]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: fire_due(live.db, live.settings, due + 72 * HOUR), range(4)))
    live.finish()
    for again in (due + 72 * HOUR, due):
        fire_due(live.db, live.settings, again)
    assert live.causes() == ["schedule", "request"]
    assert live.api.get("endpoints/chat").json()["next_run_at"] == due + 96 * HOUR
    assert live.api.patch("endpoints/chat", json={"schedule": "off"}).json()["next_run_at"] is None


def test_drift_must_fill_its_window_and_last_and_is_told_once(live):
    live.serve(words=60)
    assert "mean prompt" in live.api.get("endpoints/chat/drift").json()["reasons"][0]
    live.look(4)
    live.serve(words=60, hours_ago=23)
    live.look(2)
    assert (live.causes(), live.told()) == (["request"], [])
    live.api.patch("endpoints/chat", json={"cool_down": "9h"})
    live.look(2)
    assert (live.causes(), len(live.told())) == (["request"], 1)
    live.look(1)
    assert (live.causes(), len(live.told())) == (["drift", "request"], 1)
    live.finish()
    live.look(4)
    assert len(live.causes()) == 2 and not live.api.get("endpoints/chat").json()["drift"]["drifted"]


@embedded_only
def test_a_new_engine_kind_of_worker_or_revision_starts_one_run_each(live):
    offer = Offer(hardware="h100", device="gpu", builds={"vllm": "1"})
    for name, change in (
        ("a", {}),
        ("b", {"builds": {"vllm": "2"}}),
        ("c", {"hardware": "b200"}),
        ("a", None),
    ):
        announce(live.db, name, name, offer.model_copy(update=change), 600)
        if change is None:
            live.model.write_bytes(live.model.read_bytes() + bytes(32))
        live.look()
        if change != {}:
            live.finish()
        live.look()
    assert live.causes() == ["revision", "hardware", "engine", "request"]
    with live.db.read() as session:
        policies = session.scalars(select(Run.spec["policy"].as_string()).order_by(Run.id)).all()
    assert policies == ["automatic", "automatic", "recommend", "recommend"]


@embedded_only
def test_a_users_run_displaces_one_that_started_by_itself(live):
    live.serve(words=60)
    fire_due(live.db, live.settings, time.time() + 24 * HOUR)
    assert live.api.post("endpoints/chat/runs").status_code == 202
    assert [(run["cause"], run["phase"]) for run in live.runs()[:2]] == [
        ("request", "prepare"),
        ("schedule", "cancelled"),
    ]


def test_records_count_once_survive_bad_rows_and_keep_no_text_unasked(live, monkeypatch):
    deep = {"role": "user", "content": json.loads("[" * 600 + "]" * 600)}
    odd = [
        {"request": {"messages": [{"role": "alien"}]}},
        {"request": 3, "input_tokens": "many"},
        {"request": {"messages": [deep]}},
    ]
    live.serve(words=1, count=3, requests=odd)
    live.serve(words=1, endpoint="absent")
    for hours_ago in (9, 7, 5, 3):
        live.serve(words=1, hours_ago=hours_ago)
    live.serve(words=1, id="3")
    whole = records.served_traffic(live.db, live.settings, "chat", 24 * HOUR)
    assert (len(whole.traffic), whole.traffic.has_text) == (320, True)
    monkeypatch.setattr(records, "MOST_REQUESTS", 100)
    part = records.served_traffic(live.db, live.settings, "chat", 24 * HOUR)
    assert len(part.traffic) < 320 and part.profile.requests_per_s == pytest.approx(323 / 8 / HOUR, rel=0.01)
    with live.db.write() as session:
        session.get(Endpoint, "chat").spec = {"record_text": False}
    live.serve(words=1, id="ff")
    with live.db.read() as session:
        assert records.gzip.decompress(session.get(Served, "ff").requests) == b""


def tenant(occupancy, maintenance=None):
    own = {"endpoint": "chat", "deployment_id": "d", "engine": "vllm", "url": None, "time_zone": "Asia/Tokyo"}
    return Offer(
        hardware="h100",
        device="a",
        builds={},
        tenants=(Tenant(**own, occupancy=occupancy, maintenance=maintenance),),
    )


def test_trials_take_a_spare_device_else_share_else_wait_for_maintenance():
    needs, spare = Needs(occupancy=0.6), Offer(hardware="h100", device="b", builds={})
    job = Waiting("j", "r", "trial", "1", needs.model_dump(), 0, False)
    small, windowed, large = tenant(0.3), tenant(0.9, "02:00-04:00"), tenant(0.9)
    fleets = ([small, spare], [small], [windowed, large], [large], [])
    assert [room_for(needs, own).case for own in fleets] == [
        "spare",
        "idle",
        "maintenance",
        "blocked",
        "no_worker",
    ]
    assert may_take(job, small, [small], 0) and not may_take(job, small, [small, spare], 0)
    assert "no maintenance window" in obstacle(job, large, 0)
    assert "02:00-04:00 (Asia/Tokyo)" in obstacle(job, windowed, 3 * HOUR)
    assert obstacle(job, windowed, 18 * HOUR) is None


def deploy(live, slo, **columns):
    serving = {"serving": {"engine": "vllm", "knobs": {}}, "version": "1", "servers": [], "cards": 0}
    configuration = serving | {"accelerator": "cpu", "slo": Slo.parse(slo).model_dump()}
    with live.db.write() as session:
        run_id = live.runs()[0]["id"]
        session.add(Deployment(endpoint="chat", run_id=run_id, configuration=configuration, **columns))


def outcomes(live, deployment, minutes_ago, **fields):
    own = [{"at": time.time() - 60 * minutes_ago + n, "deployment": deployment, **fields} for n in range(80)]
    live.serve(words=0, outcomes=own, requests=[{"input_tokens": 10, "output_tokens": 8}] * 80)


@embedded_only
def test_missing_the_slo_and_losing_drafts_are_drift_until_a_run_has_seen_them(live):
    deploy(live, {"ttft_p90": "1s"}, id="d", state="live", live_at=1, recipe={})
    outcomes(live, "d", 23 * 60, ttft=0.1, drafted=10, accepted=8)
    outcomes(live, "d", 60, ttft=2.0, drafted=10, accepted=8)
    live.look(3)
    assert live.told()[0].endswith("ttft_p90 <= 1 s held for 50% of the requests, and should for 90%")
    live.finish()
    assert not live.api.get("endpoints/chat/drift").json()["drifted"]
    outcomes(live, "d", 30, ttft=0.1, drafted=40, accepted=0)
    assert live.api.get("endpoints/chat/drift").json()["reasons"] == ["draft acceptance went from 80% to 27%"]


@embedded_only
@pytest.mark.parametrize(
    ("later", "why"),
    [({"ttft": 0.2}, None), ({"ttft": 2.0}, "missed ttft_p90"), ({"failed": True}, "failed")],
)
def test_harm_soon_after_a_promotion_rolls_it_back(live, later, why):
    for name, state, live_at in (("0a", "retired", 1), ("0b", "live", time.time() - 300)):
        cause = {"action": "promoted"}
        deploy(
            live, {"ttft_p90": "1s"}, id=name, state=state, live_at=live_at, recipe={"is": name}, cause=cause
        )
    outcomes(live, "0a", 10, ttft=0.2)
    outcomes(live, "0b", 4, **later)
    for _ in range(2):
        watch_promotions(live.db)
    with live.db.read() as session:
        asked = session.scalars(select(Deployment).filter_by(state="starting")).all()
    assert [(row.recipe, why in row.cause["reason"]) for row in asked] == [({"is": "0a"}, True)] * bool(why)
