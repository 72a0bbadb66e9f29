"""Moving an endpoint's sessions to a new engine step by step, and back if it does them harm."""

import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from sqlalchemy import select

from deployer import transitions
from deployer.routes import Outcome, Upstream
from profiler.replay.client import Body
from profiler.slo import Slo
from store.blobs import read_blob
from store.database import Database
from store.settings import Settings
from store.tables import Deployment, Endpoint
from tuner.errors import ConflictError
from tuner.gates.fidelity import REFERENCE
from tuner.gates.prose import Prose
from tuner.live import harm
from tuner.live.probes import probe
from tuner.live.records import outcomes
from tuner.records import document
from tuner.rollout import CanaryState, Deployed, current_deployment, roll_back
from tuner.spec import TuneSpec

SHARES = (0.05, 0.25, 0.5)
WATCH_S = 1800.0
"""For so long after a promotion, harm is put down to it."""
PROBES, _WARMING_PROBES = 12, 4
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
    state, slo = CanaryState.model_validate(row.canary), _slo(row)
    with db.read() as session:
        spec = TuneSpec.model_validate(session.get_one(Endpoint, row.endpoint).spec)
        incumbent = current_deployment(session, row.endpoint)
        seen = outcomes(session, row.endpoint, state.began_at) if state.share else []
    new, old = ([own for own in seen if side and own.deployment == side.id] for side in (row, incumbent))
    shared = bool(incumbent and incumbent.device == row.device)
    if not state.share:
        warming = _probe(db, settings, [row], _WARMING_PROBES)[0]
        reason, state = harm.errors(warming, [], slo), state.model_copy(update={"began_at": time.time()})
    elif not (reason := harm.harm(new, old, slo, share_a_device=shared)):
        if time.time() - state.step_at < spec.canary / len(SHARES):
            return
        # Beside a busy incumbent the next step may bring live evidence. On one device its requests would
        # also slow the canary's probes more than its own, until both have half of the traffic.
        is_thin = len(old) < (1 if shared else 2 * harm.FEWEST_REQUESTS) or state.share == SHARES[-1]
        if is_thin and min(len(new), len(old)) < harm.FEWEST_REQUESTS and not state.probed:
            engines = [row, incumbent] if incumbent and incumbent.url else [row]
            own, its, *_ = [*_probe(db, settings, engines, PROBES), []]
            reason = harm.harm(own, [outcome for outcome in its if not outcome.failed], slo)
            reason, state = (
                reason and f"on replayed probes, {reason}",
                state.model_copy(update={"probed": True}),
            )
    _move_on(db, row, state, reason, _evidence(new, old))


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


def _probe(db: Database, settings: Settings, rows: list[Deployment], count: int) -> list[list[Outcome]]:
    key = settings.gateway_key.get_secret_value() if settings.gateway_key else None
    engines = [Upstream(deployment_id=row.id, url=row.url or "") for row in rows]
    return asyncio.run(probe(engines, rows[0].endpoint, _prompts(db, rows[0], count), key))


def _prompts(db: Database, row: Deployment, count: int) -> list[Body]:
    """Those of its run's fidelity gate, while they are kept."""
    try:
        with db.read() as session:
            saved = read_blob(session, Deployed.model_validate(row.configuration).reference_blob)
        return [answer.prompt for answer in REFERENCE.validate_json(saved)[:count]]
    except LookupError:
        prose = Prose(seed=0)
        return [prose.prompt(128) for _ in range(count)]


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
    return harm.errors(new, old, _slo(row)) or (harm.breach(new, old, _slo(row)) if is_comparable else None)


def _rate(seen: list[Outcome]) -> float:
    times = [own.at for own in seen]
    return len(times) / max(1.0, max(times) - min(times)) if times else 0.0


def _slo(row: Deployment) -> Slo:
    return Deployed.model_validate(row.configuration).slo
