"""Asking the supervisor for the winner, and waiting until the gateway serves it."""

import asyncio
import time

from sqlalchemy import select

from deployer.routing import is_routed
from search_space.errors import SetupError
from store.tables import Deployment
from tuner.job import Job, add_event
from tuner.records import document


async def deploy(job: Job) -> None:
    deployment_id = _request(job)
    job.say("waiting for the supervisor and the gateway to serve it")
    while not is_routed(job.lease.db, deployment_id):
        with job.lease.db.read() as session:
            deployment = session.get_one(Deployment, deployment_id)
        if deployment.state not in ("starting", "live"):
            raise SetupError(f"the winner could not be served: {deployment.error or deployment.state}")
        await asyncio.sleep(0.25)
    with job.finish() as (session, run):
        run.phase, run.activity, run.finished_at = "finished", "", time.time()
        add_event(session, run, f"The endpoint {run.endpoint} is live.")


def _request(job: Job) -> str:
    state = job.state
    promoted = state.verdict and state.verdict.outcome == "promoted" and state.confirmation
    recipe = document(
        job.rig.recipe(state.trial(promoted.finalist).candidate if promoted else job.setup.incumbent)
    )
    with job.write() as (session, run):
        wanted = select(Deployment).where(
            Deployment.endpoint == run.endpoint, Deployment.state.in_(["starting", "live"])
        )
        latest = session.scalars(wanted.order_by(Deployment.created_at.desc())).first()
        if latest is None or latest.recipe != recipe:
            latest = Deployment(
                endpoint=run.endpoint, run_id=run.id, machine=job.setup.target.device.machine, recipe=recipe
            )
            session.add(latest)
            session.flush()
        return latest.id
