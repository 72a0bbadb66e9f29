"""What a corpus is worth on llama-server, against the amount of traffic that it was built from.

    drafts.py counts TRAFFIC...   counts drafts offline, and holds the counts against the server's own
    drafts.py timed TRAFFIC...    times the same drafters side by side; it needs a quiet machine
    drafts.py run TRAFFIC...      makes a whole run, which may use a corpus; it needs a quiet machine too

Corpora are built from the search's half, from stock's answers to the first turns of its sessions and from
the recorded ones. Everything is measured on the other half.
"""

import argparse
import asyncio
import json
import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from real_engine import candidate, real_launcher, tell

from deployer.drafter_text import Corpus, DrafterText
from profiler.demand import Demand
from profiler.prediction import Predictor
from profiler.replay.workload import Shaping, Workload, shape_workload
from profiler.traffic.grouping import to_workload
from profiler.traffic.profile import profile_traffic
from profiler.traffic.reading import read_traffic
from profiler.traffic.table import Traffic
from search_space.candidate import Candidate
from search_space.drafting.counting import DraftCount, Exchange, Memory, count_drafts
from search_space.engines import get_engine
from search_space.engines.base import Target
from store.settings import Settings
from tests.support.homes import OwnHome
from tuner.drafters import answers
from tuner.drafters.answers import KnownAnswer
from tuner.drafters.sessions import Division, Fingerprints, first_questions
from tuner.measure.launcher import EngineLauncher, SideBySide
from tuner.measure.promptness import promptness
from tuner.measure.running_engine import RunningEngine

ENGINE = get_engine("llama-server")
SHARES = (0.125, 0.25, 0.5, 1.0)
CONTEXT, LONG_S = 2048, 7200.0
# One slot, since each has a cache of its own and the count knows of one.
ALONE = {"slots": 1, "flash_attention": "off"}


def as_asked(traffic: Traffic, options: argparse.Namespace) -> Workload:
    """The first turns of each session, with the sampling and the longest answer that were asked for."""
    workload, settings = shape_workload(to_workload(traffic), Shaping()), {"max_tokens": options.max_tokens}
    if options.temperature is not None:
        settings["temperature"] = options.temperature
    sessions = [s for s in workload.sessions if s.turns[0].body.get("tools") or not options.tools]
    edited = (
        replace(s, turns=tuple(replace(turn, body=turn.body | settings) for turn in s.turns[:3]))
        for s in sessions
    )
    return replace(workload, sessions=tuple(edited))


class Bench:
    def __init__(self, options: argparse.Namespace, launcher: EngineLauncher, target: Target) -> None:
        self.options, self.launcher, self.target = options, launcher, target
        traffic = read_traffic(options.traffic)
        self.demand = Demand.of(profile_traffic(traffic))
        search, self.held_out = as_asked(traffic, options).split(options.seed)
        self.division = Division(
            replace(search, sessions=()), self.held_out, search.sessions, frozenset(), Fingerprints()
        )
        self.corpora: dict[str, Corpus] = {}
        self.sizes: dict[str, int] = {}
        # A count needs no speed, and on a busy machine several threads wait for each other.
        self.threads = {"threads": 1} if options.what == "counts" else {}
        launcher.site = replace(launcher.site, drafter_text=DrafterText(self.corpora.get))

    async def ask(self, running: RunningEngine, questions: Sequence, streams: int) -> list[KnownAnswer]:
        return await answers.ask(
            running.client,
            questions,
            dict(ENGINE.token_fields),
            most_tokens=self.options.max_tokens,
            streams=streams,
            limit_s=LONG_S,
        )

    async def prepare(self) -> list[Exchange]:
        """Builds the corpora, and returns stock's answers on the held-out sessions."""

        async def work(stock: RunningEngine) -> tuple[list[KnownAnswer], list[KnownAnswer]]:
            asked = await self.ask(stock, list(self.division.questions()), 8)
            recorded = await answers.tokenize(stock.client, self.division.recorded_answers())
            return [*asked, *recorded], await self.ask(stock, self.questions, 8)

        tell("Stock answers both halves")
        batched = candidate(slots=8, kv_unified=False, flash_attention="off", **self.threads)
        known, held_out = (await self.launcher.run("Stock", batched, self.held_out, work)).value
        for share in SHARES:
            sessions = {s.id for s in self.division.spare[: round(share * len(self.division.spare))]}
            corpus = answers.corpus_of([answer for answer in known if answer.session in sessions])
            self.corpora[corpus.id], self.sizes[corpus.id] = corpus, len(corpus.requests)
        return [answer.exchange for answer in held_out]

    @property
    def questions(self) -> list:
        return list(first_questions(self.held_out.sessions))[: self.options.requests]

    def count(self, drafter: Candidate, exchanges: Sequence[Exchange]) -> DraftCount:
        values = ENGINE.space(self.target).complete(drafter.knobs)
        memory = Memory(ngram_cache=self.corpora.get(values["corpus"], Corpus()).ngram_cache)
        return count_drafts(ENGINE.lookup(values, memory), exchanges)

    def estimate(self, drafter: Candidate, count: DraftCount) -> float:
        """Of decoding alone, over no drafter, by the roofline."""
        predictor = Predictor(self.target, self.demand)
        traits = replace(ENGINE.traits(drafter, self.target), counted=count)
        return predictor.stream_s(ENGINE.traits(candidate(**ALONE), self.target)) / predictor.stream_s(traits)

    def drafters(self, exchanges: Sequence[Exchange]) -> dict[str, Candidate]:
        """The best of each kind by its estimate, and then ngram-cache with each corpus."""

        def best(moves: list[dict]) -> Candidate:
            drafters = [candidate(**ALONE, **move) for move in moves]
            return max(drafters, key=lambda drafter: self.estimate(drafter, self.count(drafter, exchanges)))

        cached = [move for move in ENGINE.lookups if "cache" in move["speculation"]]
        found = {"ngram-simple": best([move for move in ENGINE.lookups if move not in cached])}
        found["no corpus"] = best(cached)
        for corpus_id, size in self.sizes.items():
            found[f"{size} answers"] = best([move | {"corpus": corpus_id} for move in cached])
        return found

    async def counts(self) -> list[dict]:
        exchanges, rows = await self.prepare(), []
        drafters = self.drafters(exchanges)
        for name, drafter in drafters.items():
            count = self.count(drafter, exchanges)
            row = {"drafter": name, "knobs": drafter.knobs, "beforehand": count.model_dump()}
            row |= {"tokens_per_step": count.tokens_per_step, "estimated_gain": self.estimate(drafter, count)}
            if name in (*list(drafters)[:2], list(drafters)[-1]):
                tell(f"llama-server drafts with {name}")
                written, row["server"] = await self._served(drafter)
                row["on_its_answers"] = self.count(drafter, written).model_dump()
                row["on_stocks_answers"] = self.count(drafter, exchanges[: len(written)]).model_dump()
            tell(json.dumps(row))
            rows.append(row)
        return rows

    async def _served(self, drafter: Candidate) -> tuple[list[Exchange], dict[str, float]]:
        questions = self.questions[: self.options.served]
        drafter = drafter.with_knobs(drafter.knobs | self.threads)

        async def counters(running: RunningEngine) -> dict[str, float]:
            async with running.client.http.get(running.client.url + ENGINE.metrics_path) as response:
                lines = [line.split() for line in (await response.text()).splitlines()]
            found = {ENGINE.metric_names.get(line[0]): line[1] for line in lines if line}
            return {name: float(found[name]) for name in ("drafted", "accepted")}

        async def work(running: RunningEngine) -> tuple[list[Exchange], dict[str, float]]:
            before = await counters(running)
            written = [answer.exchange for answer in await self.ask(running, questions, 1)]
            return written, {name: value - before[name] for name, value in (await counters(running)).items()}

        return (await self.launcher.run("Drafter", drafter, self.held_out, work)).value

    async def timed(self) -> list[dict]:
        arms = {"no drafter": candidate(**ALONE)} | self.drafters(await self.prepare())

        async def work(side_by_side: SideBySide) -> dict[str, float]:
            played = await side_by_side.each(
                lambda _, running: running.play(lambda planner: planner.single(self.options.requests, 0))
            )
            if side_by_side.noisy:
                tell("Other programs disturbed the replay, so these figures are void")
            return {name: promptness(s) / promptness(played["no drafter"]) for name, s in played.items()}

        tell(f"{len(arms)} engines take turns")
        gains = await self.launcher.run_together("Timed", arms, self.held_out, work)
        return [{"drafter": name, "knobs": arms[name].knobs, "gain": gain} for name, gain in gains.items()]


def whole_run(options: argparse.Namespace) -> dict:
    """The search may use a corpus. Its trials show what that is worth."""
    rows = (
        {"session": session.id} | turn.body
        for session in as_asked(read_traffic(options.traffic), options).sessions
        for turn in session.turns
    )
    with tempfile.TemporaryDirectory() as folder:
        traffic, space = Path(folder, "traffic.jsonl"), Path(folder, "space.json")
        traffic.write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")
        space.write_text(json.dumps({"speculation": {"widen": ["ngram-cache"]}}), encoding="utf-8")
        flags = ["--traffic", traffic, "--space", space, "--objective", "latency", "--context", 2 * CONTEXT]
        flags += ["--budget", options.budget, "--seed", options.seed, "--json"]
        with closing(OwnHome(Path(folder), TRIMTAB_CACHE=Settings().cache)) as home:
            report = home.result(home.start("tune", options.model, *flags))
            tell(home.stderr)
    return {name: report[name] for name in ("outcome", "gain", "flag_changes")}


def chart(rows: Sequence[dict], figure: str) -> str:
    """For docs/benchmarks.md, in Mermaid."""
    line = [row for row in rows if row["drafter"] == "no corpus" or row["drafter"].endswith(" answers")]
    amounts = ["0", *(row["drafter"].split()[0] for row in line[1:])]
    values = ", ".join(f"{row[figure]:.2f}" for row in line)
    axes = f'x-axis "Answers in the corpus" [{", ".join(amounts)}]\n    y-axis "{figure.replace("_", " ")}"'
    return f"```mermaid\nxychart-beta\n    {axes}\n    line [{values}]\n```"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("counts", "timed", "run"))
    parser.add_argument("traffic", type=Path, nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--requests", type=int, default=60, help="held out, for each drafter")
    parser.add_argument("--served", type=int, default=20, help="of those, for the server's own counts")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--temperature", type=float, help="by default as recorded")
    parser.add_argument("--tools", action="store_true", help="only the sessions that offer tools")
    parser.add_argument("--budget", default="20m", help="of the whole run")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.what == "run":
        print(json.dumps(whole_run(options), indent=2))
        return
    with real_launcher(CONTEXT, options.model) as (launcher, target):
        bench = Bench(options, launcher, target)
        rows = asyncio.run(bench.counts() if options.what == "counts" else bench.timed())
    print("\n".join(map(json.dumps, rows)))
    print(chart(rows, "tokens_per_step" if options.what == "counts" else "gain"))


if __name__ == "__main__":
    main()
