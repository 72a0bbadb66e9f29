"""The outcomes of an endpoint's requests, stored in a size that does not grow with their number."""

import hashlib
import math
from collections import defaultdict

from sqlalchemy import select
from sqlalchemy.orm import Session

from deployer.routes import Batch, Outcome
from store.tables import Endpoint, Summary
from tuner.live.outcomes import Outcomes
from tuner.live.slo import slo_in_force

PERIOD_S = 600
MOST_ROWS = 2000
_MARK_BYTES, _READ_AT_ONCE = 8, 16


def summarise(session: Session, endpoint: Endpoint, batch: Batch) -> bool:
    """False if the batch has been counted before. The endpoint's row must be locked."""
    period = int(min(outcome.at for outcome in batch.outcomes) // PERIOD_S)
    mark = hashlib.blake2b(batch.id.encode(), digest_size=_MARK_BYTES).digest()
    by_deployment: dict[str, list[Outcome]] = defaultdict(list)
    for outcome in batch.outcomes:
        by_deployment[outcome.deployment].append(outcome)
    for deployment, arrived in by_deployment.items():
        key = {"endpoint": endpoint.name, "period": period, "deployment": deployment}
        outcomes = Outcomes.of(arrived)
        if (summary := session.get(Summary, key)) is None:
            session.add(summary := Summary(**key, batches=b""))
        elif mark in summary.batches:
            return False
        else:
            outcomes = Outcomes.joined([Outcomes.load(summary.outcomes), outcomes])
        summary.outcomes, summary.last_at = outcomes.saved(), float(outcomes["at"].max())
        summary.batches += mark
        if len(outcomes.rows) > MOST_ROWS:
            summary.outcomes = outcomes.thinned(MOST_ROWS // 2, slo_in_force(session, endpoint)).saved()
    return True


def outcomes_by_deployment(
    session: Session, endpoint: str, since: float, until: float = math.inf, most_rows: float = math.inf
) -> defaultdict[str, Outcomes]:
    """Of the requests that arrived between the two times. `most_rows` keeps to the latest periods."""
    latest_first = (
        select(Summary.period, Summary.deployment, Summary.outcomes)
        .where(Summary.endpoint == endpoint, Summary.last_at >= since)
        .order_by(Summary.period.desc())
        .execution_options(yield_per=_READ_AT_ONCE)
    )
    parts: dict[str, list[Outcomes]] = defaultdict(list)
    rows, latest = 0, None
    with session.execute(latest_first) as summaries:
        for period, deployment, saved in summaries:
            if rows >= most_rows and period != latest:
                break
            if period * PERIOD_S < until:
                outcomes = Outcomes.load(saved)
                parts[deployment].append(outcomes.where((since <= outcomes["at"]) & (outcomes["at"] < until)))
                rows, latest = rows + len(outcomes.rows), period
    found = {deployment: Outcomes.joined(periods[::-1]) for deployment, periods in parts.items()}
    return defaultdict(lambda: Outcomes.of([]), found)


def as_clients_saw(*parts: Outcomes) -> Outcomes:
    """Without the attempts that another server made good."""
    outcomes = Outcomes.joined(parts)
    return outcomes.where(~outcomes["retried"])
