"""A plan played and metered: the one replay that trials and `trimtab bench` share."""

import asyncio
import gc

from profiler.meters import Meters, Readings
from profiler.replay.client import Client
from profiler.replay.plan import Plan
from profiler.replay.player import Player, Replay
from profiler.replay.prompts import Prompter


async def measure(client: Client, prompter: Prompter, plan: Plan, meters: Meters) -> tuple[Replay, Readings]:
    player = Player(client, prompter, plan)
    await player.warm()
    readings = asyncio.create_task(meters.read())
    # A full collection over a large trace would stall the clock-keeping for tenths of a second.
    gc.freeze()
    try:
        return await player.play(meters.on_window), await readings
    finally:
        gc.unfreeze()
        readings.cancel()
