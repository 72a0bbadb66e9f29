"""SmolLM2-135M-Instruct on this machine's llama-server, for the benchmarks that need a real engine."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from api.cli.commands.demo import MODEL
from deployer.models import pin_model
from deployer.recipe import Models, Recipe
from profiler.replay.workload import Shaping, Workload, shape_workload
from profiler.traffic.grouping import to_workload
from profiler.traffic.reading import read_traffic
from search_space.candidate import Candidate, KnobValue
from search_space.engines.base import Target
from store.settings import Settings
from tuner.measure.launcher import EngineLauncher
from tuner.measure.machine_site import MachineSite


def tell(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def candidate(*fixed_flags: str, **knobs: KnobValue) -> Candidate:
    return Candidate(engine="llama-server", knobs=knobs, fixed_flags=fixed_flags)


def workload_of(*traffic: str | Path) -> Workload:
    return shape_workload(to_workload(read_traffic(list(map(Path, traffic)))), Shaping())


@contextmanager
def real_launcher(context: int | None = None, model: str = MODEL) -> Iterator[tuple[EngineLauncher, Target]]:
    settings = Settings()
    stock = Recipe(
        name="benchmark",
        models=Models(model=pin_model(model, settings)),
        context=context,
        candidate=candidate(),
    )
    target = stock.resolve(settings, tell).target
    with tempfile.TemporaryDirectory() as logs:
        yield (
            EngineLauncher(
                settings,
                stock,
                MachineSite(settings, stock, target.device),
                Path(logs),
                say=lambda _: None,
                announce=tell,
                target_of=lambda _: target,
            ),
            target,
        )
