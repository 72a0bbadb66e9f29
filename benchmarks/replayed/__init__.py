"""Searches replayed on recorded tables and on a simulator, for benchmarks/search.py."""
