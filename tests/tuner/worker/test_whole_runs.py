"""Runs from the command line to the gateway, with every process real and only the engine scripted."""

import json
import os
import signal
from contextlib import closing

import httpx
import openai
import psutil
import pytest

from api.dashboard.reports import as_html
from store.database import Database
from store.settings import Settings
from tests.deployer.models.fakes import write_gguf
from tests.support import scripted_engine, scripted_vllm
from tests.support.homes import OwnHome, is_gone, streamed_reply, until
from tuner.endpoints.resumption import resume_on_schedule
from tuner.schemas.run_state import RunState

pytestmark = pytest.mark.timeout(240)


class ScriptedHome(OwnHome):
    def __init__(self, folder):
        engine = scripted_engine.install(folder / "engine")
        super().__init__(
            folder,
            TRIMTAB_CACHE=folder / "cache",
            TRIMTAB_LLAMA_SERVER=engine,
            TRIMTAB_LOCKS=folder,
            TRIMTAB_LEASE_S=4,
            TRIMTAB_VOID_REPEATS=0,
        )
        rows = (
            {"time": n, "messages": [{"role": "user", "content": f"question {n}"}], "max_tokens": 8}
            for n in range(2000)
        )
        (folder / "traffic.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        write_gguf(folder / "tiny.gguf")

    def tune(self, *options):
        given = [self.folder / "tiny.gguf", "--traffic", self.folder / "traffic.jsonl"]
        return self.start("tune", *given, "--window", "1s", "--budget", "1h", *options)

    def launches(self) -> list[tuple[int, str]]:
        path = self.folder / "engine" / "launches"
        lines = path.read_text().splitlines() if path.exists() else []
        return [(int(line.split()[0]), line) for line in lines]

    def in_mid_trial(self, number):
        """Waits for that trial's replay, and returns the trials that were finished by then."""

        def replaying():
            state = self.state()
            return (
                state
                if state and state.row.activity.startswith(f"Trial {number}, challenger: replaying")
                else None
            )

        return [trial for trial in until(replaying).trials if trial.result]


@pytest.fixture
def home(tmp_path):
    with closing(ScriptedHome(tmp_path)) as scripted:
        yield scripted


LATENCY = ("--objective", "latency", "--pairs", 3, "--json")
ONLY_THE_BATCH = {
    knob: {"exclude": "all"} for knob in ("weights", "flash_attention", "slots", "kv_unified", "kv_pool")
}
ONLY_THE_BATCH["batch"] = {"exclude": [64, 128, 512, 1024, 4096]}


def test_the_sound_gain_is_promoted_and_served(home):
    process = home.tune(*LATENCY, "--max-trials", 2, "--serve")
    report = home.result(process)
    assert (report["outcome"], report["winner"]["knobs"]) == ("promoted", {"flash_attention": "off"})
    assert 1 < report["gain"]["low"] < report["gain"]["estimate"] < report["gain"]["high"]
    assert report["gain_over_stock"] == report["gain"]
    assert "--flash-attn off" in report["winner"]["command"]
    trials = {trial["status"]: trial for trial in report["trials"]}
    assert trials["gate_failed"]["knobs"]["weights"] == "Q8_0"
    assert trials["gate_failed"]["gates"][0]["faults"][0]["prompt"].startswith("question")

    assert streamed_reply(report, "Hello", max_tokens=3) == "x x x "
    *measured, (serving, flags) = home.launches()
    assert "--flash-attn off" in flags
    assert all(is_gone(pid) for pid, _ in measured)

    process.send_signal(signal.SIGINT)
    assert process.wait() == 0
    assert is_gone(serving)


def test_a_run_names_a_cause_of_cache_misses_and_measures_its_mend(home):
    rules = "Answer as the harbour office would, and quote the tide table. " * 8
    rows = (
        {
            "messages": [
                {"role": "user", "content": f"{rules[:62]}Now: {1772445600 + n}. {rules}question {n}"}
            ],
            "max_tokens": 4,
        }
        for n in range(600)
    )
    (home.folder / "traffic.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    report = home.result(home.tune(*LATENCY, "--max-trials", 0, "--replay-mended", "--policy", "recommend"))
    (finding,), replay = report["cache_advice"], report["mended_replay"]
    assert (finding["cause"], finding["where"]) == ("timestamp", "the first user message, line 1")
    assert replay["hit_ratio_before"] < 0.3 and replay["hit_ratio_after"] > 0.6 and replay["ratio"]
    assert [option["change"] for option in report["cache_options"]][:2] == ["larger_cache", "host_offload"]
    with closing(Database(Settings(home=home.home.folder))) as db:
        page = as_html(db, report["id"]).decode()
    assert "A time or date changes in" in page and replay["summary"] in page and "harbour" not in page


def test_a_killed_worker_and_ctrl_c_lose_nothing_and_repeat_nothing(home):
    """The faster candidate breaks JSON here, so the run also shows a full gate stopping a winner."""
    home.env["SCRIPTED_BROKEN_JSON"] = "1"
    (cases := home.folder / "cases.jsonl").write_text('{"prompt": "Where?", "contains": "t"}\n' * 3)
    process = home.tune(*LATENCY, "--max-trials", 2, "--eval", cases)
    finished = home.in_mid_trial(2)
    (engine, _), killed_at = home.launches()[-1], len(home.launches())
    os.kill(home.home.address().children["worker"], signal.SIGKILL)
    until(lambda: is_gone(engine))

    until(lambda: len(home.launches()) > killed_at)
    tree = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert all(is_gone(member.pid) for member in tree)

    again = home.tune(*LATENCY, "--max-trials", 2, "--eval", cases)
    report = home.result(again)
    assert "Resuming run" in home.stderr
    assert (report["outcome"], report["winner"]["knobs"]) == ("kept", {})
    gates = {gate["gate"]: gate for gate in report["gates"]}
    assert "failed the structure gate" in report["reason"] and gates["structure"]["faults"]
    assert (gates["task"]["verdict"], gates["task"]["evidence"]["cases"]) == ("passed", 3)
    assert [trial["number"] for trial in report["trials"]] == [1, 2]
    assert [trial.result.duration_s for trial in finished] == [report["trials"][0]["duration_s"]]
    assert again.wait() == 0


def test_one_death_is_retried_and_an_undecided_finalist_is_resumed_with_its_pairs(home):
    def kill_the_finalist_in_pair_2(deaths):
        def playing():
            state = home.state()
            held = state and state.confirmation
            if (
                held
                and (len(held.rounds), len(held.deaths)) == (1, deaths)
                and "replaying" in state.row.activity
            ):
                pair = home.launches()[-2:]
                return not any(is_gone(pid) for pid, _ in pair) and pair
            return None

        os.kill(next(pid for pid, flags in until(playing) if "--flash-attn off" in flags), signal.SIGKILL)

    (space := home.folder / "space.yaml").write_text(json.dumps({"weights": {"exclude": "all"}}))
    process = home.tune(*LATENCY, "--max-trials", 1, "--space", space, "--canary", "0s")
    kill_the_finalist_in_pair_2(deaths=0)
    kill_the_finalist_in_pair_2(deaths=1)
    first = home.result(process)
    assert process.wait() == 0
    assert (first["outcome"], first["resumable"]) == ("inconclusive", True)
    assert "the engine of the finalist failed" in first["reason"]
    assert "Pair 2 is played again" in home.stderr
    assert f"trimtab resume {first['id']}" in first["next_step"]
    assert "its default settings" in first["serving"]

    with (
        closing(Database(Settings(home=home.home.folder))) as db,
        pytest.raises(LookupError),
        db.write() as session,
    ):
        nightly = resume_on_schedule(session, RunState.load(session, first["id"]).spec)
        assert (nightly.confirmation["inherited"], nightly.confirmation["error_rate"]) == (1, 0.001)
        raise LookupError("only a look, which is rolled back")

    second = home.result(process := home.start("resume", first["endpoint"], "--budget", "10m", "--json"))
    assert process.wait() == 0
    assert (second["outcome"], second["gain"]["pairs"]) == ("promoted", 4)
    assert "--flash-attn off" in second["serving"]
    with closing(Database(Settings(home=home.home.folder))) as db, db.read() as session:
        rounds = RunState.load(session, second["id"]).confirmation.rounds
    sessions = [session for played in rounds for session in played.sessions]
    assert all(played.in_turns and played.sessions for played in rounds) and len(set(sessions)) == len(
        sessions
    )

    assert home.start("resume", first["id"]).wait() == 2
    assert f"run {second['id']} has ended since" in home.stderr


def test_two_versions_of_an_engine_compete_and_the_winner_serves_its_adapter(home):
    folder, entries = home.folder, {"sglang": {"environment": "/absent"}}
    for name, version, pace in (("vllm", "0.30.0", 4), ("vllm@new", "0.34.0", 1)):
        entries[name] = {"environment": str(scripted_vllm.install(folder / version, version, pace))}
    (folder / "engines.yaml").write_text(json.dumps(entries))
    home.env |= {"TRIMTAB_ENGINES": str(folder / "engines.yaml"), "TRIMTAB_LLAMA_SERVER": ""}
    model, adapter = (
        scripted_vllm.write_model(folder / "tiny"),
        scripted_vllm.write_model(folder / "lora", r=16),
    )
    given = (
        "--traffic",
        folder / "traffic.jsonl",
        "--adapter",
        f"legal={adapter}",
        "--baseline",
        "--max-num-seqs 32",
    )
    report = home.result(
        home.start("tune", model, *given, "--window", "1s", "--max-trials", 1, "--serve", *LATENCY)
    )
    assert (report["outcome"], report["winner"]["engine"]) == ("promoted", "vllm@new")
    assert report["incumbent"]["knobs"] == {"max_sequences": 32}
    assert {"knob": "engine", "before": "vllm", "after": "vllm@new"} in report["changes"]
    assert any(note.startswith("sglang was left out") for note in report["notes"])
    assert any("has no flag for" in note for note in report["notes"])
    with closing(Database(Settings(home=home.home.folder))) as db, db.read() as session:
        assert RunState.load(session, report["id"]).baseline.kv_tokens == 12_288
    assert f"tiny:legal={adapter}" in (folder / "0.34.0" / "launches").read_text().splitlines()[-1]
    client = openai.OpenAI(base_url=report["url"], api_key="none")
    assert client.chat.completions.create(
        model="tiny:legal", messages=[{"role": "user", "content": "Hi"}]
    ).choices


def test_an_upgrade_check_from_a_file_finds_a_slower_version(home):
    folder, entries = home.folder, {}
    for name, version, pace in (("vllm", "0.30.0", 0.5), ("vllm@new", "0.34.0", 3)):
        entries[name] = {"environment": str(scripted_vllm.install(folder / version, version, pace))}
    (folder / "engines.yaml").write_text(json.dumps(entries))
    home.env |= {"TRIMTAB_ENGINES": str(folder / "engines.yaml"), "TRIMTAB_LLAMA_SERVER": ""}
    scripted_vllm.write_model(folder / "tiny")
    spec = {"baseline": "vllm serve ./tiny --max-num-seqs 32", "traffic": "traffic.jsonl", "window": "0.5s"}
    (folder / "trimtab.yaml").write_text(json.dumps(spec | {"objective": "latency"}))
    process = home.start("check-upgrade", "--spec", folder / "trimtab.yaml", "--to", "vllm@new", "--json")
    report = home.result(process)
    assert process.wait() == 3
    assert [report["upgrade"][part] for part in ("result", "speed", "answers")] == [
        "failed",
        "slower",
        "same",
    ]
    launches = (folder / "0.34.0" / "launches").read_text().splitlines()
    assert len(launches) >= 2 and all("--max-num-seqs 32" in launch for launch in launches)
    assert report["serving"] == "Trimtab serves nothing as tiny."


def test_an_slo_that_nothing_meets_and_a_trial_that_crashes(home):
    (space := home.folder / "space.yaml").write_text(json.dumps(ONLY_THE_BATCH))
    process = home.tune(
        "--slo", "ttft_p50=1ms", "--max-trials", 1, "--space", space, "--fail-on", "slo_unmet"
    )
    shown = process.communicate()[0]
    assert process.returncode == 3
    assert "SLO not met" in shown
    assert "(--batch-size 256), crashed" in home.stderr and "out of memory" in home.stderr
    assert "To run this engine yourself" in shown


def test_an_incumbent_that_cannot_start_ends_the_run_with_its_own_words(home):
    assert home.tune("--baseline", "--no-such-flag").wait() == 2
    assert "invalid argument: --no-such-flag" in home.stderr
    assert len(home.launches()) == 1


def test_traffic_too_long_for_the_model_is_refused_before_an_engine_is_looked_for(home):
    (home.folder / "traffic.jsonl").write_text('{"input_tokens": 2000, "output_tokens": 10}\n' * 5)
    home.env["TRIMTAB_LLAMA_SERVER"] = "no-such-program"
    assert home.tune().wait() == 2
    assert "--shrink 4" in home.stderr


def test_a_cancelled_run_leaves_no_engine(home):
    process = home.tune(*LATENCY)
    state = until(lambda: home.launches() and home.state())
    httpx.post(
        f"{home.home.address().url}/api/v1/runs/{state.row.id}/cancel", trust_env=False
    ).raise_for_status()
    assert process.wait() == 1
    assert all(is_gone(pid) for pid, _ in home.launches())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--slo", "ttft=2s"), "unknown SLO term"),
        (("--budget", "soon"), "--budget: 'soon' is not a duration"),
        (("--engine", "other"), "unknown engine"),
        (("--traffic", "absent.jsonl"), "absent.jsonl"),
    ],
)
def test_bad_input_exits_2_before_anything_is_launched(home, options, cause):
    assert home.tune(*options).wait() == 2
    assert cause in home.stderr
    assert not home.launches()
