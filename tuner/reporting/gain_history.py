"""What tuning has been worth to an endpoint over time. No gain is ever a product of earlier ones."""

import time
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session, load_only

from deployer.deployments import CONFIGURATION
from deployer.history import HISTORY, HISTORY_ACTION, Serving
from deployer.retention import DAY_S
from search_space.candidate import Candidate
from store.states import Phase
from store.tables import Deployment, HistoryEntry, Run
from tuner.reporting.pooling import pooled_gain
from tuner.reporting.run_summary import SUMMARY, Devices, RunSummary
from tuner.schemas.report import Gain, OverStock, View

_MARKED = ("promoted", "adopted", "rolled_back", "drifted")
_MOST_POOLED = 14
"""Two weeks of nights, so that the figure still follows traffic that changes slowly."""


class GainPoint(OverStock):
    run_id: str
    at: float
    """Unix time."""
    is_new: bool
    """It is the run's proved winner, and not the incumbent."""
    stock_dollars_per_day: float | None

    @property
    def ratio(self) -> float:
        return self.gain.estimate if self.gain else 1.0

    def is_of(self, serving: Serving) -> bool:
        return (self.engine, self.knobs) == (serving.engine, serving.knobs)


class Mark(View):
    at: float
    action: str
    reason: str


class Savings(View):
    """An estimate, from the worker's price and the load that each run was tuned on."""

    dollars: float
    dollars_per_day: float


class Worth(View):
    """What serves against stock, from its latest runs on like traffic."""

    gain: Gain | None
    """None where stock serves, or missed the SLO."""
    stock_missed_slo: bool = False
    """Stock met the SLO at no load that was tried, and what serves met it."""
    runs: int
    stock_devices: Devices | None = None
    stock_dollars_per_day: float | None = None

    @property
    def ratio(self) -> float:
        return self.gain.estimate if self.gain else 1.0

    @property
    def saved_share(self) -> float:
        return 1 - 1 / self.ratio


class TrackRecord(View):
    points: list[GainPoint]
    """The oldest first. A run that proved a winner has two."""
    marks: list[Mark]
    now: GainPoint | None
    """The latest measurement of what serves."""
    worth: Worth | None
    savings: Savings | None


class _Finished(NamedTuple):
    id: str
    summary: RunSummary
    points: list[GainPoint]


def track_record(session: Session, endpoint: str) -> TrackRecord:
    runs = _finished_runs(session, endpoint)
    points = [point for run in runs for point in run.points]
    served = select(Deployment).where(Deployment.endpoint == endpoint, Deployment.live_at.is_not(None))
    needed = load_only(Deployment.live_at, Deployment.run_id, Deployment.recipe, Deployment.configuration)
    rows = session.scalars(served.options(needed).order_by(Deployment.live_at)).all()
    changes = [(row.live_at, CONFIGURATION.readable(row).serving) for row in rows if row.live_at is not None]
    spans = list(_spans(points, changes, time.time()))
    now = spans[-1][1] if spans else None
    priced = [
        (seconds / DAY_S, saved) for seconds, worth in spans if (saved := _saved_per_day(worth)) is not None
    ]
    history = select(HistoryEntry).where(HistoryEntry.endpoint == endpoint, HISTORY_ACTION.in_(_MARKED))
    marks = [
        Mark(at=row.created_at, **dict(HISTORY.readable(row)))
        for row in session.scalars(history.order_by(HistoryEntry.id))
    ]
    # An earlier run may have measured the same knobs with another model, or on other hardware.
    first_run = min((row.run_id for row in rows if row.recipe == rows[-1].recipe), default="")
    worth = _worth(changes[-1][1], [run for run in runs if run.id >= first_run], marks) if rows else None
    per_day = worth.saved_share * (worth.stock_dollars_per_day or 0.0) if worth else 0.0
    savings = Savings(dollars=sum(days * saved for days, saved in priced), dollars_per_day=per_day)
    return TrackRecord(points=points, marks=marks, now=now, worth=worth, savings=savings if priced else None)


def _worth(serving: Serving, runs: Sequence[_Finished], marks: Sequence[Mark]) -> Worth | None:
    measured: list[tuple[GainPoint, RunSummary]] = []
    has_no_ratio = False
    for run in runs:
        if any((s.engine, s.knobs) == (serving.engine, serving.knobs) for s in run.summary.beyond_stock):
            measured, has_no_ratio = [], True
        elif point := next((point for point in run.points if point.is_of(serving)), None):
            if run.summary.resumes and not point.is_new:
                del measured[-1:]  # Its pairs are counted again in this one.
            measured.append((point, run.summary))
    if not measured:
        return Worth(gain=None, stock_missed_slo=True, runs=1) if has_no_ratio else None
    latest = measured[-1][0]
    drifted = max((m.at for m in marks if m.action == "drifted" and m.at <= latest.at), default=0.0)
    alike = [entry for entry in measured[-_MOST_POOLED:] if entry[0].at >= drifted]
    gains = [point.gain for point, _ in alike if point.gain]
    summaries = [summary for _, summary in reversed(alike)]
    return Worth(
        gain=pooled_gain(gains) if latest.gain else None,
        runs=len(alike),
        stock_devices=next(filter(None, (summary.stock_devices for summary in summaries)), None),
        stock_dollars_per_day=next(filter(None, (s.stock_dollars_per_day for s in summaries)), None),
    )


def met_stock_since(session: Session, endpoint: str, candidate: Candidate, since: float) -> bool:
    return any(
        point.at >= since and (point.engine, point.knobs) == (candidate.build, candidate.knobs)
        for run in _finished_runs(session, endpoint)
        for point in run.points
    )


def _finished_runs(session: Session, endpoint: str) -> list[_Finished]:
    runs = select(Run).filter_by(endpoint=endpoint, phase=Phase.FINISHED)
    rows = session.scalars(runs.options(load_only(Run.finished_at, Run.summary)).order_by(Run.id))
    summaries = ((run, SUMMARY.readable(run)) for run in rows)
    return [_Finished(run.id, summary, list(_points(run, summary))) for run, summary in summaries]


def _points(run: Run, summary: RunSummary) -> Iterator[GainPoint]:
    for over_stock in filter(None, (summary.incumbent_over_stock, summary.winner_over_stock)):
        yield GainPoint(
            **dict(over_stock),
            run_id=run.id,
            at=run.finished_at or 0,
            is_new=over_stock is summary.winner_over_stock,
            stock_dollars_per_day=summary.stock_dollars_per_day,
        )


def _spans(
    points: list[GainPoint], changes: list[tuple[float, Serving]], until: float
) -> Iterator[tuple[float, GainPoint | None]]:
    """The seconds from each measurement or change to the next, with what was known of what served then."""
    moments: list[tuple[float, GainPoint | Serving]] = [*changes, *((point.at, point) for point in points)]
    moments.sort(key=lambda moment: moment[0])
    serving, seen = None, list[GainPoint]()
    for (_, happened), (began, ended) in zip(
        moments, pairwise([*(at for at, _ in moments), until]), strict=True
    ):
        if isinstance(happened, GainPoint):
            seen.append(happened)
        else:
            serving = happened
        if serving:
            yield (
                max(0.0, ended - began),
                next((measured for measured in reversed(seen) if measured.is_of(serving)), None),
            )


def _saved_per_day(point: GainPoint | None) -> float | None:
    if point is None or point.stock_dollars_per_day is None:
        return None
    return point.stock_dollars_per_day * (1 - 1 / point.ratio)
