"""An endpoint's stored past, made up run by run."""

from deployer.history import AuditEvent
from store.tables import Deployment, Endpoint, HistoryEntry, Run
from tests.support.documents import document
from tuner.reporting.run_summary import RunSummary
from tuner.schemas.report import Gain, OverStock
from tuner.schemas.spec import TuneSpec

DAY_S = 86400
SPEC = document(TuneSpec(name="chat", model="org/model", objective="throughput"))


def over_stock(ratio: float | None, **knobs) -> OverStock:
    gain = ratio and Gain(estimate=ratio, low=ratio / 1.1, high=ratio * 1.1, pairs=5)
    return OverStock(engine="vllm", knobs=knobs, gain=gain)


def add_endpoint(session) -> None:
    session.add(Endpoint(name="chat", spec=SPEC))
    session.flush()


def add_run(session, at: float, incumbent, winner=None, dollars=None, **summary) -> Run:
    known = RunSummary(
        incumbent_over_stock=incumbent, winner_over_stock=winner, stock_dollars_per_day=dollars, **summary
    )
    run = Run(endpoint="chat", spec=SPEC, pinned_model={}, phase="finished", summary=document(known))
    run.created_at = run.finished_at = at
    session.add(run)
    session.flush()
    return run


def add_change(session, run: Run, at: float, action: str, serving: OverStock) -> None:
    cause = document(AuditEvent(action=action, actor="trimtab"))
    configuration = {"serving": {"engine": serving.engine, "knobs": serving.knobs}}
    session.add(
        Deployment(
            endpoint="chat",
            run_id=run.id,
            recipe={},
            configuration=configuration,
            state="retired",
            live_at=at,
        )
    )
    session.add(HistoryEntry(endpoint="chat", content=cause, created_at=at))
