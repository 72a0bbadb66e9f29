"""What submitting a spec would do. It makes a submission's checks, and writes nothing."""

import time
from collections.abc import Iterator
from typing import Literal

from sqlalchemy import select
from sqlalchemy.orm import Session

from deployer.history import SettingChange
from store.database import Database
from store.settings import Settings
from store.states import ENDED
from store.tables import Deployment, Endpoint, Run
from tuner.endpoints import submission
from tuner.endpoints.pod_trials import settled
from tuner.endpoints.proof import BASELINE_FIELDS, ORDERING_FIELDS, ran_with
from tuner.endpoints.revisions import with_known_pins
from tuner.endpoints.rollout import current_deployment
from tuner.endpoints.setting_changes import setting_changes, shown_spec
from tuner.schemas.cron import next_firing
from tuner.schemas.report import View
from tuner.schemas.run_state import ENDPOINT_SPEC, PINNED_MODELS
from tuner.schemas.spec import ObjectiveName, Policy, TuneSpec

_WINNERS: dict[Policy, str] = {
    "automatic": "A proved winner would go live through a canary.",
    "approval": "A proved winner would wait for `trimtab promote`.",
    "recommend": "A proved winner would only be recommended, and Trimtab would serve nothing.",
}


class DryRun(View):
    name: str
    endpoint: Literal["created", "changed", "unchanged"]
    changes: list[SettingChange]
    """From the stored spec. A field that is left out goes back to its default."""
    run: Literal["started", "resumed"]
    unfinished_run: str | None
    """The run that would be resumed, or else cancelled."""
    model: str
    revision: str
    objective: ObjectiveName
    effects: list[str]
    """What would happen to what serves, in sentences."""
    next_run_at: float | None
    """Unix time."""
    spec: TuneSpec


def dry_run(
    db: Database, settings: Settings, spec: TuneSpec, caller: submission.Caller, *, replace: bool
) -> DryRun:
    """The uploads that the spec names need not exist."""
    spec = settled(spec, settings)
    submission.check_urls(spec, settings)
    models = submission.check(spec, settings, trusted=caller.trusted)
    with db.read() as session:
        endpoint = session.get(Endpoint, spec.name)
        if endpoint:
            submission.require_to_stay_in_pods(ENDPOINT_SPEC.readable(endpoint), spec)
        reads_metrics = bool(spec.prometheus and not spec.traffic)
        if endpoint and reads_metrics:  # Until then it keeps the traffic that it has.
            spec = spec.model_copy(update={"traffic": ENDPOINT_SPEC.readable(endpoint).traffic})
        changes = setting_changes(ENDPOINT_SPEC.readable(endpoint), spec) if endpoint else []
        run = session.scalar(select(Run).where(Run.endpoint == spec.name, Run.phase.not_in(ENDED)))
        resumes = run is not None and submission.is_same_request(run, spec)
        if run and resumes:
            models = PINNED_MODELS.of(run)
        elif run:
            submission.require_to_give_way(run, replace)
        effects = list(_effects(session, spec, current_deployment(session, spec.name)))
        if reads_metrics and not resumes:
            effects.insert(
                0, "The traffic would be read afresh from the Prometheus, which was not asked now."
            )
        model = with_known_pins(session, spec.name, models).model
        return DryRun(
            name=spec.name,
            endpoint="created" if endpoint is None else "changed" if changes else "unchanged",
            changes=changes,
            run="resumed" if resumes else "started",
            unfinished_run=run.id if run else None,
            model=model.label,
            revision=model.revision,
            objective=spec.goal,
            effects=effects,
            next_run_at=next_firing(spec.schedule, spec.time_zone, time.time()),
            spec=shown_spec(spec),
        )


def _effects(session: Session, spec: TuneSpec, serving: Deployment | None) -> Iterator[str]:
    if not (spec.traffic or spec.prometheus):
        yield "No traffic is given, so the run would assume chat."
    yield _WINNERS[spec.policy]
    if spec.policy == "recommend":
        return
    if serving is None:
        yield "Nothing serves yet, so stock would be served if no winner goes live."
        return
    earlier = ran_with(session, serving)
    fields = [name for name in ORDERING_FIELDS if getattr(spec, name) != getattr(earlier, name)]
    if spec.baseline is None:  # That says nothing against the earlier one.
        fields = [name for name in fields if name not in BASELINE_FIELDS]
    if fields:
        yield f"Even without a winner it may replace what serves, which has another {' and '.join(fields)}."
    else:
        yield "Without a winner, what serves would stay."
