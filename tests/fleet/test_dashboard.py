"""The dashboard in a browser. Every process is real, and the engine scripted."""

import csv
import os
import re
from contextlib import closing, suppress
from functools import partial

import psutil
import pytest
from playwright.sync_api import expect

from store.states import ENDED
from store.tables import Run
from tests.support.browsers import CHROMIUM, barriers, browsing
from tests.support.fleets import Fleet, questions
from tests.support.homes import until

MARKUP = "<img src=x onerror=alert(1)>"
KEY = "open-sesame"
pytestmark = [
    pytest.mark.timeout(400),
    pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="chromium is not on the PATH"),
]


def forgive(faults, status):
    """The browser itself logs an answer that refuses what was typed."""
    faults.remove(next(fault for fault in faults if f"status of {status}" in fault))


def submit(page, faults, fleet):
    page.get_by_role("link", name="Create an endpoint").click()
    (model := fleet.folder / "models" / f"{MARKUP}.gguf").hardlink_to(fleet.folder / "models" / "tiny.gguf")
    (traffic := fleet.folder / "traffic.jsonl").write_bytes(questions(MARKUP))
    page.get_by_text("More options").click()
    typed = {"name": "no spaces", "model": model, "slo": "ttft_p50=5s", "budget": "soon", "canary": "0s"}
    for name, value in (typed | {"max_trials": 2, "window": "0.3s"}).items():
        page.fill(f"#{name}", str(value))
    page.set_input_files("#traffic", traffic)
    page.select_option("#objective", "latency")
    page.select_option("#policy", "approval")
    page.get_by_role("button", name="Start tuning").click()
    expect(page.locator("#budget-error")).to_contain_text("'soon' is not a duration")
    expect(page.locator("#name")).to_be_focused()
    forgive(faults, 422)
    assert barriers(page) == []
    page.fill("#name", "chat")
    page.fill("#budget", "1h")
    page.keyboard.press("Enter")
    page.wait_for_url("**/runs/*")


def watch_the_run(page, fleet):
    expect(page.locator("#activity")).to_contain_text("none is online")
    page.evaluate("window.notReloaded = true")
    fleet.start_worker(0, TRIMTAB_HARDWARE=MARKUP, TRIMTAB_PRICE_PER_HOUR=2, SCRIPTED_GREETING=MARKUP)
    page.locator("#log-1 summary").click()
    expect(page.locator("h1")).to_contain_text("recommended")
    assert page.evaluate("window.notReloaded")
    expect(page.locator("#log-1 pre")).to_be_visible()
    expect(page.locator("#log-1 pre")).to_contain_text(MARKUP)
    expect(page.locator("#trial-gate-1")).to_contain_text(MARKUP)
    expect(page.locator("#changes")).to_contain_text("--flash-attn")
    expect(page.locator(".chart svg")).to_have_count(2)
    page.get_by_role("button", name="No.").press("Enter")
    expect(page.locator("#trial-table tbody th")).to_have_text(["2", "1"])
    assert barriers(page) == []


def download(page, link, folder, within="body"):
    with page.expect_download() as started:
        page.locator(within).get_by_role("link", name=link, exact=True).click()
    started.value.save_as(path := folder / started.value.suggested_filename)
    return path


def act(page, button, reason):
    page.get_by_role("button", name=button).click()
    page.get_by_role("textbox").fill(reason)
    assert barriers(page) == []
    page.keyboard.press("Enter")


def test_an_endpoint_is_submitted_watched_approved_and_rolled_back(tmp_path):
    with closing(Fleet(tmp_path, {}, TRIMTAB_API_KEY=KEY)) as fleet:
        fleet.api.headers["Authorization"] = f"Bearer {KEY}"
        fleet.start_api()
        with browsing(f"http://127.0.0.1:{fleet.port}") as (page, faults):
            page.goto("/")
            assert barriers(page) == []
            page.get_by_label("API key").fill(KEY)
            page.keyboard.press("Enter")
            expect(page.locator("h1")).to_have_text("No endpoint yet")
            submit(page, faults, fleet)
            watch_the_run(page, fleet)
            report, trials = (download(page, link, tmp_path) for link in ("Report", "Trials as CSV"))
            rows = list(csv.DictReader(trials.read_text("utf-8-sig").splitlines()))
            assert [(row["status"], row["weights"]) for row in rows] == [
                ("gate_failed", "Q8_0"),
                ("passed", ""),
            ]

            for _ in range(12):
                fleet.chat("chat").raise_for_status()
            until(lambda: fleet.get("endpoints/chat/attainment")["requests"] == 12, pause_s=0.3)
            page.get_by_role("link", name="chat").click()
            expect(page.locator("h1")).to_contain_text("winner waiting")
            page.get_by_role("button", name="Export").click()
            for part, is_tuned in (("#export-winner", True), ("#export-serving", False)):
                command = download(page, "Shell command", tmp_path, part).read_text()
                assert ("--flash-attn off" in command) == is_tuned
            page.keyboard.press("Escape")
            act(page, "Approve", MARKUP)
            expect(page.locator("#serving .knobs")).to_have_text("--flash-attn off")
            expect(page.locator(".history")).to_contain_text(MARKUP)
            expect(page.locator("#figures")).to_contain_text(
                re.compile(r"Gain over stock[2-4]\.\d\d.*a day", re.DOTALL)
            )
            page.get_by_role("button", name="Export").click()
            assert "--flash-attn off" in download(page, "Shell command", tmp_path).read_text()
            page.keyboard.press("Escape")
            act(page, "Roll back", "too bold")
            expect(page.locator("#serving .knobs")).to_have_text("stock")
            expect(page.locator("#figures")).to_contain_text("stock serves")
            expect(page.locator("#gains svg")).to_contain_text(re.compile("▲.*▼"))

            for path in (
                "/",
                "/workers",
                *(f"/endpoints/chat{tab}" for tab in ("", "/runs", "/history", "/traffic")),
            ):
                page.goto(path)
                assert MARKUP in page.inner_text("main") and not page.locator("img").count()
                assert barriers(page) == [], path
            page.get_by_role("button", name="Sign out").click()
            expect(page.locator("h1")).to_have_text("Sign in")

            page.goto(report.as_uri())
            expect(page.locator(".chart svg")).to_have_count(2)
            assert MARKUP in page.inner_text("main") and not page.locator("img").count()
            assert faults == []


def test_a_failed_submission_is_mended_in_the_pages_and_a_dead_worker_shows_on_the_overview(tmp_path):
    with closing(Fleet(tmp_path, {})) as fleet:
        fleet.start_api()
        fleet.start_worker(0)
        long = b'{"input_tokens": 300, "output_tokens": 4}\n' * 200
        run = fleet.submit("chat", fleet.upload(long), context=256, max_trials=0)
        with browsing(f"http://127.0.0.1:{fleet.port}") as (page, faults):
            page.goto(f"/runs/{run}")
            expect(page.locator("#standing")).to_contain_text("--shrink")
            page.get_by_role("link", name="Change the settings").click()
            expect(page.locator("h1")).to_contain_text("run failed")
            page.fill("#shrink", "none")
            page.get_by_role("button", name="Save", exact=True).click()
            expect(page.locator("#shrink")).to_be_focused()
            forgive(faults, 422)
            assert barriers(page) == []
            page.fill("#shrink", "4")
            page.get_by_role("button", name="Save and tune").click()
            page.wait_for_url("**/runs/*")
            page.get_by_role("button", name="Cancel the run").click()
            fleet.report(page.url.rpartition("/")[2])
            page.get_by_role("button", name="Not now").click()
            expect(page.locator("h1")).to_contain_text("kept")
            spec = fleet.get("endpoints/chat")["spec"]
            assert (spec["shrink"], spec["context"], spec["budget"]) == (4, 256, 3600)

            page.goto("/endpoints/chat/settings")
            page.fill("#tries", "--ubatch-size 64\n--flash-attn off")
            page.get_by_role("button", name="Save", exact=True).click()
            page.wait_for_url("**/endpoints/chat")
            assert fleet.get("endpoints/chat")["spec"]["tries"] == ["--ubatch-size 64", "--flash-attn off"]
            page.goto("/endpoints/chat/history")
            expect(page.locator(".history")).to_contain_text("shrink 1 → 4")

            page.goto("/new")
            page.fill("#name", "other")
            page.fill("#manifest", "kind: ConfigMap")
            page.get_by_role("button", name="Start tuning").click()
            expect(page.locator("#manifest-error")).not_to_be_empty()
            forgive(faults, 422)

            page.set_viewport_size({"width": 375, "height": 800})
            page.goto("/")
            expect(page.locator(".badge")).to_have_text("live")
            assert page.locator(".scroll").evaluate("table => table.scrollWidth <= table.clientWidth")
            fleet.processes["worker-0"].kill()
            expect(page.locator("#attention")).to_contain_text("is offline")
            expect(page.locator(".badge")).to_have_class("badge bad")

            page.goto("/endpoints/chat/settings")
            page.get_by_role("button", name="Delete chat").click()
            page.get_by_role("button", name="Delete it").click()
            expect(page.locator("h1")).to_have_text("No endpoint yet")
            assert faults == []


def hold_worker(fleet, db, run=None, phase=None):
    """Stops it once the run is in the phase. Our write lock makes sure that it is not stopped holding one."""
    with db.write() as session:
        if run and (found := session.get_one(Run, run).phase) != phase:
            assert found not in ENDED
            return None
        worker = psutil.Process(fleet.processes["worker-0"].pid)
        held = [worker, *worker.children(recursive=True)]
        for process in held:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        return held


def test_a_run_is_cancelled_in_each_phase(tmp_path):
    with closing(Fleet(tmp_path, {}, TRIMTAB_LEASE_S=60)) as fleet:
        fleet.start_api()
        fleet.start_worker(0)
        traffic = fleet.upload(questions())
        until(lambda: fleet.get("workers"))
        with browsing(f"http://127.0.0.1:{fleet.port}") as (page, faults), fleet.database() as db:
            for phase in ("prepare", "baseline", "search", "confirm", "gates", "deploy"):
                held = hold_worker(fleet, db) if phase == "prepare" else None
                try:
                    run = fleet.submit("chat", traffic, max_trials=1, window=0.3)
                    held = held or until(partial(hold_worker, fleet, db, run, phase), pause_s=0.02)
                    page.goto(f"/runs/{run}")
                    expect(page.locator("[aria-current=step]")).to_have_text(phase)
                    page.get_by_role("button", name="Cancel the run").click()
                    page.get_by_role("button", name="Cancel it").click()
                    expect(page.locator("h1")).to_contain_text("cancelled")
                finally:
                    for process in held or ():
                        with suppress(psutil.NoSuchProcess):
                            process.resume()
                expect(page.get_by_role("button", name="Cancel the run")).to_have_count(0)
                until(lambda: not any(worker["job"] for worker in fleet.get("workers")))
                assert fleet.get(f"runs/{run}")["phase"] == "cancelled"
            endpoint = fleet.get("endpoints/chat")
            assert (endpoint["deployment"], endpoint["successor"], faults) == (None, None, [])
