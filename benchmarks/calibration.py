"""Whether weights that are calibrated on the traffic beat a plain format on llama-server, and pass the gate.

    calibration.py mixes FOLDER TRAFFIC...   finds which tensors matter, and writes the smallest sound mixes
    calibration.py timed FOLDER TRAFFIC...   times those beside the plain format; it needs a quiet machine

The importance matrix and the ranking of tensors come from the search's half of the sessions. The mixes are
judged and timed on the other half.
"""

import argparse
import asyncio
import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from real_engine import candidate, real_launcher, tell, workload_of

from deployer.installs import ensure_llama_quantize
from deployer.installs.prebuilt import LLAMA_CPP
from deployer.installs.tools import run_tool
from deployer.models.page_cache import drop_from_page_cache
from search_space.engines import get_engine
from search_space.engines.base import Target
from tuner.drafters import answers
from tuner.drafters.sessions import first_questions
from tuner.gates import fidelity
from tuner.gates.limits import Limits
from tuner.gates.prompts import gate_prompts
from tuner.measure.launcher import EngineLauncher, SideBySide
from tuner.measure.promptness import promptness
from tuner.measure.running_engine import RunningEngine
from tuner.schemas.report import GateResult
from tuner.schemas.spec import TuneSpec

TENSORS = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down", "token_embd")
TYPES = ("q4_0", "q5_0")
"""K-quants need rows of a multiple of 256, which of SmolLM2's sizes only 1.7B has."""
LIMITS = Limits.of(TuneSpec(name="any", model="any"))
CONTEXT, ANSWER_TOKENS, LONG_S = 2048, 64, 3600.0


class Bench:
    def __init__(self, options: argparse.Namespace, launcher: EngineLauncher, target: Target) -> None:
        self.options, self.launcher, self.folder = options, launcher, options.folder.resolve()
        self.search, self.held_out = workload_of(*options.traffic).split(options.seed)
        files = launcher.stock.resolve(launcher.settings, tell).files
        self.stock_file, self.plain_file = files.weights("F16", tell), files.weights(options.plain, tell)
        self.quantizer = ensure_llama_quantize(launcher.settings, target.build, tell)
        self.matrix = self.folder / "importance.matrix"

    async def mixes(self) -> None:
        text, on_search, on_held_out = (
            await self.launcher.run("Stock", candidate(), self.search, self._ask_stock)
        ).value
        self._calibrate(text)
        plain, types = self.options.plain, self.options.types
        await self._gate(self.plain_file, on_held_out, f"{plain} without the matrix")
        whole_bytes = (file := self._quantize("tried", {})).stat().st_size
        whole = await self._gate(file, on_search, f"{plain}, on the search's half")
        await self._gate(file, on_held_out, plain)
        costs = {}
        for tensor in self.options.tensors:
            file = self._quantize("tried", {tensor: types[0]})
            added_kl = (await self._gate(file, on_search, f"{tensor} alone")).evidence["mean_kl"]
            costs[tensor] = (added_kl - whole.evidence["mean_kl"]) / (whole_bytes - file.stat().st_size)
        ranked = sorted(costs, key=costs.__getitem__)
        for lighter in types:
            for count in range(1, len(ranked) + 1):
                file = self._quantize("tried", dict.fromkeys(ranked[:count], lighter))
                gate = await self._gate(file, on_held_out, f"{lighter} for {', '.join(ranked[:count])}")
                if gate.verdict != "passed":
                    break
                file.replace(self.folder / f"mix-{lighter}.gguf")
        (self.folder / "tried.gguf").unlink(missing_ok=True)

    async def timed(self) -> None:
        # Where a file's pages lie in memory may change its speed, so the control is a file of its own.
        plain = self.plain_file.stem
        copy = shutil.copyfile(self.plain_file, self.folder / f"{plain}-copy.gguf")
        files = [self.plain_file, copy, *sorted(self.folder.glob("mix-*.gguf"))]
        arms = {file.stem: candidate("--model", str(file)) for file in files}

        async def work(side_by_side: SideBySide) -> None:
            for streams in (1, 4):
                played = await side_by_side.each(
                    lambda _, running, streams=streams: running.play(
                        lambda planner: planner.burst(streams, self.options.requests, ANSWER_TOKENS, streams)
                    )
                )
                speeds = {name: promptness(s) / promptness(played[plain]) for name, s in played.items()}
                print(json.dumps({"streams": streams, "is_void": side_by_side.noisy} | speeds), flush=True)

        for file in files:
            drop_from_page_cache(file)
        await self.launcher.run_together("Timed", arms, self.held_out, work)

    async def _ask_stock(self, stock: RunningEngine) -> tuple[str, list, list]:
        """Its conversations on the search's half, and its reference answers on each half."""
        client, texts = stock.client, []
        questions = list(first_questions(self.search.sessions))[: self.options.calibration_requests]
        fields = dict(get_engine("llama-server").token_fields)
        for known in await answers.ask(
            client, questions, fields, most_tokens=ANSWER_TOKENS, streams=4, limit_s=LONG_S
        ):
            tokens = list(map(ord, known.exchange.prompt + known.exchange.answer))
            async with client.http.post(f"{client.url}/detokenize", json={"tokens": tokens}) as response:
                texts.append((await response.json())["content"])
        on_search, on_held_out = [
            await fidelity.ask(client, gate_prompts(half, self.options.seed))
            for half in (self.search, self.held_out)
        ]
        return "\n".join(texts), on_search, on_held_out

    def _calibrate(self, text: str) -> None:
        """Trimtab's own build has no llama-imatrix, so it is conda-forge's."""
        self.folder.mkdir(parents=True, exist_ok=True)
        (file := self.folder / "calibration.txt").write_text(text, encoding="utf-8")
        program = LLAMA_CPP.ensure(self.launcher.settings.cache, tell) / "bin" / "llama-imatrix"
        flags = ["--parse-special", "--process-output", "--no-ppl"]
        command = [program, "--model", self.stock_file, "--file", file, "--output", self.matrix, *flags]
        run_tool("calibrating", command, log=self.folder / "calibrating.log", report=tell)

    def _quantize(self, name: str, types: dict[str, str]) -> Path:
        """The plain format, except for these tensors."""
        flags, file = ["--imatrix", self.matrix], self.folder / f"{name}.gguf"
        for tensor, lighter in types.items():
            is_embedding = tensor == "token_embd"
            flags += (
                ["--token-embedding-type", lighter]
                if is_embedding
                else ["--tensor-type", f"{tensor}={lighter}"]
            )
        command = [self.quantizer, *flags, self.stock_file, file, self.options.plain]
        run_tool("quantizing", command, log=self.folder / "quantizing.log", report=tell)
        return file

    async def _gate(self, file: Path, reference: Sequence, name: str) -> GateResult:
        tried = candidate("--model", str(file))
        gate = (
            await self.launcher.run(
                name, tried, self.held_out, lambda s: fidelity.check(s.client, reference, LIMITS, whole=True)
            )
        ).value
        row = {"weights": name, "mib": round(file.stat().st_size / 2**20), "verdict": gate.verdict}
        print(json.dumps(row | gate.evidence), flush=True)
        return gate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("mixes", "timed"))
    parser.add_argument("folder", type=Path, help="for the mixes")
    parser.add_argument("traffic", type=Path, nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--plain", default="Q8_0", help="the format that the other tensors keep")
    parser.add_argument("--types", nargs="+", default=TYPES, help="the lighter ones, the harshest first")
    parser.add_argument("--tensors", nargs="+", default=TENSORS)
    parser.add_argument("--calibration-requests", type=int, default=100)
    parser.add_argument("--requests", type=int, default=12, help="for each timing")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with real_launcher(CONTEXT, options.model) as (launcher, target):
        bench = Bench(options, launcher, target)
        asyncio.run(bench.mixes() if options.what == "mixes" else bench.timed())


if __name__ == "__main__":
    main()
