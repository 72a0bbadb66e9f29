"""Someone in an editor who asks for a small change to a function, and gets all of it back."""

import random
from collections.abc import Iterator

from profiler.traffic.synthetic.corpus import functions
from profiler.traffic.synthetic.rows import Row, message, poisson_starts

_EDITS = (
    "Rename `{name}` to `new_{name}` in this function. Return the full function.",
    "Add type hints to this function. Return the full function.",
    "Fix any typos in this function. Return the full function.",
)


def sessions(seed: int) -> Iterator[list[Row]]:
    rng = random.Random(seed)
    for code, start in zip(
        rng.sample(functions(), len(functions())), poisson_starts(rng, 30.0), strict=False
    ):
        name = code.removeprefix("def ").partition("(")[0]
        request = f"```python\n{code}\n```\n{rng.choice(_EDITS).format(name=name)}"
        yield [{"time": start, "messages": [message("user", request)], "max_tokens": 128, "temperature": 0.0}]
