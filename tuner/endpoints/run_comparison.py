"""Two runs beside each other.

They were measured at other times, on other launches and sessions. So it gives no ratio between them and
names no better one: it says what each found, and what differed in how they were measured.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from sqlalchemy.orm import Session

from deployer.history import SettingChange
from profiler.traffic import drift
from profiler.traffic.profile import Profile
from search_space.command import FlagChange
from search_space.common.errors import ConflictError
from store.database import Database
from store.states import Phase
from store.tables import Deployment
from tuner.endpoints.reports import report_of
from tuner.endpoints.rollout import deployment_of
from tuner.endpoints.setting_changes import setting_changes
from tuner.reporting.differences import flag_changes
from tuner.schemas.report import Configuration, Gain, Outcome, Report, UpgradeCheck, View
from tuner.schemas.run_state import RUN_PROFILE, RunState
from tuner.schemas.spec import ObjectiveName

_APART = (
    "The runs were measured apart, so a difference between their figures is no proved gain: launches, "
    "sessions and the machine's state differ too. Each run's gain is over its own incumbent."
)
_LATENCIES = "Each run took its latencies at a load of its own, and a higher capacity means a higher load."
_REPLAY_FIELDS = ("shrink", "text", "prefix_hit_ratio", "max_wait", "window")


class ComparedRun(View):
    id: str
    endpoint: str
    created_at: float
    """Unix time."""
    outcome: Outcome | None
    upgrade: UpgradeCheck | None
    objective: ObjectiveName
    model: str
    revision: str
    hardware: str
    gpus: int
    version: str
    """Of the result's engine."""
    slo: list[str]
    result: Configuration
    """The winner if it proved one, else its incumbent."""
    gain: Gain | None
    """Of the result over this run's incumbent."""
    gain_over_stock: Gain | None
    """Of the result over this run's stock."""


class ComparedFigure(View):
    """Of each run's result. Null where that run did not measure it."""

    name: str
    unit: str
    first: float | None
    second: float | None
    first_note: str
    second_note: str


class RunComparison(View):
    first: ComparedRun
    second: ComparedRun
    same_conditions: bool
    conditions: list[str]
    """What differed besides the engine and its flags, and moves the figures by itself."""
    settings: list[SettingChange]
    """From the first run's spec to the second's."""
    flag_changes: list[FlagChange]
    """From the first run's result to the second's."""
    figures: list[ComparedFigure]
    notes: list[str]


@dataclass(frozen=True)
class _Side:
    state: RunState
    report: Report
    profile: Profile | None
    result: Deployment

    @classmethod
    def load(cls, db: Database, session: Session, run_id: str) -> Self:
        state = RunState.load(session, run_id)
        if state.row.phase != Phase.FINISHED or state.setup is None:
            raise ConflictError(f"run {run_id} has no result to compare: its phase is {state.row.phase}")
        report = report_of(db, run_id)
        result = deployment_of(state, finalist=_has_won(report))
        return cls(state, report, RUN_PROFILE.get(state.row), result)

    def shown(self) -> ComparedRun:
        state, report, has_won = self.state, self.report, _has_won(self.report)
        assert state.setup and report.winner
        target = next(t for t in state.setup.targets if t.build.name == report.winner.engine)
        over_stock = report.incumbent_over_stock.gain if report.incumbent_over_stock else None
        return ComparedRun(
            **{
                name: getattr(report, name) for name in ("id", "endpoint", "created_at", "outcome", "upgrade")
            },
            objective=report.objective,
            model=report.model,
            revision=state.models.model.revision,
            hardware=state.setup.hardware,
            gpus=target.device.count if target.device.card else 0,
            version=target.build.version,
            slo=report.slo,
            result=report.winner,
            gain=report.gain if has_won else None,
            gain_over_stock=report.gain_over_stock if has_won else over_stock,
        )

    def figures(self) -> dict[tuple[str, str], tuple[float | None, str]]:
        return {
            (figure.name, figure.unit): (
                figure.after if _has_won(self.report) else figure.before,
                figure.note,
            )
            for figure in self.report.figures
        }

    @property
    def was_disturbed(self) -> bool:
        baseline, confirmation = self.state.baseline, self.state.confirmation
        if confirmation and confirmation.finalist and confirmation.rounds:
            return any(played.noisy for played in confirmation.rounds)
        return bool(baseline and baseline.noisy)


def compare_runs(db: Database, first_id: str, second_id: str) -> RunComparison:
    with db.read() as session:
        old, new = (_Side.load(db, session, run_id) for run_id in (first_id, second_id))
    first, second = old.shown(), new.shown()
    conditions = [*_differing(first, second), *_conditions(old, new)]
    before, after = old.figures(), new.figures()
    figures = []
    for name, unit in before | after:
        sides = [side.get((name, unit), (None, "not measured")) for side in (before, after)]
        (one, its_note), (other, other_note) = sides
        figures.append(
            ComparedFigure(
                name=name, unit=unit, first=one, second=other, first_note=its_note, second_note=other_note
            )
        )
    has_capacity = {first.objective, second.objective} != {"latency"}
    return RunComparison(
        first=first,
        second=second,
        same_conditions=not conditions,
        conditions=conditions,
        settings=setting_changes(old.state.spec, new.state.spec),
        flag_changes=flag_changes(old.result, new.result),
        figures=figures,
        notes=[_APART, _LATENCIES] if has_capacity else [_APART],
    )


def _differing(first: ComparedRun, second: ComparedRun) -> Iterator[str]:
    for called, before, after in (
        ("The objective", first.objective, second.objective),
        ("The hardware", first.hardware, second.hardware),
        ("The number of GPUs", first.gpus, second.gpus),
        ("The SLO", ", ".join(sorted(first.slo)) or "none", ", ".join(sorted(second.slo)) or "none"),
    ):
        if before != after:
            yield f"{called} was {before}, and then {after}."


def _conditions(old: _Side, new: _Side) -> Iterator[str]:
    before, after = old.state, new.state
    assert before.setup and after.setup
    if not after.models.model.has_files_of(before.models.model):
        yield "The model's files differ."
    if (contexts := (before.setup.target.context, after.setup.target.context))[0] != contexts[1]:
        yield "The context length was {:,}, and then {:,}.".format(*contexts)
    if (
        before.spec.goal == after.spec.goal == "cost"
        and before.setup.price_per_hour != after.setup.price_per_hour
    ):
        yield "The hardware's price differs."
    if before.spec.traffic != after.spec.traffic:
        moved = drift.compare(old.profile, new.profile).reasons if old.profile and new.profile else []
        yield f"The traffic differs: {'; '.join(moved)}." if moved else "The traffic is another recording."
    if fields := [name for name in _REPLAY_FIELDS if getattr(before.spec, name) != getattr(after.spec, name)]:
        yield f"The traffic was replayed with another {' and '.join(fields)}."
    for side in (old, new):
        if side.was_disturbed:
            yield f"Run {side.report.id} was disturbed by other work on its machine."


def _has_won(report: Report) -> bool:
    return report.outcome in ("promoted", "recommended")
