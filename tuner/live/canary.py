"""Moving an endpoint's sessions to a new engine step by step, and back if it does them harm."""

import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from sqlalchemy import select

from deployer import transitions
from deployer.routes import Outcome
from profiler.replay.client import Body
from store.blobs import read_blob
from store.database import Database
from store.settings import Settings
from store.tables import Deployment, Endpoint
from tuner.activity import LiveEngine
from tuner.errors import ConflictError
from tuner.gates.fidelity import REFERENCE
from tuner.gates.prose import Prose
from tuner.live import harm
from tuner.live.probes import NoPauseError, probe
from tuner.live.records import outcomes
from tuner.records import document
from tuner.rollout import CanaryState, Deployed, current_deployment, roll_back, slo_of
from tuner.spec import TuneSpec

SHARES = (0.05, 0.25, 0.5)
WATCH_S = 1800.0
"""For so long after a promotion, harm is put down to it."""
PROBES, _WARMING_PROBES = 12, 4
_GREETING: Body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
_LONGEST_WAIT_FOR_A_PAUSE_S = 600.0
"""One session that never pauses gives a canary neither room nor requests."""
_CRASHES = 2
_COMPARABLE_LOAD = 1.5


def tend_canaries(db: Database, settings: Settings) -> None:
    with db.read() as session:
        rows = session.scalars(
            select(Deployment).where(Deployment.state == "canary", Deployment.url.is_not(None))
        ).all()
    with ThreadPoolExecutor() as pool:
        list(pool.map(partial(_tend, db, settings), rows))


def watch_promotions(db: Database) -> None:
    """A canary had half of the traffic at most, and some faults show only under all of it."""
    young = select(Deployment).where(Deployment.state == "live", Deployment.live_at > time.time() - WATCH_S)
    with db.read() as session:
        rows = [row for row in session.scalars(young) if row.cause.get("action") == "promoted"]
    for row in rows:
        if reason := _harm_since_live(db, row):
            with contextlib.suppress(ConflictError):
                roll_back(
                    db, row.endpoint, actor="trimtab", reason=f"After its promotion, {reason}.", only=row.id
                )


def _tend(db: Database, settings: Settings, row: Deployment) -> None:
    state = CanaryState.model_validate(row.canary)
    with db.read() as session:
        spec = TuneSpec.model_validate(session.get_one(Endpoint, row.endpoint).spec)
        incumbent = current_deployment(session, row.endpoint)
        seen = outcomes(session, row.endpoint, state.began_at) if state.share else []
    new, old = ([own for own in seen if side and own.deployment == side.id] for side in (row, incumbent))
    probing = _Probing(db, settings, row, incumbent if incumbent and incumbent.url else None)
    if not state.share:
        reason, state = probing.warm(), state.model_copy(update={"began_at": time.time()})
    elif not (reason := harm.harm(new, old, slo_of(row), share_a_device=probing.shares_a_device)):
        if (waited_s := time.time() - state.step_at) < spec.canary / len(SHARES):
            return
        # Beside a busy incumbent the next step may bring live evidence.
        is_thin = len(old) < 2 * harm.FEWEST_REQUESTS or state.share == SHARES[-1]
        if is_thin and min(len(new), len(old)) < harm.FEWEST_REQUESTS and not state.probed:
            try:
                reason = probing.compare(give_way=waited_s < spec.canary + _LONGEST_WAIT_FOR_A_PAUSE_S)
                state = state.model_copy(update={"probed": True})
            except NoPauseError:
                if state.share == SHARES[-1]:
                    return  # Traffic that leaves no pause will soon bring the evidence itself.
    _move_on(db, row, state, reason, _evidence(new, old))


@dataclass(frozen=True)
class _Probing:
    """A canary put to the test by probes. Each test gives the reason to roll it back, if there is one."""

    db: Database
    settings: Settings
    canary: Deployment
    incumbent: Deployment | None

    @property
    def shares_a_device(self) -> bool:
        return bool(self.incumbent and self.incumbent.device == self.canary.device)

    def warm(self) -> str | None:
        # Warming cannot wait for a pause, so beside the incumbent it is kept to a few tokens.
        prompts = [_GREETING] * _WARMING_PROBES if self.shares_a_device else self._prompts(_WARMING_PROBES)
        return harm.errors(self._probe([self.canary], prompts)[0], [], slo_of(self.canary))

    def compare(self, *, give_way: bool) -> str | None:
        rows = [self.canary, self.incumbent] if self.incumbent else [self.canary]
        own, its, *_ = [*self._probe(rows, self._prompts(PROBES), give_way and self.shares_a_device), []]
        reason = harm.harm(own, [outcome for outcome in its if not outcome.failed], slo_of(self.canary))
        return reason and f"on replayed probes, {reason}"

    def _probe(
        self, rows: list[Deployment], prompts: list[Body], give_way: bool = False
    ) -> list[list[Outcome]]:
        engines = [
            LiveEngine.at(row.id, row.url or "", row.configuration["serving"]["engine"], self.settings)
            for row in rows
        ]
        return asyncio.run(probe(engines, self.canary.endpoint, prompts, give_way=give_way))

    def _prompts(self, count: int) -> list[Body]:
        """Those of its run's fidelity gate, while they are kept."""
        try:
            with self.db.read() as session:
                saved = read_blob(session, Deployed.model_validate(self.canary.configuration).reference_blob)
            return [answer.prompt | {"max_tokens": None} for answer in REFERENCE.validate_json(saved)[:count]]
        except LookupError:
            prose = Prose(seed=0)
            return [prose.prompt(128) | {"max_tokens": None} for _ in range(count)]


def _move_on(db: Database, row: Deployment, state: CanaryState, reason: str | None, evidence: str) -> None:
    with db.write() as session:
        if (held := transitions.locked(session, row)) is None or (held.canary, held.url) != (
            row.canary,
            row.url,
        ):
            return
        if reason:
            transitions.withdraw(session, held, "trimtab", f"The canary was rolled back: {reason}.")
        elif share := next((share for share in SHARES if share > state.share), None):
            held.canary = document(state.model_copy(update={"share": share, "step_at": time.time()}))
        else:
            transitions.go_live(session, held, evidence)


def _evidence(new: list[Outcome], old: list[Outcome]) -> str:
    if min(len(new), len(old)) >= harm.FEWEST_REQUESTS:
        return f"Its canary passed on {len(new):,} live requests, beside the incumbent's {len(old):,}."
    thin = f"Live traffic was too thin to judge its canary ({len(new)} requests)"
    return f"{thin}, so it passed on {PROBES} replayed probes."


def _harm_since_live(db: Database, row: Deployment) -> str | None:
    if row.crashes >= _CRASHES:
        return f"its engine died {row.crashes} times"
    assert row.live_at is not None
    with db.read() as session:
        new = [own for own in outcomes(session, row.endpoint, row.live_at) if own.deployment == row.id]
        earlier = outcomes(session, row.endpoint, row.live_at - WATCH_S, row.live_at) if new else []
    old = [own for own in earlier if own.deployment not in (row.id, "")]
    # Under more load than before, the predecessor might have missed the SLO too.
    is_comparable = _rate(new) <= _COMPARABLE_LOAD * _rate(earlier)
    return harm.errors(new, old, slo_of(row)) or (
        harm.breach(new, old, slo_of(row)) if is_comparable else None
    )


def _rate(seen: list[Outcome]) -> float:
    times = [own.at for own in seen]
    return len(times) / max(1.0, max(times) - min(times)) if times else 0.0
