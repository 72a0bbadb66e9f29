"""Promotions and rollbacks under constant streaming load, on PostgreSQL, Redis and a scripted engine.

python -m benchmarks.rollouts [--changes 50]
"""

import argparse
import json
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.real_engine import tell
from deployer.processes import GuardedProcess
from shipping.servers import Servers
from store.settings import Settings
from tests.support.fleets import Fleet, questions
from tests.support.rollouts import change, questions_to, streaming

STREAMS = 8
OUTAGE_S = 20


def main(changes: int) -> dict:
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        servers = Servers(folder / "servers", Settings().cache, tell)
        running = {
            name: stack.enter_context(GuardedProcess(command, log=folder / f"{name}.log"))
            for name, command in servers.commands.items()
        }
        urls = {"TRIMTAB_DATABASE_URL": servers.database_url(), "TRIMTAB_BROKER_URL": servers.broker_url}
        fleet = stack.enter_context(closing(Fleet(folder, urls)))
        fleet.start_api()
        fleet.start_worker(0)
        fleet.report(
            fleet.submit("chat", fleet.upload(questions()), max_trials=1, policy="approval", canary=3)
        )
        bodies = (body | {"max_tokens": 64} for body in questions_to("chat"))
        with streaming(fleet.gateway_port, bodies, STREAMS) as load:
            states = [
                change(fleet.api, "chat", ("promote", "rollback")[n % 2])["state"] for n in range(changes)
            ]
            time.sleep(3)
            before = load.answered
            fleet.processes["api"].kill()
            for server in running.values():
                server.stop()
            time.sleep(OUTAGE_S)
        return {
            "changes": changes,
            "went_live": states.count("live"),
            "answered": load.answered,
            "answered_without_api_or_database": load.answered - before,
            "failed": load.failures,
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--changes", type=int, default=50)
    print(json.dumps(main(parser.parse_args().changes), indent=2))
