"""Someone in an editor who asks for a small change to a piece of code, and gets the whole piece back."""

import random
import re
from collections.abc import Iterator

from profiler.traffic.synthetic.corpus import excerpts_by_file
from profiler.traffic.synthetic.rows import Row, message, poisson_starts

_EXCERPTS = 4
_EDITS = (
    "Rename `{name}` to `{name}_value` in this code. Reply with the whole code and nothing else.",
    "Add a comment above the first use of `{name}`, and return all of the code.",
    "Rewrite this code with `{name}` renamed to `new_{name}`. Keep everything else the same.",
)


def sessions(seed: int) -> Iterator[list[Row]]:
    rng = random.Random(seed)
    pieces = [
        "\n".join(excerpt.text for excerpt in file[start : start + _EXCERPTS])
        for file in excerpts_by_file()
        for start in range(0, len(file) - _EXCERPTS + 1, _EXCERPTS)
    ]
    rng.shuffle(pieces)
    for code, start in zip(pieces, poisson_starts(rng, mean_gap_s=30.0), strict=False):
        names = re.findall(r"\b[a-z_]{5,}\b", code) or ["result"]
        request = f"{rng.choice(_EDITS).format(name=rng.choice(names))}\n\n```python\n{code}\n```"
        yield [{"time": start, "messages": [message("user", request)], "max_tokens": 160, "temperature": 0.0}]
