"""Seeded traffic made of real text, which is taken from the running Python's standard library."""
