"""Recorded requests: reading, profiling and grouping them into sessions."""
