import os
from pathlib import Path

import pytest

from deployer.models import pin_model
from deployer.recipe import Models, Recipe
from search_space.candidate import Candidate
from search_space.hardware import detect_device
from store.settings import Settings
from tests.deployer.models.fakes import write_gguf
from tests.support import scripted_engine
from tuner.measure.machine_site import MachineSite

STOCK = Candidate(engine="llama-server")


@pytest.fixture
def dropped(monkeypatch):
    names = []
    monkeypatch.setattr(
        os, "posix_fadvise", lambda file, *_: names.append(Path(f"/proc/self/fd/{file}").readlink().name)
    )
    return names


def test_every_part_of_differing_files_is_read_anew_and_a_shared_file_is_not(tmp_path, dropped):
    folder = write_gguf(tmp_path / "model" / "tiny[1].gguf", split=True).parent
    parts = sorted(folder.glob("*.gguf"))
    engine = scripted_engine.install(tmp_path / "engine")
    settings = Settings(home=tmp_path, cache=tmp_path / "cache", llama_server=engine)
    stock = Recipe(name="chat", models=Models(model=pin_model(str(parts[0]))), context=512, candidate=STOCK)
    site = MachineSite(settings, stock, detect_device("cpu"))
    site.forget_weights([STOCK, STOCK.with_knobs({"slots": 2})], print)
    assert dropped == []
    site.forget_weights([STOCK, STOCK.with_knobs({"weights": "Q8_0"})], print)
    assert len(parts) > 1 and set(dropped) == {"Q8_0.gguf", *(part.name for part in parts)}
