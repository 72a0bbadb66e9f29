"""Azure's LLM inference traces of 2023 and 2024."""

from profiler.traffic.formats.base import Format
from profiler.traffic.formats.flat import read_flat

_NAMES = {"time": "TIMESTAMP", "input_tokens": "ContextTokens", "output_tokens": "GeneratedTokens"}

AZURE = Format(
    "azure", lambda _, layout: layout.has(*_NAMES.values()), lambda file: read_flat(file, _NAMES, None)
)
