"""Creating, changing and deleting endpoints; starting, resuming and cancelling runs."""

import hashlib
import json
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass

from pydantic import ValidationError
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from deployer.deployments import CONFIGURATION
from deployer.gpu_groups import GpuRequest
from deployer.history import AuditEvent, record
from deployer.models import Loading, PinnedModel, pin_model
from deployer.recipe import Models
from search_space.common.errors import BadInputError, ConflictError, NotFoundError
from store.blobs import delete_unused, keep_blobs, read_blob
from store.database import Database, insert_new
from store.jobs import enqueue
from store.settings import Settings
from store.states import ENDED, JobKind, Phase
from store.tables import Blob, BlobUse, Deployment, Endpoint, IdempotencyKey, Run, StoredTraffic, Stretch
from tuner.endpoints.allowances import check_baseline, check_edits, is_allowed_path, is_allowed_url
from tuner.endpoints.conclusion import apply_spec
from tuner.endpoints.ending import cancel_run
from tuner.endpoints.pod_trials import check_pod_options, check_pod_trials, settled
from tuner.endpoints.prometheus import check_prometheus, with_first_traffic
from tuner.endpoints.proof import BASELINE_FIELDS, hardware_of
from tuner.endpoints.revisions import with_known_pins
from tuner.endpoints.rollout import current_deployment, locked_endpoint, locked_run
from tuner.endpoints.setting_changes import setting_changes
from tuner.gates.cases import CASES
from tuner.gates.task import require_enough_cases
from tuner.schemas.cron import next_firing
from tuner.schemas.report import Cause, UpgradeCheck, UpgradeQuestion
from tuner.schemas.run_state import ENDPOINT_SPEC, PINNED_MODELS, RUN_SPEC, UPGRADE
from tuner.schemas.spec import TuneSpec
from tuner.schemas.workers import NEEDS, JobRequirements, PodRequest
from tuner.search.baseline_command import baseline_commands, loading_of, require_named_model

MODEL_FIELDS = ("model", "draft_model", "checkpoints", "adapters")
_ATTEMPTS = 5


@dataclass(frozen=True)
class Caller:
    actor: str
    trusted: bool
    """It has this machine's files anyway, so it may name any path and any flag."""


@dataclass(frozen=True)
class Submission:
    run_id: str
    resumed: bool


def check(spec: TuneSpec, settings: Settings, *, trusted: bool) -> Models:
    """Finds what is wrong with a request without installing anything, and pins its models."""
    commands = list(baseline_commands(spec).values())
    if spec.pods:
        check_edits(spec, spec.tries, spec.space, settings, trusted=trusted)
        return check_pod_trials(spec, commands, settings, trusted=trusted)
    check_baseline(spec, commands, settings, trusted=trusted)
    check_edits(spec, spec.tries, spec.space, settings, trusted=trusted)

    def pin(text: str, adapter: bool = False, loading: Loading | None = None) -> PinnedModel:
        is_allowed = trusted or is_allowed_path(text.strip(), settings)
        return pin_model(text, settings, allow_local=is_allowed, adapter=adapter, loading=loading)

    for command in commands:
        require_named_model(spec, command)
    return Models(
        model=pin(spec.model, loading=loading_of(next(iter(commands), None))),
        draft=pin(spec.draft_model) if spec.draft_model else None,
        checkpoints=tuple(map(pin, spec.checkpoints)),
        adapters={name: pin(adapter, adapter=True) for name, adapter in spec.adapters.items()},
    )


def submit(
    db: Database,
    settings: Settings,
    spec: TuneSpec,
    caller: Caller,
    *,
    replace: bool = False,
    key: str | None = None,
) -> Submission:
    """A `key` that was used for the same request gives that request's run, even if it has ended."""
    spec = settled(spec, settings)
    with db.read() as session:
        if earlier := _run_of_key(session, key, spec):
            return Submission(earlier, resumed=True)
    check_urls(spec, settings)
    models = check(spec, settings, trusted=caller.trusted)
    with_traffic = with_first_traffic(db, settings, spec)
    with db.write() as session:
        create_if_new(session, with_traffic, caller)
        endpoint = locked_endpoint(session, spec.name)
        if earlier := _run_of_key(session, key, spec):
            return Submission(earlier, resumed=True)
        submission = start_or_resume(session, with_traffic, models, caller, replace)
        _set_spec(session, endpoint, with_traffic, caller)
        _use_key(session, key, spec, submission.run_id)
        return submission


def create_if_new(session: Session, spec: TuneSpec, caller: Caller) -> None:
    if insert_new(session, Endpoint, name=spec.name, spec=ENDPOINT_SPEC.dump(spec)):
        record(session, spec.name, AuditEvent(action="created", actor=caller.actor))
        keep_blobs(session, _uploads(session, spec), spec.name, None)


def tune_again(
    db: Database,
    settings: Settings,
    name: str,
    caller: Caller,
    *,
    replace: bool = False,
    key: str | None = None,
    for_this_run: Callable[[TuneSpec], AbstractContextManager[TuneSpec]] = nullcontext,
) -> Submission:
    """A run by the stored spec, which it never writes.

    Pinning the models takes too long for a transaction, so it starts over if the spec changes meanwhile.
    """
    for _ in range(_ATTEMPTS):
        with db.read() as session:
            if (endpoint := session.get(Endpoint, name)) is None:
                raise NotFoundError(f"There is no endpoint {name!r}.")
            spec = ENDPOINT_SPEC.of(endpoint)
            if earlier := _run_of_key(session, key, spec):
                return Submission(earlier, resumed=True)
        models = check(spec, settings, trusted=True)  # What it names was allowed when it was stored.
        with for_this_run(with_first_traffic(db, settings, spec)) as run_spec, db.write() as session:
            if locked_endpoint(session, name).spec != endpoint.spec:
                continue
            if earlier := _run_of_key(session, key, spec):
                return Submission(earlier, resumed=True)
            submission = start_or_resume(session, run_spec, models, caller, replace)
            _use_key(session, key, spec, submission.run_id)
            return submission
    raise ConflictError(f"{name} keeps being changed; try again")


def patched(endpoint: Endpoint, changes: dict[str, object]) -> TuneSpec:
    """A new baseline brings its own file of settings, and its own model if it names one."""
    baseline = ENDPOINT_SPEC.readable(endpoint).baseline
    if changes.get("manifest") or changes.get("baseline", baseline) != baseline:
        changes = dict.fromkeys((*BASELINE_FIELDS, "baseline_secrets", "manifest_path")) | changes
        with suppress(ValidationError):
            return ENDPOINT_SPEC.patched(endpoint, {"model": None} | changes)
    return ENDPOINT_SPEC.patched(endpoint, changes)


def check_change(settings: Settings, old: TuneSpec, new: TuneSpec, caller: Caller) -> None:
    """What was granted is not checked again."""
    check_urls(new, settings)
    check_pod_options(new)
    require_to_stay_in_pods(old, new)
    granted = (*MODEL_FIELDS, *BASELINE_FIELDS, "engine", "context", "pods")
    if any(getattr(old, name) != getattr(new, name) for name in granted):
        check(new, settings, trusted=caller.trusted)
    else:
        tries = [flags for flags in new.tries if flags not in old.tries]
        space = {key: override for key, override in new.space.items() if old.space.get(key) != override}
        check_edits(new, tries, space, settings, trusted=caller.trusted)


def change(db: Database, old: TuneSpec, new: TuneSpec, caller: Caller) -> None:
    """One that has passed `check_change`. It holds from the next run on, but a stricter policy at once."""
    with db.write() as session:
        if ENDPOINT_SPEC.of(endpoint := locked_endpoint(session, old.name)) != old:
            raise ConflictError(f"{old.name} was changed meanwhile; try again")
        _set_spec(session, endpoint, new, caller)


def cancel(db: Database, run_id: str, actor: str) -> None:
    with db.write() as session:
        if (run := locked_run(session, run_id)).phase not in ENDED:
            cancel_run(session, run, actor)


def delete_endpoint(db: Database, name: str) -> None:
    """With its runs, its pushed traffic, and the uploads that no other endpoint uses."""
    with db.write() as session:
        locked_endpoint(session, name)
        session.scalars(
            select(Run.id).where(Run.endpoint == name, Run.phase.not_in(ENDED)).with_for_update()
        ).all()
        digests = session.scalars(select(BlobUse.digest).filter_by(endpoint=name).distinct()).all()
        session.execute(delete(Endpoint).filter_by(name=name))
        session.execute(delete(Stretch).filter_by(name=name))
        delete_unused(session, Blob.digest.in_(digests))
    db.scrub()


def unfinished_run(session: Session, endpoint: str) -> Run | None:
    """With its row locked."""
    unfinished = select(Run).where(Run.endpoint == endpoint, Run.phase.not_in(ENDED))
    return session.scalars(unfinished.with_for_update(key_share=True)).first()


def start_or_resume(
    session: Session,
    spec: TuneSpec,
    models: Models,
    caller: Caller,
    replace: bool,
    question: UpgradeQuestion | None = None,
) -> Submission:
    """With a `question`, the run is an upgrade check. The endpoint's row must be locked."""
    if run := unfinished_run(session, spec.name):
        if is_same_request(run, spec, question):
            return Submission(run.id, resumed=True)
        require_to_give_way(run, replace)
        cancel_run(session, run, caller.actor)
    return Submission(new_run(session, spec, models, "request", question).id, resumed=False)


def is_same_request(run: Run, spec: TuneSpec, question: UpgradeQuestion | None = None) -> bool:
    check = UPGRADE.get(run)
    asks_the_same = check.asks(question) if check and question else check is question
    try:
        # The schedule is nothing to a run, and `tune` gives another one with `--serve` than without.
        return asks_the_same and RUN_SPEC.patched(run, {"schedule": spec.schedule}) == spec
    except ValidationError:  # A spec that no longer validates is another spec.
        return False


def require_to_give_way(run: Run, replace: bool) -> None:
    """A run that Trimtab started gives way to a person's, unless its winner is going live."""
    if not replace and (run.cause == "request" or run.phase == Phase.DEPLOY):
        doing = "checked for an upgrade" if run.upgrade else "tuned with other settings"
        raise ConflictError(f"{run.endpoint} is being {doing}; cancel run {run.id} first")


def new_run(
    session: Session, spec: TuneSpec, models: Models, cause: Cause, question: UpgradeQuestion | None = None
) -> Run:
    serving, models = current_deployment(session, spec.name), with_known_pins(session, spec.name, models)
    needs = JobRequirements(
        hardware=spec.hardware or (hardware_of(session, serving) if serving else None),
        builds=dict.fromkeys([*spec.engines, question.to] if question else spec.engines),
        occupancy=CONFIGURATION.readable(serving).occupancy if serving else 0.0,
        priced=spec.goal == "cost",
        gpus=_gpus_at_first(spec, serving),
        paths=tuple(dict.fromkeys(model.location for model in models.all if model.is_local)),
    )
    if spec.pods and spec.origin:
        needs = JobRequirements(priced=needs.priced, pods=PodRequest(namespace=spec.origin.namespace))
    traffic = session.get(StoredTraffic, spec.traffic) if spec.traffic else None
    run = Run(
        endpoint=spec.name,
        spec=RUN_SPEC.dump(spec),
        pinned_model=PINNED_MODELS.dump(models),
        needs=NEEDS.dump(needs),
        cause=cause,
        profile=traffic.profile if traffic else None,
    )
    if question:
        UPGRADE.set(run, UpgradeCheck(to=question.to, max_slowdown=question.max_slowdown))
    session.add(run)
    session.flush()
    keep_blobs(session, _uploads(session, spec), spec.name, run.id)
    enqueue(session, run.id, JobKind.ADVANCE)
    return run


def _gpus_at_first(spec: TuneSpec, serving: Deployment | None) -> GpuRequest | None:
    """As far as it is known before the run is prepared."""
    served_with = CONFIGURATION.readable(serving).gpu_request if serving and not spec.hardware else None
    count = spec.gpu_count or (served_with.count if served_with and not spec.gpus else None)
    return GpuRequest(count=count or 1, names=spec.gpus) if count or spec.gpus else None


def require_to_stay_in_pods(old: TuneSpec, new: TuneSpec) -> None:
    """Its results were granted for the team's pod, and must not come to be launched on a worker."""
    if old.pods and not new.pods:
        raise BadInputError(f"{new.name} has its trials as pods; to measure on a worker, use another name")


def _set_spec(session: Session, endpoint: Endpoint, spec: TuneSpec, caller: Caller) -> None:
    old = ENDPOINT_SPEC.readable(endpoint)
    require_to_stay_in_pods(old, spec)
    if changed := ENDPOINT_SPEC.differences(endpoint, spec):
        event = AuditEvent(
            action="changed",
            actor=caller.actor,
            reason=", ".join(changed),
            settings=setting_changes(old, spec),
        )
        record(session, spec.name, event)
    if endpoint.next_run_at is None or {"schedule", "time_zone"} & set(changed):
        endpoint.next_run_at = next_firing(spec.schedule, spec.time_zone, time.time())
    ENDPOINT_SPEC.set(endpoint, spec)
    if run := unfinished_run(session, spec.name):
        apply_spec(session, run, spec, caller.actor)
    session.execute(delete(BlobUse).filter_by(endpoint=spec.name, run_id=None))
    keep_blobs(session, _uploads(session, spec), spec.name, None)


def _uploads(session: Session, spec: TuneSpec) -> list[str]:
    digests, cases = [], []
    if spec.traffic:
        if (traffic := session.get(StoredTraffic, spec.traffic)) is None:
            raise BadInputError(
                f"no traffic has the id {spec.traffic[:80]!r}; upload it to /api/v1/traffic first"
            )
        digests.append(traffic.blob)
    if spec.text:
        if session.get(Blob, spec.text) is None:
            raise BadInputError(f"no text has the id {spec.text[:80]!r}; upload it to /api/v1/texts first")
        digests.append(spec.text)
    if spec.evaluation:
        try:
            cases = CASES.validate_json(read_blob(session, spec.evaluation))
        except (LookupError, ValidationError):
            raise BadInputError(
                f"no evaluation set has the id {spec.evaluation[:80]!r}; upload it to /api/v1/evaluations"
            ) from None
        digests.append(spec.evaluation)
    require_enough_cases(spec, len(cases))
    return digests


def check_urls(spec: TuneSpec, settings: Settings) -> None:
    for field, urls in (("webhooks", spec.webhooks), ("fallback_url", filter(None, [spec.fallback_url]))):
        if not all(is_allowed_url(url, settings) for url in urls):
            raise BadInputError(f"{field}: the URL is not under one of the service's TRIMTAB_ALLOWED_URLS")
    check_prometheus(spec, settings)
    if spec.webhooks and not settings.webhook_secret:
        raise BadInputError("webhooks: the service has no TRIMTAB_WEBHOOK_SECRET to sign them with")


def _run_of_key(session: Session, key: str | None, spec: TuneSpec) -> str | None:
    if not key or (used := session.get(IdempotencyKey, key)) is None:
        return None
    # A spec gains fields with new versions, and so does not keep its fingerprint over an upgrade.
    is_runs_spec = RUN_SPEC.of(session.get_one(Run, used.run_id)) == spec
    if used.fingerprint != _fingerprint(spec) and not is_runs_spec:
        raise BadInputError("this Idempotency-Key was used for another request")
    return used.run_id


def _use_key(session: Session, key: str | None, spec: TuneSpec, run_id: str) -> None:
    if key and not insert_new(
        session, IdempotencyKey, key=key, fingerprint=_fingerprint(spec), run_id=run_id
    ):
        raise ConflictError("another request has just used this Idempotency-Key")


def _fingerprint(spec: TuneSpec) -> str:
    return hashlib.sha256(json.dumps(RUN_SPEC.dump(spec), sort_keys=True).encode()).hexdigest()
