"""Traffic made ready to replay, with a note of every change."""

import hashlib
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from pydantic_core import to_json

from profiler.traffic.media import without_media
from profiler.traffic.session import Session, SessionSet, Subagent, Turn
from search_space.common.errors import BadInputError

ASSUMED_OUTPUT_TOKENS = 128
CHARACTERS_PER_TOKEN = 4
_MOST_OVERLONG = 0.01


@dataclass(frozen=True)
class Shaping:
    shrink: int = 1
    max_wait_s: float = 10.0
    context: int | None = None
    prefix_hit_ratio: float | None = None
    text: str | None = None
    """Real text to build prompts from, in place of random words."""
    examples: tuple[dict[str, Any], ...] = field(default=(), hash=False, repr=False)
    """Requests with text from the user's earlier traffic, for traffic that has none."""


@dataclass(frozen=True)
class Workload:
    """Every turn has either a body, or both token counts, already shrunk."""

    sessions: tuple[Session, ...]
    shaping: Shaping
    block_tokens: float | None
    requests_per_s: float | None
    notes: tuple[str, ...]
    recorded: tuple[dict[str, Any], ...] = field(default=(), hash=False, repr=False)
    """The requests with text before any was shrunk, left out or held out."""

    def turns(self) -> Iterator[Turn]:
        return (turn for session in self.sessions for turn in session.all_turns())

    def bodies(self) -> Iterator[dict[str, Any]]:
        """Every request whose text is known: the traffic's, then the examples."""
        yield from (turn.body for turn in self.turns() if turn.body)
        yield from self.shaping.examples

    def known_requests(self) -> Iterator[dict[str, Any]]:
        """All that clients are known to send, replayed or not. The endpoint has to go on accepting it."""
        yield from self.recorded or (turn.body for turn in self.turns() if turn.body)
        yield from self.shaping.examples

    @cached_property
    def has_recorded_text(self) -> bool:
        return any(turn.body for turn in self.turns())

    @cached_property
    def is_real_text(self) -> bool:
        return self.shaping.text is not None or all(turn.body for turn in self.turns())

    @cached_property
    def knows_prefixes(self) -> bool:
        return self.shaping.prefix_hit_ratio is not None or all(t.body or t.blocks for t in self.turns())

    @cached_property
    def turns_per_session(self) -> float:
        return sum(1 for _ in self.turns()) / len(self.sessions)

    @cached_property
    def offers_tools(self) -> bool:
        return any(body.get("tools") for body in self.known_requests())

    @cached_property
    def most_images(self) -> int:
        return max(map(images_in, self.known_requests()), default=0)

    @cached_property
    def request_settings(self) -> tuple[str, ...]:
        """The names of those that some request gives a value other than zero, false or empty."""
        used = {name for body in self.known_requests() for name, value in body.items() if value}
        return tuple(sorted(used - {"messages"}))

    def adapter_names(self, endpoint: str, adapters: Iterable[str]) -> dict[str, str]:
        """For each recorded model that is or ends in an adapter's name, how to ask for that adapter."""
        return {
            logged: f"{endpoint}:{adapter}"
            for adapter in adapters
            for logged in {turn.model for turn in self.turns() if turn.model}
            if re.fullmatch(rf"(.*[:+@/])?{re.escape(adapter)}", logged)
        }

    def without(self, session_ids: Collection[str]) -> "Workload":
        if not session_ids:
            return self
        gone = set(session_ids)
        return replace(self, sessions=tuple(s for s in self.sessions if s.id not in gone))

    def split(self, seed: int) -> tuple["Workload", "Workload"]:
        """Two halves by session: one to search on, and one held out to confirm on."""
        if len(self.sessions) < 2:
            if self.has_recorded_text:
                raise BadInputError("the traffic has one session; at least two are needed, to hold one out")
            return self, self
        order = sorted(self.sessions, key=lambda s: hashlib.blake2b(f"{seed}:{s.id}".encode()).digest())
        return replace(self, sessions=tuple(order[::2])), replace(self, sessions=tuple(order[1::2]))


def prompt_tokens(turn: Turn) -> int:
    """The recorded count, or a rough one from the text."""
    return turn.input_tokens or request_tokens(turn.body or {})


def request_tokens(body: dict[str, Any]) -> int:
    """A rough count of a request's prompt."""
    return prompt_bytes(body) // CHARACTERS_PER_TOKEN


def prompt_bytes(value: object) -> int:
    """The size of its JSON, in which inline images and the like count as the text that is as much work."""
    return len(without_media(to_json(value)))


def images_in(body: dict[str, Any]) -> int:
    contents = (message.get("content") for message in body["messages"])
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return sum(isinstance(part, dict) and part.get("type") == "image_url" for part in parts)


def shape_workload(recorded: SessionSet, shaping: Shaping) -> Workload:
    notes = list(recorded.notes)
    sessions = recorded.sessions

    def edit(change: Callable[[Turn], Turn | None], note: str) -> int:
        nonlocal sessions
        sessions, changed = _edit_turns(sessions, change)
        if changed:
            notes.append(note.format(f"{changed:,}"))
        return changed

    edit(
        lambda t: t if t.body or t.input_tokens else None,
        "{} requests with no text and no length were left out.",
    )
    total = sum(1 for session in sessions for _ in session.all_turns())
    if not total:
        raise BadInputError(
            "the traffic has no request with text or a prompt length, so it cannot be replayed"
        )
    edit(
        lambda t: (
            t if t.body or t.output_tokens is not None else replace(t, output_tokens=ASSUMED_OUTPUT_TOKENS)
        ),
        f"{{}} requests have no output length; {ASSUMED_OUTPUT_TOKENS} tokens were assumed.",
    )
    if shaping.shrink > 1:
        edit(
            lambda t: _shrunk(t, shaping.shrink),
            f"The lengths of {{}} requests were divided by {shaping.shrink}.",
        )
    edit(
        lambda t: replace(t, wait_s=shaping.max_wait_s) if t.wait_s > shaping.max_wait_s else t,
        f"{{}} waits between turns were capped at {shaping.max_wait_s:g} s.",
    )
    if context := shaping.context:
        longest = max(_length(turn) for session in sessions for turn in session.all_turns())
        note = f"{{}} requests longer than the context of {context:,} tokens were left out."
        if (overlong := edit(lambda t: t if _length(t) <= context else None, note)) > _MOST_OVERLONG * total:
            raise BadInputError(
                f"{overlong:,} of {total:,} requests are longer than the context of {context:,} tokens (the "
                f"longest has {longest:,}); raise --context if the model allows it, or pass "
                f"--shrink {math.ceil(longest * shaping.shrink / context)}"
            )
    seen: set[bytes] = set()
    edit(
        lambda t: _unless_seen(t, seen), "{} requests that repeat an earlier one word for word were left out."
    )
    block_tokens = recorded.block_tokens / shaping.shrink if recorded.block_tokens else None
    bodies = tuple(turn.body for session in recorded.sessions for turn in session.all_turns() if turn.body)
    workload = Workload(sessions, shaping, block_tokens, recorded.requests_per_s, (), bodies)
    return replace(workload, notes=(*notes, *_remarks(workload)))


def _remarks(workload: Workload) -> Iterator[str]:
    built = [turn for turn in workload.turns() if not turn.body]
    if built and workload.shaping.text is None and workload.shaping.examples:
        yield (
            f"{len(built):,} prompts were built from the text of the submitted traffic, and their outputs "
            "forced to length; their lengths are approximate."
        )
    elif built and workload.shaping.text is None:
        yield f"{len(built):,} prompts were built from random words, and their outputs forced to length."
    elif built:
        yield f"{len(built):,} prompts were built from the given text; their lengths are approximate."
    if unknown := sum(not turn.blocks for turn in built):
        ratio = workload.shaping.prefix_hit_ratio
        shared = f"{ratio:.0%} of each was shared, as asked" if ratio else "none was replayed"
        yield f"The prefix sharing of {unknown:,} prompts is unknown; {shared}."
    if any(session.start_s is None for session in workload.sessions):
        yield "The traffic has no start times; sessions start at seeded Poisson times."


def _length(turn: Turn) -> int:
    return prompt_tokens(turn) + (turn.output_tokens or 0)


def _shrunk(turn: Turn, by: int) -> Turn:
    if not turn.input_tokens:
        raise BadInputError(
            "--shrink needs token counts, and this traffic has only text, which is sent as it is"
        )
    output = ASSUMED_OUTPUT_TOKENS if turn.output_tokens is None else turn.output_tokens
    return replace(
        turn, body=None, input_tokens=math.ceil(turn.input_tokens / by), output_tokens=math.ceil(output / by)
    )


def _unless_seen(turn: Turn, seen: set[bytes]) -> Turn | None:
    if turn.body:
        digest = hashlib.blake2b(to_json([turn.body.get("messages"), turn.body.get("tools")])).digest()
        if digest in seen:
            return None
        seen.add(digest)
    return turn


def _edit_turns(
    sessions: tuple[Session, ...], change: Callable[[Turn], Turn | None]
) -> tuple[tuple[Session, ...], int]:
    """Changes or drops turns, keeping each subagent at its place. Also counts the turns touched."""
    touched = 0

    def edited(turns: tuple[Turn, ...]) -> dict[int, Turn]:
        nonlocal touched
        results = [change(turn) for turn in turns]
        touched += sum(result is not turn for result, turn in zip(results, turns, strict=True))
        return {index: result for index, result in enumerate(results) if result}

    kept = []
    for session in sessions:
        turns = edited(session.turns)
        subagents = tuple(
            Subagent(
                tuple(kept_turns.values()),
                after_turn=sum(index <= subagent.after_turn for index in turns) - 1,
                before_turn=None
                if subagent.before_turn is None
                else sum(index < subagent.before_turn for index in turns),
            )
            for subagent in session.subagents
            if (kept_turns := edited(subagent.turns))
        )
        if turns:
            kept.append(replace(session, turns=tuple(turns.values()), subagents=subagents))
    return tuple(kept), touched
