from dataclasses import replace

import pytest

from tests.deployer.models.conftest import hub  # noqa: F401
from tests.support.builders import make_sample
from tests.support.endpoint_driver import Driver
from tuner.reporting.run_summary import summarize_run
from tuner.schemas.run_state import Confirmation, Measurement, Round

pytestmark = pytest.mark.parametrize("stack", ["embedded"], indirect=True)


@pytest.fixture
def waiting(api, context, hub, tmp_path, monkeypatch):  # noqa: F811
    """Stock serves, and a winner waits for approval."""
    chat = Driver(api, context, hub, tmp_path, monkeypatch)
    chat.submit(policy="approval").raise_for_status()
    chat.run("promoted", 64)
    yield chat
    chat.lose_worker()


def history(chat):
    return chat.api.get("endpoints/chat/history").json()


def test_a_deployment_of_stock_does_not_carry_the_winners_verdict(waiting):
    [deployed] = [entry for entry in history(waiting) if entry["action"] == "deployed"]
    assert deployed["reason"] == "The run's incumbent starts to serve. The winner waits for approval."
    assert deployed["gain"] is None


def test_an_approval_stays_in_the_history_when_its_canary_is_withdrawn(waiting):
    waiting.post("promote", reason="Agreed in review").raise_for_status()
    waiting.post("rollback", reason="Not today").raise_for_status()
    told = [(entry["action"], entry["actor"], entry["reason"]) for entry in history(waiting)]
    assert told[:2] == [("rolled_back", "ops", "Not today"), ("approved", "ops", "Agreed in review")]


def test_a_change_of_settings_is_kept_with_its_values(waiting):
    waiting.patch(slo={"ttft_p95": "2s"}, canary=60)
    changes = {change["setting"]: change["after"] for change in history(waiting)[0]["settings"]}
    assert changes == {"slo.ttft_p95": "2s", "canary": 60}


def test_what_serves_can_be_exported_while_a_winner_waits(waiting):
    winner, serving = (waiting.api.get("endpoints/chat/export", params={"serving": s}) for s in (False, True))
    assert "--max-num-seqs 64" in winner.text and "--max-num-seqs 64" not in serving.text
    assert serving.headers["X-Trimtab-Exported"] == "serving"


@pytest.mark.parametrize(("stock_speed", "beyond"), [(None, [{"max_sequences": 64}]), (5, [])])
def test_a_winner_that_meets_an_slo_which_stock_misses_is_noted(waiting, stock_speed, beyond):
    readings = {
        arm: Measurement(samples=[make_sample()], speed=speed)
        for arm, speed in (("incumbent", stock_speed), ("finalist", 10))
    }
    rounds = [Round(readings=readings, window_s=1, duration_s=1)] * 2
    state = waiting.state(waiting.view()["waiting_run"])
    summary = summarize_run(replace(state, confirmation=Confirmation(finalist=1, pairs=2, rounds=rounds)))
    assert [shown.knobs for shown in summary.beyond_stock] == beyond
