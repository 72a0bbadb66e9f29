"""Streaming load that never stops, and promotions and rollbacks under it."""

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import httpx

from tests.support.homes import until


@dataclass
class Load:
    answered: int = 0
    failures: list[str] = field(default_factory=list)

    def send(self, http: httpx.Client, body: dict) -> None:
        try:
            reply = http.post("chat/completions", json=body | {"stream": True})
            if reply.is_success and reply.text.rstrip().endswith("[DONE]") and '{"error"' not in reply.text:
                self.answered += 1
            else:
                self.failures.append(f"{reply.status_code} {reply.text[-200:]}")
        except httpx.HTTPError as error:
            self.failures.append(repr(error))


def gateway_client(port: int) -> httpx.Client:
    return httpx.Client(base_url=f"http://127.0.0.1:{port}/v1", trust_env=False, timeout=300)


def questions_to(name: str) -> Iterator[dict]:
    return ({"model": name, "messages": [{"role": "user", "content": f"Say {n}"}]} for n in itertools.count())


@contextmanager
def streaming(port: int, bodies: Iterator[dict], streams: int) -> Iterator[Load]:
    load, ending, taking = Load(), threading.Event(), threading.Lock()

    def keep_sending() -> None:
        with gateway_client(port) as http:
            while not ending.is_set():
                with taking:
                    body = next(bodies)
                load.send(http, body)

    threads = [threading.Thread(target=keep_sending, daemon=True) for _ in range(streams)]
    for thread in threads:
        thread.start()
    try:
        yield load
    finally:
        ending.set()
        for thread in threads:
            thread.join()


def change(api: httpx.Client, name: str, action: str) -> dict:
    """Promotes or rolls back, and returns the deployment once it is live or has been given up."""
    asked = api.post(f"endpoints/{name}/{action}").raise_for_status().json()

    def settled() -> dict | None:
        found = api.get(f"endpoints/{name}/deployments/{asked['id']}").json()
        return found if found["state"] not in ("starting", "canary") else None

    return until(settled, pause_s=0.2)
