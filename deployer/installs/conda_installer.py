"""A script that installs conda-forge packages: PREFIX CACHE AS_OF SPEC...

It is a process of its own because rattler's native threads cannot be interrupted from Python.
"""

import asyncio
import itertools
import os
import sys
from datetime import datetime
from pathlib import Path

import rattler


class _PrintProgress(rattler.InstallerReporter):
    def __init__(self, total: int) -> None:
        self._total = total
        self._done = itertools.count(1)

    def on_transaction_operation_complete(self, operation: int) -> None:
        print(f"installed {next(self._done)}/{self._total}", flush=True)


async def install(prefix: Path, cache: Path, as_of: datetime, specs: list[str]) -> None:
    client = rattler.Client.from_config(rattler.Config.load_from_default_locations("pixi"))
    records = await rattler.solve(
        ["conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=cache / "repodata", client=client),
        virtual_packages=rattler.VirtualPackage.detect(),
        exclude_newer=as_of,
    )
    for record in records:
        # rattler checks each download against this hash, but would accept a record without one.
        if record.sha256 is None:
            raise ValueError(f"the channel gives no SHA-256 for {record.file_name}")
        print(record.file_name, record.sha256.hex(), flush=True)
    reporter = _PrintProgress(len(records))  # type: ignore[abstract]  # The other callbacks are optional.
    await rattler.install(records, prefix, cache_dir=cache / "packages", client=client, reporter=reporter)


if __name__ == "__main__":
    prefix, cache, as_of, *specs = sys.argv[1:]
    asyncio.run(install(Path(prefix), Path(cache), datetime.fromisoformat(as_of), specs))
    # The work is done; a normal exit would shut the interpreter down under rattler's threads.
    os._exit(0)
