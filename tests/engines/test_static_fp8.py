"""The real llm-compressor's checkpoint on the real vLLM and SGLang, on the CPU."""

from pathlib import Path

import pytest
import yaml

from api.cli.commands.demo import MODEL
from deployer.models import pin_model
from deployer.models.calibration import calibrate
from deployer.models.checkpoint_files import fetch
from deployer.recipe import Models, Recipe
from profiler.traffic.synthetic.presets import PRESETS
from search_space.candidate import Candidate
from search_space.engines import get_engine
from search_space.hardware import detect_device
from search_space.kernels.packs import plug_in_files
from store.settings import Settings
from tests.support.builders import make_workload, text_sessions
from tuner.gates import fidelity
from tuner.gates.limits import Limits
from tuner.gates.prompts import PROMPTS
from tuner.measure.launcher import EngineLauncher
from tuner.measure.machine_site import MachineSite
from tuner.schemas.spec import TuneSpec

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(2400)]

REQUESTS = [{"messages": row["messages"]} for row in PRESETS["chat"](2 * PROMPTS, 0) if "time" in row]


@pytest.fixture(scope="module")
def calibration():
    cache, model = Settings().cache, pin_model(MODEL)
    return calibrate(model, fetch(model, cache, print), REQUESTS[PROMPTS:], cache, print, {})


def with_fp8_operators(engine, engines_file, folder):
    source = Path(__file__).with_name("fp8_on_a_cpu.py")
    for name, text in plug_in_files(get_engine(engine).kernel_hooks, source.stem, source, engine).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    entries = yaml.safe_load(engines_file.read_text())
    entries[engine]["env"]["PYTHONPATH"] = str(folder)
    (folder / "engines.yaml").write_text(yaml.safe_dump(entries))
    return Settings(engines=folder / "engines.yaml")


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_an_engine_loads_the_checkpoint_and_its_answers_stay_close(
    engine, calibration, engines_file, tmp_path
):
    settings, plain = with_fp8_operators(engine, engines_file, tmp_path / "plug-in"), Candidate(engine=engine)
    models = Models(model=pin_model(MODEL))
    stock = Recipe(name="chat", models=models, context=2048, candidate=plain, calibration=calibration)
    site, target = MachineSite(settings, stock, detect_device("cpu")), stock.resolve(settings, print).target
    launcher = EngineLauncher(settings, stock, site, tmp_path, print, print, lambda _: target)
    workload, limits = make_workload(text_sessions(2)), Limits.of(TuneSpec(name="chat", model=MODEL))

    async def on(weights, work):
        candidate = plain.with_knobs({"weights": weights})
        return (await launcher.run(weights, candidate, workload, lambda running: work(running.client))).value

    reference = await on("BF16", lambda client: fidelity.ask(client, REQUESTS[:PROMPTS]))
    gate = await on("FP8-static", lambda client: fidelity.check(client, reference, limits, whole=True))
    print(engine, gate)
    assert 0.005 < gate.evidence["mean_kl"] < 0.06  # Less, and it would have loaded stock's weights.
