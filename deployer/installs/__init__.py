"""Finds, compiles or installs engines, and keeps them in the cache."""

from deployer.installs.llama_server import ensure_llama_quantize, ensure_llama_server, installed_builds

__all__ = ["ensure_llama_quantize", "ensure_llama_server", "installed_builds"]
