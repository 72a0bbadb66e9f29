"""The worker process: `python -P -m tuner.worker`."""

from store.settings import Settings
from tuner.tasks import work

if __name__ == "__main__":
    work(Settings())
