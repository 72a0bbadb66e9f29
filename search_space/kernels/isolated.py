"""Work in a process of its own, where a kernel that crashes or hangs is a result like any other."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

Document = dict[str, Any]


def ask(command: Sequence[str], question: Document, limit_s: int, env: Mapping[str, str] = {}) -> Document:
    """What the program's `answer` gives, or `{"error": why}`."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "exchange.json")
        path.write_text(json.dumps({"question": question, "limit_s": limit_s}))
        try:
            done = subprocess.run(
                [*command, str(path)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={**os.environ, **env},
                timeout=limit_s + 60,
            )
        except subprocess.TimeoutExpired:
            return {"error": f"it hung for {limit_s} s"}
        if done.returncode == 0 and "answer" in (exchange := json.loads(path.read_text())):
            return dict(exchange["answer"])
    if done.returncode == -signal.SIGALRM:
        return {"error": f"it hung for {limit_s} s"}
    last = done.stdout.decode(errors="replace").strip().rpartition("\n")[2][:300]
    cause = signal.strsignal(-done.returncode) if done.returncode < 0 else last
    return {"error": f"it crashed: {cause}"}


def answer(work: Callable[[Document], Document]) -> None:
    """The program's side. The alarm ends it even inside a kernel, and even if its parent is gone."""
    path = Path(sys.argv[-1])
    exchange = json.loads(path.read_text())
    signal.alarm(exchange["limit_s"])
    path.write_text(json.dumps({"answer": work(exchange["question"])}))
