"""The device that an engine would run on here."""

import os
import platform
import socket
from typing import Any

import psutil
import pynvml
from pydantic import BaseModel, ConfigDict

from search_space.build import Accelerator


class Device(BaseModel):
    """Everything that one launch occupies: this process's cores, or all the GPUs visible to it."""

    model_config = ConfigDict(frozen=True)

    machine: str
    accelerator: Accelerator
    name: str
    units: tuple[str, ...]
    """The cores or cards, each locked by this name."""
    cores: int
    host_memory_bytes: int
    own_memory_bytes: int | None = None
    """The cards' memory; None where it is the host's or unknown."""

    @property
    def id(self) -> str:
        return f"{self.machine}:{','.join(self.units)}"

    @property
    def count(self) -> int:
        return len(self.units) if self.accelerator == "cuda" else 1


def usable_cpus() -> list[int]:
    process = psutil.Process()
    if hasattr(process, "cpu_affinity"):
        return sorted(process.cpu_affinity())
    return list(range(os.cpu_count() or 1))


def visible_gpus() -> list[Any]:
    """NVML handles of the cards that CUDA_VISIBLE_DEVICES leaves; none without a driver."""
    try:
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        return []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return handles
    names = [name.strip() for name in visible.split(",")]
    uuids = tuple(name for name in names if name.startswith("GPU-"))
    return [
        handle
        for index, handle in enumerate(handles)
        if str(index) in names or pynvml.nvmlDeviceGetUUID(handle).startswith(uuids)
    ]


def detect_device(accelerator: Accelerator) -> Device:
    cpus = usable_cpus()
    threads_per_core = (psutil.cpu_count() or 1) // (psutil.cpu_count(logical=False) or 1)
    host = Device(
        machine=socket.gethostname(),
        accelerator=accelerator,
        name=f"{len(cpus)} {platform.machine()} CPUs",
        units=tuple(f"cpu{cpu}" for cpu in cpus),
        cores=max(1, len(cpus) // max(1, threads_per_core)),
        host_memory_bytes=psutil.virtual_memory().total,
    )
    if accelerator == "cpu":
        return host
    if accelerator == "cuda" and (gpus := visible_gpus()):
        return host.model_copy(
            update={
                "name": f"{len(gpus)} x {pynvml.nvmlDeviceGetName(gpus[0])}",
                "units": tuple(pynvml.nvmlDeviceGetUUID(gpu) for gpu in gpus),
                "own_memory_bytes": _gpu_memory(gpus),
            }
        )
    return host.model_copy(update={"name": f"{accelerator} GPU", "units": ("gpu",)})


def _gpu_memory(gpus: list[Any]) -> int | None:
    try:
        return sum(pynvml.nvmlDeviceGetMemoryInfo(gpu).total for gpu in gpus)
    except pynvml.NVMLError:  # Cards that share the host's memory do not answer.
        return None
