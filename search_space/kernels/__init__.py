"""Kernel variants. Nothing is imported here: `triton/` must load where only torch and Triton exist."""
