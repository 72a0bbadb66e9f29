"""One trial: launch, race the leader on the same replay, and only after a win measure in full and gate."""

import asyncio
import time

from sqlalchemy import update

from profiler.replay.fillers import OutOfTextError
from search_space.candidate import Candidate
from search_space.errors import SetupError
from store.tables import Trial
from tuner.gates import fidelity
from tuner.job import Job, add_event
from tuner.records import TrialResult, document
from tuner.report import TrialStatus
from tuner.rig import EngineError, Stand

_LEAST_LEAD = 1.02
_BORROWED_FROM_CONFIRMATION = 0.15


async def trial(job: Job) -> None:
    number, began = int(job.lease.subject), time.monotonic()
    candidate = job.state.trial(number).candidate
    reserved_s = (1 - _BORROWED_FROM_CONFIRMATION) * job.baseline.schedule.confirm_s
    try:
        async with asyncio.timeout(job.left_s() - reserved_s):
            result = await _measure(job, f"Trial {number}", candidate)
    except TimeoutError:
        result = TrialResult(status="stopped_early", reason="the time for searching ran out")
    except (EngineError, SetupError, OutOfTextError) as error:
        result = TrialResult(status="crashed", reason=str(error))
    record(job, result.model_copy(update={"duration_s": time.monotonic() - began}))


def record(job: Job, result: TrialResult) -> None:
    number = int(job.lease.subject)
    knobs = ", ".join(f"{name}={value}" for name, value in job.state.trial(number).candidate.knobs.items())
    with job.finish() as (session, run):
        ours = update(Trial).filter_by(run_id=run.id, number=number)
        session.execute(ours.values(result=document(result), finished_at=time.time()))
        add_event(session, run, f"Trial {number} ({knobs or 'stock'}): {result.reason}")


async def _measure(job: Job, label: str, candidate: Candidate) -> TrialResult:
    goal, window_s, slo = job.goal, job.baseline.schedule.search_window_s, job.baseline.protocol.slo
    leading = leader.result if (leader := job.state.leader()) else None
    leader_reading = (leading and leading.reading) or job.baseline.reading
    leader_score = (leading and leading.score) or 1.0
    rival = goal.hardest(leader_reading)

    async def work(stand: Stand) -> TrialResult:
        first = await goal.play(stand, rival.asked_load, window_s, rival.seed)
        lead = goal.merit(first) / goal.merit(rival)
        first_to_meet_slo = leader_reading.speed is None and first.pressure(slo) <= 1
        if lead < _LEAST_LEAD and not first_to_meet_slo:
            reason = f"stopped early, at an estimated {lead:.2f} times the leader on the same replay"
            if first.first_error:
                reason += f"; {first.failed} requests failed: {first.first_error}"
            # At the leader's edge a miss shows no more than that it is slower.
            unmet = first.pressure(slo) if leader_reading.speed is None or first.load is None else None
            return TrialResult(
                status="stopped_early", reason=reason, score=leader_score * lead, pressure=unmet
            )
        reading = await goal.complete(stand, first, window_s)
        stand.say("checking fidelity")
        gate = await fidelity.check(stand.client, job.reference(), job.limits, whole=False)
        status: TrialStatus
        if gate.verdict != "passed":
            status, reason = "gate_failed", f"the fidelity gate's verdict is {gate.verdict}: {gate.summary}"
        elif reading.speed is None:
            status, reason = "slo_unmet", "it met the SLO at no load that was tried"
        else:
            status, reason = (
                "passed",
                f"ahead, at an estimated {lead:.2f} times the leader on the same replay",
            )
        pressure = min(sample.pressure(slo) for sample in reading.samples)
        return TrialResult(
            status=status,
            reason=reason,
            score=leader_score * lead,
            pressure=pressure,
            reading=reading,
            gate=gate,
        )

    command = job.rig.command(candidate)
    measured = await job.rig.run(label, candidate, job.scripts()[0], work)
    return measured.value.model_copy(update={"command": command, "noisy": measured.noisy})
