"""Finds, compiles or installs engines, and keeps them in the cache."""

from deployer.installs.builds import Installed, get_build, install, installed_names
from deployer.installs.llama_server import ensure_llama_quantize, ensure_llama_server

__all__ = [
    "Installed",
    "ensure_llama_quantize",
    "ensure_llama_server",
    "get_build",
    "install",
    "installed_names",
]
