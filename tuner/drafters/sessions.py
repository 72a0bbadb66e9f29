"""Setting sessions aside for a drafter to learn from, so that it is never measured on what it knows."""

import hashlib
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from pydantic_core import to_json

from profiler.replay.client import Body
from profiler.replay.workload import Workload
from profiler.traffic.session import Session, Turn
from search_space.common.errors import BadInputError

_LEAST_TRIAL_SHARE, _REPLAYS_OF_A_LAUNCH = 0.25, 3
_FEWEST_SPARE = 8
_TURNS_OF_A_SESSION = 3
"""Later turns have longer prompts, and answers that are much like the earlier ones."""


class Fingerprints:
    """A request is known by its messages, since a session's id differs from one recording to the next."""

    def __init__(self) -> None:
        # Turns share their history's objects, so each message of a conversation is hashed once.
        self._known: dict[tuple[str, int], tuple[str, Body]] = {}

    def of(self, body: Body) -> str:
        return self.of_beginnings(body)[-1]

    def of_beginnings(self, body: Body) -> list[str]:
        """Of its first n messages, for every n from none to all."""
        found = [""]
        for message in body["messages"]:
            key = (found[-1], id(message))
            if key not in self._known:
                digest = hashlib.blake2b(found[-1].encode() + to_json(message), digest_size=8).hexdigest()
                self._known[key] = (digest, message)
            found.append(self._known[key][0])
        return found


class Question(NamedTuple):
    session: str
    fingerprint: str
    turn: Turn


class RecordedAnswer(NamedTuple):
    session: str
    fingerprint: str
    """Of the request that it answers."""
    message: Body
    tools: object


@dataclass(frozen=True)
class Division:
    """A run's sessions by what they are used for."""

    trials: Workload
    held_out: Workload
    spare: tuple[Session, ...]
    """Of the search's half. Drafters may learn from them, and no replay plays them."""
    known: frozenset[str]
    """The ids of those in either half that an earlier corpus holds. No replay plays them."""
    fingerprints: Fingerprints

    @property
    def set_aside(self) -> list[str]:
        return sorted({*self.known, *(session.id for session in self.spare)})

    def questions(self) -> Iterator[Question]:
        """The first turns of the spare sessions, unless they share a past with one that is measured."""
        for session in self.spare:
            for turn in session.turns[:_TURNS_OF_A_SESSION]:
                if turn.body:
                    beginnings = self.fingerprints.of_beginnings(turn.body)
                    if (
                        self._measured_requests.isdisjoint(beginnings)
                        and beginnings[-1] not in self._measured
                    ):
                        yield Question(session.id, beginnings[-1], turn)

    def recorded_answers(self) -> Iterator[RecordedAnswer]:
        """A recording has an answer where a later turn carries it in its history."""
        taken = set(self._measured)
        for session in self.spare:
            for body in _bodies([session]):
                beginnings = self.fingerprints.of_beginnings(body)
                for before, message in zip(beginnings, body["messages"], strict=False):
                    if message.get("role") == "assistant" and before not in taken:
                        taken.add(before)
                        yield RecordedAnswer(session.id, before, message, body.get("tools"))

    @cached_property
    def _measured_requests(self) -> set[str]:
        return set(map(self.fingerprints.of, _bodies((*self.trials.sessions, *self.held_out.sessions))))

    @cached_property
    def _measured(self) -> set[str]:
        """With every request that came before one of them in its conversation."""
        bodies = _bodies((*self.trials.sessions, *self.held_out.sessions))
        return set(itertools.chain.from_iterable(map(self.fingerprints.of_beginnings, bodies)))


def divide(
    halves: tuple[Workload, Workload],
    *,
    in_corpora: Collection[str],
    played: Collection[str],
    replay_sessions: float,
    most_spare: int,
) -> Division:
    """`in_corpora` are fingerprints. The sessions with ids in `played` are in a cache, and so go first."""
    search, held_out = halves
    fingerprints = Fingerprints()
    known = frozenset(
        session.id
        for session in ((*search.sessions, *held_out.sessions) if in_corpora else ())
        if any(fingerprints.of(body) in in_corpora for body in _bodies([session]))
    )
    unknown = sorted((s for s in search.sessions if s.id not in known), key=lambda s: s.id not in played)
    needed = max(_LEAST_TRIAL_SHARE * len(search.sessions), _REPLAYS_OF_A_LAUNCH * replay_sessions, 1)
    count = min(most_spare, len(unknown) - math.ceil(needed))
    fresh = unknown[:count] if count >= _FEWEST_SPARE else []
    spare = (*fresh, *(session for session in search.sessions if session.id in known and most_spare))
    unplayed = {*known, *(session.id for session in fresh)}
    trials, held_out = search.without(unplayed), held_out.without(unplayed)
    if not (trials.sessions and held_out.sessions):
        raise BadInputError(
            "the serving corpus holds the answers of nearly all this traffic, so nothing can be measured on "
            "it; give newer traffic"
        )
    return Division(trials, held_out, spare, known, fingerprints)


def first_questions(sessions: Sequence[Session]) -> Iterator[Question]:
    """For counting alone, where nothing is learnt from them."""
    for session in sessions:
        turns = session.turns[:_TURNS_OF_A_SESSION]
        yield from (Question(session.id, "", turn) for turn in turns if turn.body)


def _bodies(sessions: Iterable[Session]) -> Iterator[Body]:
    return (turn.body for session in sessions for turn in session.all_turns() if turn.body)
