"""What the machine and the engine did during a window, beside what the client saw."""

import asyncio
import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import aiohttp
import psutil
import pynvml
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel, ConfigDict

from profiler.replay.client import Client
from search_space.engines.base import Signal
from search_space.hardware import usable_cpus, visible_gpus

RAPL = Path("/sys/class/powercap")
_GAUGES: tuple[Signal, ...] = ("queued", "running")
_POLL_S = 1.0


class Readings(BaseModel):
    model_config = ConfigDict(frozen=True)

    signals: dict[Signal, float] = {}
    """The engine's own metrics: the mean of a gauge, the growth of a counter."""
    watts: float | None = None
    gpu_busy: float | None = None
    foreign_cores: float | None = None
    foreign_work: str | None = None


class EnergyCounter:
    """The GPUs' energy by NVML, or else the CPU packages' by RAPL."""

    def __init__(self, gpus: list[Any]) -> None:
        self._gpus = gpus
        self._zones = (
            [] if gpus else [zone for zone in RAPL.glob("intel-rapl:*") if zone.name.count(":") == 1]
        )
        self._last = self._read()
        self._joules = 0.0

    def joules(self) -> float | None:
        """Since it was made; None where there is no counter. Call it often: RAPL wraps within minutes."""
        now = self._read()
        if not now or len(now) != len(self._last):
            return None
        for (value, wrap), (before, _) in zip(now, self._last, strict=True):
            self._joules += value - before + (wrap if value < before else 0.0)
        self._last = now
        return self._joules

    def _read(self) -> list[tuple[float, float]]:
        try:
            return [(pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1e3, 0.0) for gpu in self._gpus] + [
                (
                    int((zone / "energy_uj").read_text()) / 1e6,
                    int((zone / "max_energy_range_uj").read_text()) / 1e6,
                )
                for zone in self._zones
                if (zone / "name").read_text().startswith("package")
            ]
        except (OSError, pynvml.NVMLError):
            return []


class ForeignWork:
    """Work on our cores or cards that is neither the engine's nor this process's."""

    def __init__(self, engine_pid: int, *, on_gpu: bool) -> None:
        self._engine_pid, self._on_gpu = engine_pid, on_gpu
        self._cpus = usable_cpus()
        self._began, self._before = time.monotonic(), self._foreign_cpu_s()

    def check(self) -> tuple[float, str | None]:
        """The cores that others kept busy, and a complaint if that spoils a measurement."""
        elapsed = time.monotonic() - self._began
        cores = max(0.0, self._foreign_cpu_s() - self._before) / max(elapsed, 1.0)
        # CPU kernels wait for their slowest thread, so a little foreign work costs them much.
        allowed = len(self._cpus) * 0.5 if self._on_gpu else max(0.15, len(self._cpus) * 0.05)
        if cores > allowed:
            return cores, f"other programs kept {cores:.2f} of {len(self._cpus)} cores busy"
        return cores, None

    def _foreign_cpu_s(self) -> float:
        per_cpu = psutil.cpu_times(percpu=True)
        parts = ("user", "nice", "system", "steal")
        busy = sum(
            getattr(per_cpu[cpu], part, 0.0) for cpu in self._cpus if cpu < len(per_cpu) for part in parts
        )
        ours = [psutil.Process()]
        with contextlib.suppress(psutil.NoSuchProcess):
            engine = psutil.Process(self._engine_pid)
            ours += [engine, *engine.children(recursive=True)]
        for process in set(ours):
            with contextlib.suppress(psutil.NoSuchProcess):
                busy -= sum(process.cpu_times()[:2])
        return float(busy)


async def scrape(
    http: aiohttp.ClientSession,
    url: str,
    names: Mapping[str, Signal],
    limit_s: float = 5,
    headers: Mapping[str, str] | None = None,
) -> dict[Signal, float]:
    """Empty if the server gives none: one without metrics is still measured."""
    values: defaultdict[Signal, float] = defaultdict(float)
    with contextlib.suppress(aiohttp.ClientError, TimeoutError, ValueError):
        async with asyncio.timeout(limit_s), http.get(url, headers=headers) as response:
            lines = (await response.text()).splitlines()
        wanted = "\n".join(line for line in lines if line.startswith(tuple(names)))
        for family in text_string_to_metric_families(wanted):
            for sample in family.samples:
                if sample.name in names:
                    values[names[sample.name]] += sample.value
    return values


class Meters:
    """Runs from a window's opening to its close."""

    def __init__(
        self,
        client: Client,
        metric_names: Mapping[str, Signal],
        *,
        local: bool,
        metrics_path: str = "/metrics",
        on_gpu: bool = False,
        engine_pid: int | None = None,
    ) -> None:
        self._client, self._metric_names, self._url = client, metric_names, client.url + metrics_path
        self._local, self._on_gpu, self._engine_pid = local, on_gpu, engine_pid
        self._gpus = visible_gpus() if local and on_gpu else []
        self._open, self._closed = asyncio.Event(), asyncio.Event()

    def on_window(self, is_open: bool) -> None:
        (self._open if is_open else self._closed).set()

    async def read(self) -> Readings:
        await self._open.wait()
        began = time.monotonic()
        energy = EnergyCounter(self._gpus) if self._local and (self._gpus or not self._on_gpu) else None
        foreign = ForeignWork(self._engine_pid, on_gpu=self._on_gpu) if self._engine_pid else None
        series: defaultdict[Signal, list[float]] = defaultdict(list)
        gpu_busy = []
        while not self._closed.is_set():
            for signal, value in (await scrape(self._client.http, self._url, self._metric_names)).items():
                series[signal].append(value)
            gpu_busy += self._gpu_busy()
            if energy:
                energy.joules()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._closed.wait(), _POLL_S)
        joules = energy.joules() if energy else None
        cores, complaint = foreign.check() if foreign else (None, None)
        return Readings(
            signals={s: statistics.fmean(v) if s in _GAUGES else v[-1] - v[0] for s, v in series.items()},
            watts=None if joules is None else joules / (time.monotonic() - began),
            gpu_busy=statistics.fmean(gpu_busy) if gpu_busy else None,
            foreign_cores=cores,
            foreign_work=complaint or self._foreign_gpu_work(),
        )

    def _gpu_busy(self) -> list[float]:
        try:
            return [pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100 for gpu in self._gpus]
        except pynvml.NVMLError:
            return []

    def _foreign_gpu_work(self) -> str | None:
        # NVML's process ids mean nothing inside a container, so processes are counted, not matched.
        with contextlib.suppress(pynvml.NVMLError):
            if self._engine_pid and any(
                len(pynvml.nvmlDeviceGetComputeRunningProcesses(g)) > 1 for g in self._gpus
            ):
                return "another program is using the GPU"
        return None
