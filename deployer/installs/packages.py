"""Puts the makers' package of an engine or a tool into an environment of its own."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

from deployer.installs.cache import ensure_folder, is_complete
from deployer.installs.tools import run_tool
from search_space.build import build_name
from search_space.common.errors import BadInputError
from search_space.common.progress import Say
from search_space.engines import ENGINES
from search_space.engines.checkpoint import CheckpointEngine


def install_package(engine: CheckpointEngine, version: str, cache: Path, report: Say) -> str:
    """Returns the build's name. Without a `version` it takes the pinned one."""
    if engine.pinned_version is None:
        raise BadInputError(f"{engine.name} comes in its makers' container; name that in engines.yaml")
    version = version or engine.pinned_version
    if not re.fullmatch(r"\d[\w.]*", version):
        raise BadInputError(f"{version!r} is no version of {engine.name}, such as {engine.pinned_version}")
    ensure_environment(engine.name, engine.distribution, version, cache, report, engine.install_options)
    return _name(engine, version)


def ensure_environment(
    name: str, distribution: str, version: str, cache: Path, report: Say, options: Sequence[str] = ()
) -> Path:
    folder = cache / "environments" / f"{name}-{version}"
    log, uv = cache / "logs" / f"{folder.name}.log", [sys.executable, "-P", "-m", "uv"]

    def fill() -> None:
        create = [*uv, "venv", "--no-project", "--allow-existing", "--python", sys.executable, str(folder)]
        run_tool(f"making an environment for {name}", create, log=log, report=report, cwd=folder)
        install = [*uv, "pip", "install", "--python", str(folder), *options, f"{distribution}=={version}"]
        run_tool(f"installing {name} {version}, several GB", install, log=log, report=report, cwd=folder)

    return ensure_folder(folder, fill, report)


def installed_packages(cache: Path) -> dict[str, Path]:
    """Each environment by its build's name."""
    return {
        _name(engine, folder.name.removeprefix(f"{engine.name}-")): folder
        for engine in ENGINES.values()
        if isinstance(engine, CheckpointEngine)
        for folder in sorted((cache / "environments").glob(f"{engine.name}-[0-9]*"))
        if is_complete(folder)
    }


def _name(engine: CheckpointEngine, version: str) -> str:
    return build_name(engine.name, "" if version == engine.pinned_version else version)
