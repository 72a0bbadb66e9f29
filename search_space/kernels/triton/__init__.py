"""The only code that imports torch. It is copied into an engine's environment, so its imports are relative.

A file of kernels has `VARIANTS`: by name, each with its `operation`, its `run` function and the `configs` to
search. docs/kernels.md has the operations' signatures.
"""
