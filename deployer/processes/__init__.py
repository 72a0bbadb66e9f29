"""Child processes that cannot outlive their owner, and what starting one needs."""

from deployer.processes.guarded import GuardedProcess, run_guarded
from deployer.processes.machine import device_lock, free_port
from deployer.processes.readiness import StartupError, wait_until_ready

__all__ = ["GuardedProcess", "StartupError", "device_lock", "free_port", "run_guarded", "wait_until_ready"]
