import csv
import io
import time

import pytest
from planted_misses import as_jsonl, planted
from pydantic import SecretStr
from sqlalchemy import select

from api.dashboard.reports import as_csv
from deployer.routes import Batch, Outcome
from profiler.slo import Slo
from store.tables import Deployment, SignIn
from tests.support.years import DAY_S, add_change, add_endpoint, add_run, over_stock
from tuner.live.records import store_batch
from tuner.schemas.report import Report, TrialView

BROWSER = {"Accept": "text/html"}


def test_gains_are_never_multiplied_and_only_what_served_saves_money(api, context):
    start, stock = time.time() - 10 * DAY_S, over_stock(None)
    with context.db.write() as session:
        add_endpoint(session)
        first = add_run(session, start, stock, over_stock(2, slots=8), dollars=100)
        add_change(session, first, start, "deployed", stock)
        add_change(session, first, start + DAY_S, "promoted", over_stock(2, slots=8))
        add_run(session, start + 2 * DAY_S, None)
        third = add_run(
            session, start + 3 * DAY_S, over_stock(1.25, slots=8), over_stock(4, slots=16), dollars=200
        )
        add_change(session, third, start + 3 * DAY_S, "promoted", over_stock(4, slots=16))
        add_change(session, third, start + 4 * DAY_S, "rolled_back", over_stock(2, slots=8))
    record = api.get("endpoints/chat/gains").json()
    assert [point["gain"] and point["gain"]["estimate"] for point in record["points"]] == [None, 2, 1.25, 4]
    assert [mark["action"] for mark in record["marks"]] == ["promoted", "promoted", "rolled_back"]
    assert record["now"]["gain"]["estimate"] == 1.25
    # A day of stock, two at half of $100, one at three quarters of $200, and six at a fifth of that.
    assert record["savings"]["dollars"] == pytest.approx(100 + 150 + 240, rel=1e-3)
    assert record["savings"]["dollars_per_day"] == pytest.approx(200 * (1 - (2 * 1.25) ** -0.5))


def test_attainment_counts_failures_as_misses_and_shows_no_percentile_of_too_few(api, context):
    slo = Slo.parse({"ttft_p90": "1s", "e2e_p99.9": "9s", "itl_p99": "1s"}).model_dump()
    shown = {"version": "1", "servers": [], "cards": 0, "accelerator": "cpu", "slo": slo}
    with context.db.write() as session:
        add_endpoint(session)
        configuration = {"serving": {"engine": "vllm", "knobs": {}}} | shown
        run = add_run(session, 0, None)
        session.add(
            Deployment(endpoint="chat", run_id=run.id, recipe={}, configuration=configuration, state="live")
        )
    outcomes = [
        Outcome(at=time.time() - n, deployment="d", ttft=2 if n < 10 else 0.5, e2e=3) for n in range(95)
    ]
    outcomes += [Outcome(at=time.time(), deployment="d", failed=True)] * 5
    store_batch(context.db, Batch(id="a", endpoint="chat", outcomes=outcomes))
    found = api.get("endpoints/chat/attainment").json()
    first, whole = found["latencies"]
    assert (found["requests"], found["failed"], first["met_share"], whole["met_share"]) == (
        100,
        5,
        0.85,
        0.95,
    )
    assert [step["seconds"] for step in first["steps"]] == [0.5] * 8 + [2] and whole["steps"] == []
    assert "Only 85.0% of the last day" in api.get(api.base_url.join("/")).text
    assert api.get("endpoints/chat").json()["status"]["state"] == "missing_slo"


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+2", "@SUM(A1)", "\t=1", " =1", "\r=1"])
def test_a_formula_stays_text_in_the_csv(text):
    trial = TrialView(
        number=1, engine="é", knobs={"layers": -1, "eager": True}, status="crashed", reason=text
    )
    written = as_csv(Report.model_construct(trials=[trial], unit="s")).decode("utf-8-sig")
    [row] = csv.DictReader(io.StringIO(written, newline=""))
    assert (row["reason"], row["engine"], row["layers"], row["eager"]) == (f"'{text}", "é", "-1", "on")


@pytest.mark.parametrize(
    ("reason", "kept"),
    [
        ("it refused a prompt: HTTP 400: {'input': 'my secret'}", "it refused a prompt: HTTP 400"),
        ("the engine died (crash)\nValueError: my secret", "the engine died (crash)"),
    ],
)
def test_what_an_engine_quoted_is_not_passed_on(reason, kept):
    trial = TrialView(number=1, engine="vllm", knobs={}, status="crashed", reason=reason)
    written = as_csv(Report.model_construct(trials=[trial], unit="s")).decode("utf-8-sig")
    assert next(csv.DictReader(io.StringIO(written)))["reason"] == kept


def test_an_unknown_name_gets_a_page_that_says_so_as_text(api):
    for path in ("/endpoints/<b>", "/runs/<b>"):
        answer = api.get(api.base_url.join(path))
        assert answer.status_code == 404 and "&lt;b&gt;" in answer.text and "<b>" not in answer.text


class TestWithAKey:
    @pytest.fixture
    def settings(self, settings):
        return settings.model_copy(update={"api_key": SecretStr("sesame")})

    def sign_in(self, api, key="sesame", to="/workers"):
        return api.post(api.base_url.join("/sign-in"), data={"key": key, "to": to})

    def test_a_browser_is_sent_to_sign_in_and_back(self, api):
        page = api.base_url.join("/workers")
        assert api.get(page).status_code == api.get(api.base_url.join("/static/page.js")).status_code == 401
        assert api.get(page, headers=BROWSER).headers["location"] == "/sign-in?to=/workers"
        assert self.sign_in(api, "wrong").status_code == 401 and not api.cookies
        assert self.sign_in(api).headers["location"] == "/workers"
        assert api.get(page).is_success and "sesame" not in api.cookies["trimtab"]

    def test_signing_in_keeps_the_query(self, api):
        asked = api.get(api.base_url.join("/workers?after=a%20b"), headers=BROWSER).headers["location"]
        to = api.base_url.join(asked).params["to"]
        assert self.sign_in(api, to=to).headers["location"] == "/workers?after=a%20b"

    @pytest.mark.parametrize("to", ["//other.example", "/\\other.example", "https://other.example", "/\t/x"])
    def test_it_leads_only_to_its_own_pages(self, api, to):
        assert self.sign_in(api, to=to).headers["location"] == "/"

    def test_the_cookie_alone_changes_nothing(self, api):
        self.sign_in(api)
        assert api.post("runs/x/cancel").status_code == 401
        assert api.post("runs/x/cancel", headers={"X-Trimtab-Actor": "dashboard"}).status_code == 404

    def opens(self, api, cookie):
        return api.get("workers", headers={"Cookie": f"trimtab={cookie}"}).status_code != 401

    def test_a_cookie_ends_with_its_sign_out_and_no_other_does(self, api):
        other, copied = (self.sign_in(api).cookies["trimtab"] for _ in range(2))
        assert self.opens(api, copied)
        api.post(api.base_url.join("/sign-out"), headers={"X-Trimtab-Actor": "dashboard"}).raise_for_status()
        assert self.opens(api, other) and not self.opens(api, copied)

    def test_a_cookie_ends_with_its_time_and_what_is_stored_of_it_opens_nothing(
        self, api, context, monkeypatch
    ):
        self.sign_in(api)
        with context.db.read() as session:
            stored = session.scalars(select(SignIn.digest)).one()
        monkeypatch.setattr("api.rest.cookies.LASTS_S", -1)
        ended = self.sign_in(api).headers["set-cookie"].partition("=")[2].partition(";")[0]
        assert not any(self.opens(api, cookie) for cookie in (ended, stored, "x.y", ""))


def test_the_traffic_page_has_the_advice_of_an_upload_whose_text_was_not_kept(api, context):
    upload = api.post("traffic", content=as_jsonl(planted(["tool_order"])), params={"store_text": False})
    with context.db.write() as session:
        add_endpoint(session)
        add_run(session, 0, None).profile = upload.json()["profile"]
    page = api.get(api.base_url.join("/endpoints/chat/traffic"), headers=BROWSER).text
    assert "The order changes in the list of tools" in page and "Routing by session" in page
    assert "search_manual" not in page + upload.text


@pytest.mark.parametrize("phase", ["search", "cancelled", "failed"])
def test_tuned_on_is_the_traffic_of_the_last_run_that_finished(api, context, phase):
    rows = [f'{{"input_tokens": {tokens}, "output_tokens": 5}}\n' * 20 for tokens in (777, 888)]
    tuned, later = (api.post("traffic", content=text).json()["profile"] for text in rows)
    with context.db.write() as session:
        add_endpoint(session)
        add_run(session, 0, None).profile = tuned
        unfinished = add_run(session, 1, None)
        unfinished.profile, unfinished.phase = later, phase
    page = api.get(api.base_url.join("/endpoints/chat/traffic")).text
    assert "median 777" in page and "median 888" not in page
