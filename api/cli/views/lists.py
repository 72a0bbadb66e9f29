"""The service's lists as tables."""

import time
from collections.abc import Callable
from typing import Any

from rich.console import Console

from api.cli.views.tables import Cells, print_table
from api.schemas import EndpointView, HistoryView, WorkerView
from api.wording import setting_value
from deployer.history import Serving
from store.states import Phase
from tuner.schemas.report import Progress


def show_list(out: Console, kind: str, items: list[Any]) -> None:
    columns, row = _TABLES[kind]
    if items:
        print_table(out, list(map(row, items)), columns=columns.split(","))
    else:
        out.print(f"No {kind} yet.")


def _endpoint(item: Any) -> Cells:
    endpoint = EndpointView.model_validate(item)
    return (
        endpoint.name,
        endpoint.spec.model,
        endpoint.status.state.replace("_", " "),
        _serving(endpoint.deployment),
        _state(endpoint.run) if endpoint.run else "-",
        moment(endpoint.next_run_at) if endpoint.next_run_at else "-",
    )


def _run(item: Any) -> Cells:
    run = Progress.model_validate(item)
    gain = f"{run.gain.estimate:.2f}x ({run.gain.low:.2f} to {run.gain.high:.2f})" if run.gain else "-"
    return (run.id, moment(run.created_at), run.cause, str(run.trials_finished), gain, _state(run))


def _history(item: Any) -> Cells:
    entry = HistoryView.model_validate(item)
    what = f"{_serving(entry.before)} -> {_serving(entry.after)}" if entry.after else entry.outcome or ""
    what = ", ".join(map(str, entry.changes or ())) or what
    if entry.settings:
        changes = (
            f"{c.setting}: {setting_value(c.before)} -> {setting_value(c.after)}" for c in entry.settings
        )
        return (moment(entry.created_at), entry.action, entry.actor, "\n".join(changes), "")
    return (moment(entry.created_at), entry.action.replace("_", " "), entry.actor, what, entry.reason)


def _worker(item: Any) -> Cells:
    worker = WorkerView.model_validate(item)
    doing = (worker.job or worker.unavailable_because or "idle") if worker.online else "offline"
    price = f"${worker.price_per_hour:g}/h" if worker.price_per_hour else "-"
    builds = ", ".join(f"{name} {version}" for name, version in worker.builds.items()) or "-"
    return (worker.id, worker.hardware, builds, price, doing)


def _state(run: Progress) -> str:
    if run.failure:
        return f"failed: {run.failure.message.splitlines()[0]}"
    if run.upgrade and run.upgrade.result:
        return f"upgrade check {run.upgrade.result}"
    return (
        str(run.outcome)
        if run.phase == Phase.FINISHED
        else ": ".join(filter(None, (run.phase, run.activity)))
    )


def _serving(serving: Serving | None) -> str:
    return serving.describe() if serving else "-"


def moment(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(at))


_TABLES: dict[str, tuple[str, Callable[[Any], Cells]]] = {
    "endpoints": ("name,model,state,serves,latest run,next run", _endpoint),
    "runs": ("run,started,cause,trials,gain,state", _run),
    "history": ("when,action,by,what,why", _history),
    "workers": ("worker,hardware,engines,price,doing", _worker),
}
