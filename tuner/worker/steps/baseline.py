"""Measuring the incumbent, recording stock's outputs, and planning the rest of the budget."""

import re
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from sqlalchemy.orm import Session

from profiler.demand import Copying, Demand
from profiler.diagnosis import diagnose
from profiler.replay.workload import Workload
from profiler.sample import OUTRAN_THE_CLIENT, Sample
from profiler.slo import Slo, format_seconds
from profiler.traffic.profile import Profile
from profiler.unloaded import probe
from search_space.engines import get_engine
from store.blobs import keep_blobs, put_blob
from store.tables import Run
from tuner.endpoints.run_events import add_event
from tuner.endpoints.workloads import load_workload, profile_of
from tuner.gates import fidelity, prompt_parts
from tuner.gates.evidence import STOCK, set_aside
from tuner.gates.exam import Reference
from tuner.gates.limits import Limits
from tuner.gates.prompts import gate_prompts
from tuner.gates.scoring import GreedyAnswer
from tuner.measure import budget
from tuner.measure.launcher import EngineLauncher
from tuner.measure.objectives import OBJECTIVES, Objective
from tuner.measure.protocol import protocol_for, with_measured_edge, with_predicted_edge
from tuner.measure.running_engine import RunningEngine
from tuner.measure.windows import untimed_s
from tuner.schemas.report import GateResult
from tuner.schemas.run_state import (
    BASELINE,
    SETUP,
    SLOW_LAUNCH_S,
    VERDICT,
    Baseline,
    Measurement,
    Setup,
    Verdict,
)
from tuner.search.warm_start import recall
from tuner.worker.drafting import DraftingResult, DraftingWork
from tuner.worker.exams import Examiner
from tuner.worker.forecast import BudgetError, Forecast
from tuner.worker.job import DATABASE_PATIENCE_S, JobContext
from tuner.worker.mended_replay import replay_mended

_ROUGH_TOKEN = re.compile(r"[A-Za-z]+|\S")
_FIDELITY_IN_REQUESTS = 4
"""A guess for the forecast, until the gate has been timed."""


@dataclass(frozen=True)
class Outputs:
    """Stock's answers to the gates, and what drafters learn. They hold users' text, and become blobs."""

    fidelity: list[GreedyAnswer]
    exam: Reference | None
    drafting: DraftingResult = field(default_factory=DraftingResult)


async def baseline(job: JobContext) -> None:
    try:
        async with job.clock.limited(job.clock.until_cut_off_s()):
            found, outputs = await measure(job, job.setup, job.launcher)
    except TimeoutError:
        reason = (
            "The budget ran out before the incumbent was measured. `--budget auto` sets one that will do."
        )
        _refuse(job, reason, [])
        return
    except BudgetError as error:
        _refuse(job, str(error), error.findings)
        return
    with job.finish() as (session, run):
        SETUP.set(run, job.setup.calibrated(found.kv_tokens))
        BASELINE.set(run, with_outputs(session, run, found, outputs))
        for message in _findings(job, found):
            add_event(session, run, message)


def _refuse(job: JobContext, reason: str, findings: list[str]) -> None:
    with job.finish() as (session, run):
        SETUP.set(run, job.setup.model_copy(update={"notes": (*job.setup.notes, *findings)}))
        VERDICT.set(run, Verdict(outcome="inconclusive", reason=reason))
        add_event(session, run, reason)


def with_outputs(session: Session, run: Run, found: Baseline, outputs: Outputs) -> Baseline:
    stored = {
        "reference_blob": put_blob(session, fidelity.REFERENCE.dump_json(outputs.fidelity)),
        "exam_blob": outputs.exam and put_blob(session, outputs.exam.model_dump_json().encode()),
        "noise_floor": set_aside(session, run.id, STOCK, found.noise_floor),
        "drafting": outputs.drafting.put(session),
    }
    found = found.model_copy(update=stored)
    keep_blobs(session, found.blobs, run.endpoint, run.id)
    return found


async def measure(
    job: JobContext, setup: Setup, launcher: EngineLauncher, slo: Slo | None = None
) -> tuple[Baseline, Outputs]:
    """`slo` is given where it has been fixed on other hardware."""
    return await _Measuring(job, setup, launcher, slo).run()


class _Measuring:
    """One launch of stock serves the probe, the gates' answers and, if it is the incumbent, its capacity."""

    goal: Objective
    unloaded: Sample
    costs: budget.Costs
    outputs: Outputs
    noise_floor: GateResult
    kv_tokens: int | None
    reading: Measurement
    fates: dict[str, prompt_parts.Fate]
    notes: list[str]

    def __init__(self, job: JobContext, setup: Setup, launcher: EngineLauncher, slo: Slo | None) -> None:
        self._job, self._setup, self._launcher, self._slo = job, setup, launcher, slo
        self._whole_workload = load_workload(job.lease.db, job.spec, setup.target.context)
        search, held_out = self._whole_workload.split(job.seed)
        halves = search.without(setup.calibrated_on), held_out.without(setup.calibrated_on)
        self._workload, self._drafting = halves[0], DraftingWork(job, setup, launcher, halves)
        self._profile = profile_of(job.lease.db, job.spec)
        self._is_stock = setup.incumbent == setup.stock.candidate

    async def run(self) -> tuple[Baseline, Outputs]:
        job, launcher = self._job, self._launcher
        last = await launcher.run("Stock", self._setup.stock.candidate, self._workload, self._on_stock)
        workload = self._workload
        if not self._is_stock:
            last = await launcher.run("Incumbent", self._setup.incumbent, workload, self._on_incumbent)
        mended = None
        if job.spec.replay_mended:
            mended = await replay_mended(job, launcher, self.goal, workload, self.reading)
        setup, protocol = self._setup, with_measured_edge(self.goal.protocol, self.reading)
        costs = replace(
            self.costs,
            launch_s=statistics.median(launcher.launches_s),
            overhead_s=statistics.median(launcher.overheads_s),
        )
        with job.write() as (_, run):
            job.clock.plan(run, budget.needed_s(job.spec, protocol, costs, budget.planned_trials(job.spec)))
        diagnosis = diagnose(self.goal.hardest(self.reading))
        remedies = get_engine(setup.incumbent.engine).remedies.get(diagnosis.bottleneck, ())
        demand = demand_of(self._profile, workload, self.unloaded, self.outputs.fidelity, protocol.slo)
        drafting = self._drafting.result(self.goal, demand, self.reading, in_turns=costs.in_turns)
        job.lease.db.wait_until_up(DATABASE_PATIENCE_S)
        with job.lease.db.read() as session:
            memories = recall(session, job.spec, setup, demand)
        found = Baseline(
            demand=demand,
            memories=memories,
            protocol=protocol,
            unloaded=self.unloaded,
            reading=self.reading,
            noisy=last.noisy,
            mended_replay=mended,
            noise_floor=self.noise_floor,
            kv_tokens=self.kv_tokens,
            seed=job.seed,
            notes=[*self.notes, *drafting.notes],
            diagnosis=diagnosis.model_copy(
                update={"knobs": tuple(k for k in remedies if k not in setup.held)}
            ),
            schedule=budget.make_schedule(job.spec, protocol, costs, job.clock.left_s()),
        )
        return found, replace(self.outputs, drafting=drafting)

    async def _on_stock(self, running: RunningEngine) -> None:
        job, workload = self._job, self._workload
        self.unloaded, self.kv_tokens = await probe(running.play, job.seed), running.kv_tokens
        setup = self._setup.calibrated(running.kv_tokens)
        protocol = protocol_for(job.spec, workload, self.unloaded, self._slo)
        if job.spec.goal != "latency":
            demand = demand_of(self._profile, workload, self.unloaded, [], protocol.slo)
            protocol = with_predicted_edge(protocol, setup, demand, self.unloaded)
        self.goal = OBJECTIVES[job.spec.goal](setup, protocol)
        examiner = Examiner(job, setup, self._whole_workload, budget.search_window_s(job.spec, protocol))
        self.fates = await prompt_parts.fates(running.client, examiner.exam.probed_parts)
        self.notes = prompt_parts.notes(self.fates, examiner.exam.parts)
        self._workload = await self._drafting.set_aside(running, self.goal)
        await self._forecast(running, examiner)
        # The gates' prompts come from the same sessions, and would leave them in the caches.
        if self._is_stock:
            await self._on_incumbent(running)
        await self._record_outputs(running, examiner)
        await self._drafting.ask_stock(running, self.goal)

    async def _forecast(self, running: RunningEngine, examiner: Examiner) -> None:
        job, protocol = self._job, self.goal.protocol
        with job.twin() as twin:
            has_twin = twin is not None
        self.costs = budget.Costs(
            launch_s=running.launch_s,
            overhead_s=untimed_s(protocol),
            fidelity_s=_FIDELITY_IN_REQUESTS * protocol.unloaded_s,
            arms=2 if self._is_stock else 3,
            in_turns=await self._launcher.can_take_turns([self._setup.incumbent] * 2),
            gates_s=sum(examiner.estimate_s(self.unloaded, self.fates)),
            groups=job.groups(),
            has_twin=has_twin,
        )
        forecast = Forecast(
            job.spec,
            self.goal,
            self._workload,
            self.costs,
            job.clock.spent_s(),
            running.salt_field is not None,
        )
        with job.write() as (session, run):
            job.clock.plan(run, forecast.total_s(budget.planned_trials(job.spec)) - forecast.spent_s)
            for message in forecast.findings():
                add_event(session, run, message)
            if not job.state.upgrade:
                add_event(session, run, forecast.length())
        forecast.check()

    async def _on_incumbent(self, running: RunningEngine) -> None:
        goal, job = self.goal, self._job
        window_s = budget.search_window_s(job.spec, goal.protocol)
        self._launcher.overheads_s.clear()
        first = await goal.play(running, goal.first_load(), window_s, job.seed)
        self.reading = await goal.with_overload(
            running, await goal.complete(running, first, window_s), window_s
        )

    async def _record_outputs(self, running: RunningEngine, examiner: Examiner) -> None:
        job, client, limits = self._job, running.client, Limits.of(self._job.spec)
        running.say("recording the reference outputs")
        answers = await fidelity.ask(client, gate_prompts(self._workload, job.seed), running.cache_tokens)
        running.say("comparing stock with itself")
        began = time.monotonic()
        self.noise_floor = await fidelity.noise_floor(client, answers, limits, running.cache_tokens)
        fidelity_s = time.monotonic() - began
        stock_s, finalist_s = examiner.estimate_s(
            self.unloaded, self.fates, fidelity.reasoning_tokens(answers)
        )
        if running.launch_s >= SLOW_LAUNCH_S and job.spec.max_trials != 0:
            exam, gates_s = await examiner.record(running, limits.above(self.noise_floor)), finalist_s
        else:
            exam, gates_s = None, 2 * running.launch_s + stock_s + finalist_s
        self.outputs = Outputs(answers, exam)
        self.costs = replace(self.costs, fidelity_s=fidelity_s, gates_s=gates_s)


def demand_of(
    profile: Profile, workload: Workload, unloaded: Sample, reference: list[GreedyAnswer], slo: Slo
) -> Demand:
    def pieces(text: str) -> list[str]:
        return _ROUGH_TOKEN.findall(text)

    copying = Copying.of(
        (
            pieces(" ".join(str(m.get("content") or "") for m in answer.prompt["messages"])),
            pieces(answer.text),
        )
        for answer in reference
        if answer.text
    )
    asked = Demand.of(profile, workload.shaping.shrink).model_copy(update={"copying": copying})
    return asked.as_measured(unloaded, slo, stops_by_itself=workload.is_real_text)


def _findings(job: JobContext, found: Baseline) -> Iterator[str]:
    goal: Objective = OBJECTIVES[job.spec.goal](job.setup, found.protocol)
    schedule, speed = found.schedule, found.reading.speed
    yield from found.notes
    yield f"SLO: {found.protocol.slo}."
    if speed:
        yield f"Incumbent: {goal.figure} {goal.value(speed):.3g} {goal.unit}."
    else:
        yield "The incumbent met the SLO at no load that was tried."
    if any(sample.outran_the_client for sample in found.reading.samples):
        yield OUTRAN_THE_CLIENT
    yield str(found.diagnosis)
    if job.state.upgrade:
        left = format_seconds(max(0.0, job.clock.left_s() - schedule.gates_s))
        yield f"The two builds now play pairs until the answer is clear. There is time for {left} of them."
        return
    if hints := sum(len(memory.trials) for memory in found.memories):
        yield f"The search starts from {hints} trials of earlier runs. They are only hints."
    search_s = max(0.0, job.clock.left_s() - schedule.confirm_s - schedule.gates_s)
    provable = budget.provable_gain(goal, goal.aim(found.reading.samples), schedule)
    yield (
        f"Candidates are compared {'side by side' if schedule.in_turns else 'in alternating launches'}. "
        f"{format_seconds(search_s)} is left for the search, "
        f"and {format_seconds(schedule.confirm_s)} is set aside for the confirmation. By an estimate, "
        f"that cannot prove a gain of less than {provable:.2f} times."
    )
