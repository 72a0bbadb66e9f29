"""The finalist against the incumbent, saved round by round so that a restart repeats none."""

from profiler.replay.fillers import OutOfTextError
from search_space.candidate import Candidate
from store.home import disk_problem
from tuner.budget import next_window_s
from tuner.confirmation import Contest
from tuner.gates import fidelity
from tuner.gates.evidence import FINALIST, set_aside
from tuner.job import Job, add_event
from tuner.records import Arm, Confirmation, Round, document
from tuner.rig import EngineError, Stand


async def confirm(job: Job) -> None:
    assert job.state.confirmation is not None
    state: Confirmation = job.state.confirmation
    setup, schedule, reference = job.setup, job.schedule, job.reference()
    arms: dict[Arm, Candidate] = {"incumbent": setup.incumbent}
    if finalist := job.state.finalist():
        arms["finalist"] = finalist.candidate
    if setup.stock.candidate != setup.incumbent:
        arms["stock"] = setup.stock.candidate

    def may_repeat() -> bool:
        rounds_left = 1 - len(state.rounds) / state.pairs
        return job.until_cut_off_s() > 0.9 * rounds_left * schedule.confirm_s

    async def gate_once(arm: Arm, stand: Stand) -> None:
        nonlocal state
        if arm == "finalist" and state.gate is None:
            stand.say("checking fidelity on all prompts")
            gate = await fidelity.check(stand.client, reference, job.limits, whole=True)
            with job.write() as (session, run):
                state = state.model_copy(update={"gate": set_aside(session, run.id, FINALIST, gate)})

    contest = Contest(
        job.rig,
        job.goal,
        job.scripts()[1],
        arms,
        state.pairs,
        job.baseline.reading.load,
        job.spec.seed,
        may_repeat,
    )
    try:
        async with job.limited(job.until_cut_off_s()):
            while not state.ended:
                window_s = next_window_s(
                    job.spec, job.baseline.protocol, schedule, state.rounds, job.left_s()
                )
                played = await contest.play_round(state.rounds, window_s, gate_once)
                state = state.model_copy(update={"rounds": [*state.rounds, played]})
                with job.write() as (session, run):
                    run.confirmation = document(state)
                    job.lease.forget_deaths(session)
                    add_event(
                        session, run, f"Pair {len(state.rounds)} of {state.pairs}: {_describe(job, played)}."
                    )
    except TimeoutError:
        state = state.model_copy(update={"broken_off": "the budget ran out. Give a larger --budget."})
    except (EngineError, OutOfTextError) as error:
        if disk_problem(job.settings):
            raise
        state = state.model_copy(update={"broken_off": str(error)})
    with job.finish() as (_, run):
        run.confirmation = document(state)


def _describe(job: Job, played: Round) -> str:
    goal = job.goal
    return ", ".join(
        f"{arm} {goal.value(reading.speed):.3g} {goal.unit}" if reading.speed else f"{arm} missed the SLO"
        for arm, reading in played.readings.items()
    )
