"""What one replay will send."""

import math
import secrets
from collections.abc import Hashable
from dataclasses import dataclass

from profiler.traffic.session import Session, Turn

MAIN = -1


def lane_turns(session: Session, lane: int) -> tuple[Turn, ...]:
    """A lane is a line of turns that wait for each other: the session's own, or a subagent's."""
    return session.turns if lane == MAIN else session.subagents[lane].turns


@dataclass(frozen=True, slots=True)
class Entry:
    lane: int
    first: int
    at_s: float | None
    """When its first turn is due; None for a subagent that has yet to be spawned."""
    stop: int | None = None


@dataclass(frozen=True, slots=True)
class Visit:
    """A session's part in a replay."""

    session: Session
    entries: tuple[Entry, ...]
    salt: Hashable

    @property
    def is_whole(self) -> bool:
        return all(entry.first == 0 and entry.stop is None for entry in self.entries) and (
            len(self.entries) == 1 + len(self.session.subagents)
        )


def new_salt() -> str:
    """Never seeded: a server that has seen a replay's text would answer it from memory."""
    return secrets.token_hex(8)


def whole_visit(session: Session, at_s: float, salt: Hashable) -> Visit:
    subagents = (Entry(lane, 0, None) for lane in range(len(session.subagents)))
    return Visit(session, (Entry(MAIN, 0, at_s), *subagents), salt)


@dataclass(frozen=True)
class Plan:
    visits: tuple[Visit, ...]
    load: float | None = None
    """Requests a second that it offers a server that answers at the assumed pace."""
    lead_s: float = 0.0
    """Untimed load before the window, so that the window opens on a busy server."""
    window_s: float = math.inf
    drain_s: float = math.inf
    """How long the load goes on after the window for its requests to end."""
    streams: int | None = None
    """If set, sessions have no schedule: this many run at once, and each end starts the next."""
    waits: bool = True
    whole_tasks: bool = False
    """Sessions that start in the window are followed to their end."""
    stretches: int = 1
    """The window is also summarized in this many parts, which show its noise and can be void one by one."""
    skips_idle_time: bool = False
    """While no request is in flight, the replay's clock jumps to the next one."""
    sampling_seed: int | None = None
    """Sent with each request that has none, so that two engines which compute alike also answer alike."""
    forced_tokens: int | None = None
    """If set, every answer has this length."""
    primers: tuple[tuple[Turn, Hashable], ...] = ()
    """Answers that are under way as the replay begins, each with its salt. See `profiler.replay.priming`."""
    most_sequences: int | None = None
    """How many requests the engine decodes at once if its KV cache has room, where that is known."""
    answer_tokens: float | None = None
    """Of a primed replay: the mean length that the traffic's answers may reach."""
    cuts_answers: bool = False
    """An answer that is still streaming at the end counts with the pace that it has shown."""
    salt_field: str | None = None
    """Where recorded text is played again: the request's field that keeps it from the engine's cache."""
