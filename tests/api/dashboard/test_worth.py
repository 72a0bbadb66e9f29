import time

import pytest

from deployer.history import AuditEvent, Serving
from store.tables import HistoryEntry
from tests.support.documents import document
from tests.support.years import DAY_S, add_change, add_endpoint, add_run, over_stock
from tuner.reporting.run_summary import Devices

START = time.time() - 30 * DAY_S


def tuned(ratio):
    return over_stock(ratio, slots=8)


def promote(session, winner, **summary):
    add_endpoint(session)
    run = add_run(session, START, over_stock(None), winner, **summary)
    add_change(session, run, START, "promoted", tuned(None))


def shown(api):
    return api.get("endpoints/chat/gains").json(), api.get(api.base_url.join("/endpoints/chat")).text


def test_the_headline_pools_the_runs_of_what_serves_and_shows_them_as_devices_and_money(api, context):
    with context.db.write() as session:
        promote(session, tuned(2.1), dollars=100, stock_devices=Devices(count=8, kind="GPUs"))
        add_run(session, START + DAY_S, tuned(2 / 1.05), over_stock(9, slots=16))
        add_run(session, START + 2 * DAY_S, tuned(2))
    record, page = shown(api)
    gain = record["worth"]["gain"]
    assert gain["estimate"] == pytest.approx(2) and gain["low"] > 2 / 1.1 and record["worth"]["runs"] == 3
    assert record["savings"]["dollars_per_day"] == pytest.approx(50)
    assert "from 3 runs" in page and "4 GPUs" in page
    assert '$50.00</dd><dd class="dim">a day' in page


def test_less_than_one_device_is_shown_as_a_share(api, context):
    with context.db.write() as session:
        promote(session, tuned(2), stock_devices=Devices(count=0.04, kind="GPUs"))
    page = shown(api)[1]
    assert "of the device time that stock needs" in page and "0.02 GPUs" not in page


def test_runs_on_traffic_from_before_a_drift_are_left_out_once_there_is_a_later_one(api, context):
    drift = document(AuditEvent(action="drifted", actor="trimtab"))
    with context.db.write() as session:
        promote(session, tuned(2))
        session.add(HistoryEntry(endpoint="chat", content=drift, created_at=START + DAY_S))
    assert shown(api)[0]["worth"]["gain"]["estimate"] == 2
    with context.db.write() as session:
        add_run(session, START + 2 * DAY_S, tuned(1.2))
    assert shown(api)[0]["worth"]["gain"]["estimate"] == 1.2


def test_pairs_that_a_resumed_run_inherited_count_once(api, context):
    with context.db.write() as session:
        promote(session, tuned(2))
        add_run(session, START + DAY_S, tuned(3))
        add_run(session, START + 2 * DAY_S, tuned(2), resumes=True)
    worth = shown(api)[0]["worth"]
    assert (worth["runs"], worth["gain"]["estimate"]) == (2, pytest.approx(2))


def test_meeting_an_slo_that_stock_misses_is_the_headline(api, context):
    with context.db.write() as session:
        promote(session, None, beyond_stock=[Serving(engine="vllm", knobs={"slots": 8})])
    record, page = shown(api)
    assert record["worth"]["stock_missed_slo"] and "Meets the SLO" in page and "not measured" not in page
    assert "trimtab_endpoint_gain_ratio{" not in api.get(api.base_url.join("/metrics")).text
