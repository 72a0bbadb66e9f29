"""Whole services, with every process real and only the engine scripted."""

import json
import threading
from collections import Counter
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from sqlalchemy import select
from standardwebhooks import Webhook

from search_space.hardware import usable_cpus
from store.tables import Job
from tests.conftest import CACHE
from tests.support.faults import Storm
from tests.support.fleets import Fleet, questions
from tests.support.homes import until
from tests.support.spans import otlp_export

pytestmark = pytest.mark.timeout(420)
on_the_fleet_stack = pytest.mark.parametrize("stack", ["fleet"], indirect=True)
needs_two_cores = pytest.mark.skipif(len(usable_cpus()) < 2, reason="two devices need two cores")

SECRET, GATEWAY_KEY = "whsec_c2VjcmV0LXNlY3JldC1zZWNyZXQ=", "gateway-secret"


@pytest.fixture
def receiver():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            server.told.append(Webhook(SECRET).verify(body, dict(self.headers)))
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.told, server.url = [], f"http://127.0.0.1:{server.server_port}/hooks"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_an_endpoint_from_submission_to_deletion(tmp_path, stack, receiver):
    given = {
        "TRIMTAB_WEBHOOK_SECRET": SECRET,
        "TRIMTAB_ALLOWED_URLS": receiver.url,
        "TRIMTAB_GATEWAY_KEY": GATEWAY_KEY,
    }
    with closing(Fleet(tmp_path, stack, **given)) as fleet:
        fleet.start_api()
        traffic, hook = fleet.upload(questions("kept-marker")), f"{receiver.url}/hook-secret"
        run = fleet.submit("chat", traffic, max_trials=1, policy="approval", webhooks=[hook])
        until(lambda: "none is online" in fleet.get(f"runs/{run}")["activity"])
        # Another loopback address stands in for another machine.
        fleet.start_worker(0, **({"TRIMTAB_ADVERTISE_HOST": "127.0.0.2"} if stack else {}))
        assert fleet.report(run)["outcome"] == "recommended"
        assert fleet.get("endpoints/chat")["deployment"]["knobs"] == {}
        assert fleet.chat("chat", GATEWAY_KEY).is_success
        assert "--flash-attn off" in fleet.api.get("endpoints/chat/export").text

        promoted = json.loads(fleet.command("promote", "chat", "--reason", "agreed", "--json").stdout)
        assert (promoted["state"], promoted["knobs"]) == ("live", {"flash_attention": "off"})
        assert fleet.api.post("endpoints/chat/promote").status_code == 409
        assert "stock is live" in fleet.command("rollback", "chat").stdout
        assert fleet.api.post("endpoints/chat/rollback").status_code == 409
        assert fleet.chat("chat", GATEWAY_KEY).is_success
        history = fleet.get("endpoints/chat/history")
        assert [own["action"] for own in history] == [
            "rolled_back",
            "promoted",
            "approved",
            "run_finished",
            "deployed",
            "created",
        ]
        until(lambda: len(receiver.told) == 3)
        assert {own["type"] for own in receiver.told} == {
            "run.finished",
            "endpoint.promoted",
            "endpoint.rolled_back",
        }

        answers = "".join(
            fleet.api.get(route).text for route in ("endpoints", f"runs/{run}/report", "workers")
        )
        assert "hook-secret" not in answers
        assert not [place for secret in (SECRET, GATEWAY_KEY) for place in fleet.places_of(secret)]
        assert not [place for place in fleet.places_of("hook-secret") if "/logs/" in place]
        assert {json.loads(line)["level"] for line in (fleet.home("api") / "logs" / "api.log").open()} >= {
            "INFO"
        }
        assert json.loads(fleet.command("doctor", "--json").stdout)["healthy"]

        fleet.processes["api"].kill()
        assert (
            fleet.chat("chat", GATEWAY_KEY).is_success or not stack
        )  # A lone home's supervisor goes with its API.
        fleet.processes["api"].wait()
        fleet.start("api")
        until(lambda: fleet.get("workers"))
        assert {"traffic", "blob_chunks"} <= set(fleet.places_of("kept-marker"))
        assert fleet.api.delete("endpoints/chat").status_code == 204
        assert fleet.places_of("kept-marker") == []
        until(lambda: fleet.chat("chat", GATEWAY_KEY).status_code == 404)
        until(lambda: not list(tmp_path.glob("homes/*/logs/*/*")))
    assert not fleet.survivors()


def test_without_text_storage_a_marker_is_found_nowhere(tmp_path, stack):
    marker = "planted-marker"
    with closing(Fleet(tmp_path, stack)) as fleet:
        fleet.start_api()
        fleet.start_worker(0)
        traffic = fleet.upload(questions(marker), store_text=False)
        # Nor may the error about a broken file leave it behind.
        fleet.api.post("traffic", content=questions(marker)[:500] + b"\n}", params={"store_text": False})
        fleet.api.post("streams/chat/v1/traces", json=otlp_export(range(5), marker)).raise_for_status()
        fleet.api.post("streams/chat/traffic").raise_for_status()
        assert fleet.report(fleet.submit("chat", traffic, max_trials=0))["phase"] == "finished"
        body = {"model": "chat", "messages": [{"role": "user", "content": marker}]}
        assert fleet.api.post(
            f"http://127.0.0.1:{fleet.gateway_port}/v1/chat/completions", json=body
        ).is_success
        until(lambda: fleet.get("endpoints/chat/attainment")["requests"] == 1)
        assert "too few" in str(fleet.get("endpoints/chat/drift"))
        assert fleet.places_of(marker) == []


@needs_two_cores
@on_the_fleet_stack
def test_eight_workers_never_share_a_device_or_repeat_a_trial(tmp_path, stack):
    with closing(Fleet(tmp_path, stack, SCRIPTED_DEVICES=tmp_path, TRIMTAB_LEASE_S=60)) as fleet:
        fleet.start_api(gateway=False)
        for number in range(8):
            fleet.start_worker(number, serves=False)
        until(lambda: len(fleet.get("workers")) == 8)
        traffic = fleet.upload(questions())
        options = {"max_trials": 4, "policy": "recommend", "space": {}}
        runs = [fleet.submit(name, traffic, **options) for name in ("one", "two")]
        reports = [fleet.report(run) for run in runs]
        assert "--flash-attn off" in fleet.api.get("endpoints/one/export").text
        assert [
            fleet.api.post(f"endpoints/one/{act}").status_code for act in ("promote", "adopt", "adopt")
        ] == [409, 200, 409]
        assert fleet.get("endpoints/one")["deployment"]["state"] == "adopted"
        with fleet.database() as db, db.read() as session:
            claims = Counter(session.scalars(select(Job.epoch).filter_by(kind="trial")))
    assert list(tmp_path.glob("cores-*")) and not (tmp_path / "shared").exists()
    assert claims == {1: sum(len(report["trials"]) for report in reports)}
    for report in reports:
        new = [str(trial["knobs"]) for trial in report["trials"] if not trial["undoes"]]
        assert len(set(new)) == len(new) >= 2
    assert len({trial["worker"] for report in reports for trial in report["trials"]}) > 1


@needs_two_cores
@on_the_fleet_stack
def test_the_cost_objective_chooses_the_hardware_on_which_tokens_cost_least(tmp_path, stack):
    with closing(Fleet(tmp_path, stack)) as fleet:
        fleet.start_api(gateway=False)
        fleet.start_worker(
            0, serves=False, TRIMTAB_HARDWARE="dear", TRIMTAB_PRICE_PER_HOUR=1000, SCRIPTED_PACE=3
        )
        fleet.start_worker(
            1,
            serves=False,
            TRIMTAB_HARDWARE="cheap",
            TRIMTAB_PRICE_PER_HOUR=1,
            TRIMTAB_SERVES=0,
            SCRIPTED_PACE=3,
        )
        until(lambda: len(fleet.get("workers")) == 2)
        traffic = fleet.upload(questions())
        impossible = fleet.submit("other", traffic, engine="vllm")
        unserved = fleet.submit("unserved", traffic, max_trials=0, hardware="cheap")
        options = {
            "objective": "cost",
            "slo": {"ttft_p50": "1s"},
            "window": 1,
            "max_trials": 0,
            "policy": "recommend",
        }
        report = fleet.report(fleet.submit("chat", traffic, **options))
        until(lambda: "may serve" in fleet.get(f"runs/{unserved}")["activity"])
        assert "it lacks vllm" in fleet.get(f"runs/{impossible}")["activity"]
    assert report["hardware"] == "cheap"
    assert any("cheap: $" in note and "dear: $" in note for note in report["notes"])


def test_runs_outlast_kills_of_every_part(tmp_path):
    assert len(Storm(tmp_path, CACHE, seed=0).run(kills=6, mean_pause_s=6)["kills"]) == 5
