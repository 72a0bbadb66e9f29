"""Kills the API, workers, broker and database at random while runs go on, on a scripted engine."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from store.settings import Settings
from tests.support.faults import Storm

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--pause", type=float, default=7.0, help="mean seconds between kills")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--folder", type=Path, help="keeps the logs")
    options, began = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        storm = Storm(options.folder or Path(scratch), Settings().cache, options.seed)
        print(
            storm.run(options.kills, options.pause), f"in {time.monotonic() - began:.0f} s; every check held"
        )
