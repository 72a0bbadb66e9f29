import os
import subprocess
import sys
import time

import psutil
import pytest

from profiler import meters
from profiler.meters import EnergyCounter, ForeignWork


@pytest.mark.skipif(psutil.cpu_count() > 8, reason="one busy core is allowed on a large machine")
def test_a_busy_stranger_is_foreign_work_and_the_engine_is_not():
    with (
        subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy,
        subprocess.Popen(["sleep", "60"]) as idle,
    ):
        stranger, engine = ForeignWork(idle.pid, on_gpu=False), ForeignWork(busy.pid, on_gpu=False)
        ours_too = ForeignWork(os.getpid(), on_gpu=False)
        time.sleep(1.5)
        (cores, complaint), (beside_engine, _), (beside_us, _) = (
            stranger.check(),
            engine.check(),
            ours_too.check(),
        )
        busy.kill()
        idle.kill()
    assert "other programs kept" in complaint
    assert max(beside_engine, beside_us) < cores - 0.1


def test_rapl_sums_packages_and_survives_a_wrap(tmp_path, monkeypatch):
    monkeypatch.setattr(meters, "RAPL", tmp_path)
    assert EnergyCounter([]).joules() is None
    names = {"intel-rapl:0": "package-0", "intel-rapl:0:0": "core", "intel-rapl:1": "psys"}
    for zone, name in names.items():
        (tmp_path / zone).mkdir()
        for file, text in {"name": name, "energy_uj": "9000000", "max_energy_range_uj": "10000000"}.items():
            (tmp_path / zone / file).write_text(text)
    counter = EnergyCounter([])
    for zone in names:
        (tmp_path / zone / "energy_uj").write_text("2000000")
    assert counter.joules() == pytest.approx(3)
