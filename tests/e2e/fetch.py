"""Fills the cache for the real engine's test, so that CI can download beside the other tests."""

from benchmarks.real_engine import real_rig

if __name__ == "__main__":
    with real_rig():
        pass
