"""SGLang."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import ClassVar

from search_space.candidate import Knobs
from search_space.drafting.counting import Lookup, Memory
from search_space.drafting.sglang import NgramTree
from search_space.engines.base import Bottleneck, FailureClass, Lock, Server, Signal, Target, grid
from search_space.engines.checkpoint import (
    FP8_FORMATS,
    FP8_ON_LOAD,
    QUANTIZATION,
    WEIGHTS,
    CheckpointEngine,
    Choices,
    layout_knobs,
)
from search_space.engines.command_line import CommandLine
from search_space.engines.editing import Chosen, Edit
from search_space.engines.grammar import ABOVE_ONE, HALF_A_SPLIT, NO_LANGUAGE_MODEL, SEVERAL_MACHINES, Grammar
from search_space.engines.images import Images
from search_space.kernels.offer import TUNED_TILES, KernelHooks
from search_space.knob import Knob, Values, unless, when

_TREE_DRAFTERS = ("STANDALONE", "EAGLE", "EAGLE3", "NEXTN")
_TREE_KNOBS = ("tree_depth", "tree_branching", "draft_tokens")
_DRAFT = "--speculative-draft-model-path"
_PAGED_TREE_BACKENDS = ("flashinfer", "fa3", "triton")
_FORCED_PAGE_SIZE = {"flashmla": 64, "trtllm_mla": 64, "trtllm_mha": 64}
_QUIET = 8
"""With so few requests in flight, a step has the arithmetic to verify a wide tree."""


def _has_tree_size(values: Values) -> bool:
    """A chain's size follows from its depth."""
    branches = values["speculation"] in _TREE_DRAFTERS and values["tree_branching"] != 1
    return branches or values["speculation"] == "NGRAM"


def _is_chain(values: Values) -> bool:
    return values["speculation"] in _TREE_DRAFTERS and values["tree_branching"] == 1


def _attention_ranks(line: CommandLine) -> int:
    older = line.number("--dp-size") if line.find("--enable-dp-attention") else None
    return line.number("--attn-dp-size") or older or 1


# fmt: off
KNOBS = (
    WEIGHTS,
    Knob("dtype", "kernel", "Precision of the arithmetic", ("auto", "float32"), "auto", ("--dtype",)),
    *layout_knobs(("--tp-size", "--tensor-parallel-size", "--tp"), ("--pp-size", "--pipeline-parallel-size")),
    Knob("expert_parallel", "parallelism", "Each card holds whole experts", (False, True), False),
    Knob("attention_parallel", "parallelism", "Each card attends to its own requests", (False, True), False),
    Knob("expert_exchange", "parallelism", "How tokens reach their experts", ("none", "deepep"), "none",
         ("--moe-a2a-backend",), condition=when("expert_parallel", True)),
    Knob("tokenizers", "batching", "Processes that tokenize, if the command has several", (2, 4, 8), 1,
         ("--tokenizer-worker-num",)),
    Knob("stream_interval", "batching", "Tokens in a streamed chunk", (1, 4, 10), 1, ("--stream-interval",)),
    Knob("max_sequences", "batching", "Requests in a batch", (8, 16, 32, 64, 128, 256, 512, 1024, 2048), None,
         ("--max-running-requests",)),
    Knob("step_tokens", "batching", "Prompt tokens in one step; -1 never cuts a prompt",
         (-1, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768), None, ("--chunked-prefill-size",)),
    Knob("prefill_tokens", "batching", "Most prompt tokens in a batch", (4096, 16384, 32768, 65536), 16384,
         ("--max-prefill-tokens",)),
    Knob("mixed_steps", "batching", "Decode in the same steps as prompts", (False, True), False,
         ("--enable-mixed-chunk",), condition=unless("step_tokens", -1)),
    Knob("scheduling", "batching", "Order of waiting requests", ("fcfs", "lpm", "dfs-weight"), "fcfs",
         ("--schedule-policy",)),
    Knob("caution", "batching", "Room kept for the answers of admitted requests", (0.3, 0.6, 1.0, 1.3), 1.0,
         ("--schedule-conservativeness",)),
    Knob("overlap", "batching", "Schedule a step while the last one runs", (True, False), True,
         off_flags=("--disable-overlap-schedule",)),
    Knob("prefix_cache", "cache", "Reuse the KV cache of shared prefixes", (True, False), True,
         off_flags=("--disable-radix-cache",)),
    Knob("eviction", "cache", "Which prefix leaves first", ("lru", "lfu", "slru"), "lru",
         ("--radix-eviction-policy",), condition=when("prefix_cache", True)),
    Knob("block_size", "cache", "Tokens in a page of the KV cache", (1, 16, 32, 64), None, ("--page-size",)),
    Knob("host_cache", "cache", "Keep prefixes that left the card in host memory", (False, True), False,
         ("--enable-hierarchical-cache", "--enable-hicache"), condition=when("prefix_cache", True)),
    Knob("host_cache_ratio", "cache", "Size of the host cache over the card's", (1.5, 2.0, 4.0), 2.0,
         ("--hicache-ratio",), condition=when("host_cache", True)),
    Knob("memory_share", "batching", "Share of the card's memory for weights and KV cache", (0.8, 0.85, 0.9),
         None, ("--mem-fraction-static",)),
    Knob("kv_type", "quantization", "Format of the KV cache", ("auto", "fp8_e4m3"), "auto",
         ("--kv-cache-dtype",), changes_outputs=True),
    Knob("state_type", "quantization", "Format of the Mamba state", ("float32", "bfloat16"), None,
         ("--mamba-ssm-dtype",), changes_outputs=True),
    Knob("state_memory", "batching", "Memory for Mamba states over that for the KV cache", (0.3, 0.9, 2.0),
         0.9, ("--mamba-full-memory-ratio",)),
    Knob("state_cache", "cache", "How Mamba states are kept for shared prefixes",
         ("auto", "no_buffer", "extra_buffer"), "auto", ("--mamba-radix-cache-strategy",),
         condition=when("prefix_cache", True)),
    Knob("speculation", "speculation", "How tokens are drafted", ("none", "NGRAM", *_TREE_DRAFTERS, "DFLASH"),
         "none", ("--speculative-algorithm",)),
    Knob("tree_depth", "speculation", "Drafting steps", (1, 2, 3, 4, 5), 3, ("--speculative-num-steps",),
         condition=when("speculation", *_TREE_DRAFTERS), always=True),
    Knob("tree_branching", "speculation", "Drafts kept at each step", (1, 2, 4), 1,
         ("--speculative-eagle-topk",), condition=when("speculation", *_TREE_DRAFTERS), always=True),
    Knob("draft_tokens", "speculation", "Tokens of a tree that are verified", (4, 6, 8, 12, 16), 8,
         ("--speculative-num-draft-tokens",), condition=_has_tree_size, always=True),
    Knob("ngram_branching", "speculation", "Continuations kept of a match", (1, 4, 10), 10,
         ("--speculative-ngram-max-bfs-breadth",), condition=when("speculation", "NGRAM")),
    TUNED_TILES,
    Knob("attention", "kernel", "Attention back end", (), "auto", ("--attention-backend",)),
    Knob("moe_kernel", "kernel", "Back end of the experts", (), "auto", ("--moe-runner-backend",)),
    Knob("gemm_kernel", "kernel", "Back end of FP8 linear layers", (), "auto", ("--fp8-gemm-backend",),
         condition=when("weights", *FP8_FORMATS)),
    Knob("graphs", "kernel", "How decoding steps are captured", ("full", "disabled"), "full",
         ("--cuda-graph-backend-decode",)),
    Knob("graph_sequences", "kernel", "Largest batch that is captured", (64, 128, 256, 512, 1024), None,
         ("--cuda-graph-max-bs-decode", "--cuda-graph-max-bs"), condition=when("graphs", "full")),
    Knob("compilation", "kernel", "Compile the model", (False, True), False, ("--enable-torch-compile",),
         condition=when("graphs", "full")),
)
GRAMMAR = Grammar(
    KNOBS,
    programs=(("python3", "-m", "sglang.launch_server"), ("sglang", "serve")),
    port=30000,
    context=("--context-length",),
    model=("--model-path", "--model"),
    takes_bare_model=False,
    revision=("--revision",),
    remote_code=("--trust-remote-code",),
    config=("--config",),
    served_names=("--served-model-name",),
    tool_parser=("--tool-call-parser",),
    reasoning_parser=("--reasoning-parser",),
    chat_template=("--chat-template",),
    template_settings=("--default-chat-template-kwargs",),
    media_limits=("--limit-mm-data-per-request",),
    draft=(_DRAFT, "--speculative-draft-model"),
    reporting=("--enable-metrics", "--enable-cache-report"),
    address=("--ssl-keyfile", "--ssl-certfile", "--ssl-ca-certs"),
    edited=((QUANTIZATION,), ("--dp-size", "--data-parallel-size", "--dp"), ("--enable-dp-attention",),
            ("--ep-size", "--expert-parallel-size", "--ep"), ("--enable-lora",), ("--device",),
            ("--attn-dp-size", "--attention-data-parallel-size")),
    binding=("--lora-paths", "--json-model-override-args", "--tokenizer-path", "--completion-template",
             "--hf-chat-template-name", "--preferred-sampling-params", "--sampling-defaults", "--tool-server",
             "--enable-custom-logit-processor", "--allow-auto-truncate", "--mm-process-config",
             "--allowed-media-domains", "--trust-request-chat-template"),
    harmless=("--random-seed", "--max-total-tokens", "--log-level", "--watchdog-timeout", "--tokenizer-mode",
              "--disable-cuda-graph", "--disable-custom-all-reduce", "--enable-dp-lm-head", "--deepep-mode",
              "--enable-eplb", "--enable-multimodal", "--prefill-attention-backend", "--sampling-backend",
              "--decode-attention-backend", "--grammar-backend", "--max-mamba-cache-size", "--hicache-size",
              "--skip-server-warmup", "--allow-auto-truncate", "--max-queued-requests"),
    refused={
        "--nnodes": (ABOVE_ONE, SEVERAL_MACHINES),
        "--disaggregation-mode": ("prefill|decode", HALF_A_SPLIT),
        "--is-embedding": ("", NO_LANGUAGE_MODEL),
    },
    abbreviates=True,
    multipliers={letters: base**power
                 for power, pair in enumerate((("k", "Ki"), ("M", "Mi"), ("G", "Gi"), ("T", "Ti")), 1)
                 for letters, base in zip(pair, (1000, 1024), strict=True)},
)
# fmt: on


class Sglang(CheckpointEngine):
    name = distribution = "sglang"
    program = "python3"
    variable_prefixes = ("SGLANG_", "SGL_")
    gpu_flags = ("--base-gpu-id", "--gpu-id-step")
    cache_variables = ("SGLANG_CACHE_DIR",)
    needs_gpu_numbers = True  # With UUIDs it silently goes without its fast all-reduce.
    pinned_version = "0.5.23"
    cache_salt_field = "cache_salt"
    help_arguments = ("-m", "sglang.launch_server", "--help")
    install_options = ("--prerelease=allow",)  # It requires pre-releases of its kernels.
    accelerators: ClassVar = {"cuda": 30, "rocm": 30, "cpu": 20}
    images = Images({"cuda": "lmsysorg/sglang:v{}"})
    kernel_hooks = KernelHooks(
        plug_in_group="sglang.srt.plugins",
        moe_variable="SGLANG_MOE_CONFIG_DIR",
        block_shape="[128, 128]",
        device_name=lambda card, _: card.replace(" ", "_"),
        moe_folder="configs/triton_{}/",
    )
    declared = KNOBS
    grammar = GRAMMAR
    on_load: ClassVar = {FP8_ON_LOAD: "fp8"}
    loads_static_fp8 = True
    data_parallel = "--dp-size"
    tool_parsers: ClassVar = {
        **{name: (name,) for name in ("llama3", "mistral", "qwen3_coder", "kimi_k2", "kimi_k3", "glm47")},
        **{f"deepseek_{v}": (f"deepseek{v}",) for v in ("v3", "v31", "v32", "v4")},
        **{name: (name.replace("_", "-"),) for name in ("gpt_oss", "minimax_m2", "minimax_m3", "gemma4")},
        "hermes": ("qwen25", "qwen", "hermes"),
        "glm45": ("glm45", "glm"),
    }
    reasoning_parsers: ClassVar = {
        **{name: (name,) for name in ("qwen3", "kimi_k2", "kimi_k3", "glm45", "mistral", "gemma4")},
        **{f"deepseek_{v}": (f"deepseek-{v}",) for v in ("r1", "v3", "v4")},
        **{name: (name.replace("_", "-"),) for name in ("gpt_oss", "minimax_m3")},
        "minimax_m2": ("minimax",),
        "nemotron_v3": ("nemotron_3",),
    }
    drafters: ClassVar[Mapping[str, str]] = {
        "STANDALONE": "model",
        "EAGLE": "eagle",
        "EAGLE3": "eagle3",
        "NEXTN": "mtp",
        "DFLASH": "dflash",
    }
    optional_modules: ClassVar = {"mooncake": ("spread", "split"), "deep_ep": ("expert_exchange", "deepep")}
    metric_names: ClassVar[Mapping[str, Signal]] = {
        "sglang:num_queue_reqs": "queued",
        "sglang:num_running_reqs": "running",
        "sglang:num_retracted_requests_total": "preemptions",
        "sglang:spec_accept_rate": "acceptance",
    }
    kv_capacity_pattern = r"max_total_num_tokens=(\d+)"
    failure_patterns: ClassVar[Mapping[FailureClass, str]] = {
        "out_of_memory": r"out of memory|OutOfMemoryError|Not enough (host )?memory|leave no GPU memory",
        "unsupported_model": r"has no SGLang implementation|are not supported for now|"
        r"does not recognize this architecture|trust_remote_code=True",
        "bad_flag": r"unrecognized arguments|invalid choice|error: argument|ambiguous option|arg_groups/",
    }
    remedies: ClassVar[Mapping[Bottleneck, tuple[str, ...]]] = {
        "queueing": ("max_sequences", "caution", "mixed_steps", "memory_share"),
        "prefill": ("step_tokens", "weights", "attention", "scheduling", "spread"),
        "decode": ("weights", "speculation", "tensor_parallel", "moe_kernel", "attention"),
        "kv_cache": ("kv_type", "host_cache", "scheduling", "memory_share", "attention_parallel"),
        "draft_acceptance": ("speculation", "tree_depth", "draft_tokens"),
        "host_cpu": ("stream_interval", "graph_sequences", "graphs", "overlap", "spread"),
    }
    lookups = grid("NGRAM", draft_tokens=(4, 6, 8, 12, 16), ngram_branching=(1, 4, 10))
    warmed_drafters = ("NGRAM",)

    def lookup(self, values: Chosen, memory: Memory) -> Lookup | None:
        if values["speculation"] != "NGRAM":
            return None
        return NgramTree(values["draft_tokens"], values["ngram_branching"], memory)

    def choices(self, target: Target) -> Choices:
        model, device = target.model, target.device
        choices: Choices = {
            "dtype": (),
            "kv_type": ("auto", "fp8_e4m3") if "FP8" in device.formats else (),
            "attention_parallel": (False, True)
            if (model.kv_latent or model.experts) and device.count > 1
            else (),
        }
        if not model.cacheless_layers:
            choices |= dict.fromkeys(("state_type", "state_memory", "state_cache"), ())
        # With several it cannot ask for a key, so the search never takes that step by itself.
        if self.given_knobs(target).get("tokenizers", 1) == 1:
            choices["tokenizers"] = ()
        if device.card is None:
            gpu_only = ["speculation", "host_cache", "memory_share"]
            gpu_only += ["stream_interval", "graphs", "graph_sequences", "compilation"]
            return choices | dict.fromkeys(gpu_only, ()) | {"dtype": ("auto", "float32")}
        attention, experts, gemm = ["triton"], ["triton"], ["triton"]
        if device.accelerator == "rocm":
            attention, experts, gemm = ([*backends, "aiter"] for backends in (attention, experts, gemm))
        else:
            hopper, blackwell = device.card.generation == 9, int(device.card.generation) == 10
            attention += ["flashinfer", *["fa3"] * hopper, *["flashmla"] * (hopper and bool(model.kv_latent))]
            attention += ["trtllm_mla" if model.kv_latent else "trtllm_mha"] * blackwell
            experts += ["deep_gemm", "flashinfer_cutlass"] * (hopper or blackwell)
            experts += ["flashinfer_trtllm"] * blackwell
            gemm += ["deep_gemm", "cutlass"] * (hopper or blackwell)
        return choices | {
            "attention": ("auto", *attention),
            "moe_kernel": ("auto", *experts) if model.experts else (),
            "gemm_kernel": ("auto", *gemm),
        }

    def clashes(self, values: Chosen, target: Target) -> Iterator[str]:
        attention, method = values["attention"], values["speculation"]
        page = _FORCED_PAGE_SIZE.get(attention) or values["block_size"] or 1
        ranks = values["tensor_parallel"] if values["attention_parallel"] else 1
        copies = target.device.count // (values["tensor_parallel"] * values["pipeline_parallel"])
        if (tokens := values["step_tokens"] or 0) > 0 and tokens // ranks % page:
            yield "a step must hold whole pages on each card"
        if values["attention_parallel"]:
            if ranks == 1 or (copies > 1 and values["spread"] == "data_parallel"):
                yield "attention is split over a copy's own cards, and not beside data parallelism"
            if method in ("NGRAM", "STANDALONE", "DFLASH"):
                yield f"{method} does not work with attention split by request"
        if values["state_cache"] == "no_buffer" and (values["overlap"] or page > 1):
            yield "Mamba states without a buffer need pages of one token, and no overlap"
        if values["expert_parallel"] and values["tensor_parallel"] == 1:
            yield "a copy on one card has nowhere to spread its experts"
        if method in _TREE_DRAFTERS and (branching := values["tree_branching"]) > 1:
            if page > 1 and attention not in _PAGED_TREE_BACKENDS:
                yield "this attention back end cannot verify a tree on pages of several tokens"
            if values["draft_tokens"] - 1 > branching + (values["tree_depth"] - 1) * branching**2:
                yield "the tree has fewer tokens than would be verified"
        if method == "NGRAM" and values["ngram_branching"] > 1 and page > 1 and attention != "flashinfer":
            yield "a branching NGRAM draft on pages of several tokens needs flashinfer"
        if values["weights"] in ("F16", "BF16") and values["moe_kernel"] == "deep_gemm":
            yield "the deep_gemm experts need FP8 weights"
        if values["moe_kernel"] == "flashinfer_cutlass" and values["weights"] not in ("F16", "BF16", "NVFP4"):
            yield "the flashinfer_cutlass experts need 16-bit or NVFP4 weights"

    def host_cache_bytes(self, values: Chosen, target: Target) -> float:
        if not values["host_cache"]:
            return 0.0
        fit = self._fit(values, target)
        return float(values["host_cache_ratio"] * (fit.usable - fit.weights) * target.device.count)

    def knobs_in(self, line: CommandLine) -> Knobs:
        knobs = super().knobs_in(line)
        # An exchange of tokens spreads the experts over all of a copy's cards.
        if (line.number("--ep-size") or 1) > 1 or knobs.get("expert_exchange", "none") != "none":
            knobs["expert_parallel"] = True
        if _attention_ranks(line) > 1:
            knobs["attention_parallel"] = True
        return knobs

    def copies_in(self, line: CommandLine) -> int:
        counts_ranks = line.find("--enable-dp-attention") and not line.find("--attn-dp-size")
        return 1 if counts_ranks else super().copies_in(line)

    def begin(self, edit: Edit) -> None:
        if edit.changed("speculation"):
            edit.line.remove(_DRAFT)
        if edit.changed("speculation", *_TREE_KNOBS):
            # It works out all three sizes of a tree, or none.
            for name in _TREE_KNOBS:
                is_used = self.space(edit.target)[name].condition(edit.values)
                edit.changes[name] = edit.values[name] if is_used else None
        if edit.changed("speculation", *_TREE_KNOBS) and _is_chain(edit.values):
            edit.changes["draft_tokens"] = edit.values["tree_depth"] + 1

    def finish(self, edit: Edit) -> None:
        line, values, place, target = edit.line, edit.values, edit.placement, edit.target
        if edit.changed("attention_parallel", "tensor_parallel") or (edit.data_parallel or 1) > 1:
            self._split_attention(edit)
        super().finish(edit)
        if target.device.accelerator == "cpu" and not edit.is_pasted:
            line.set("--device", "cpu")
            line.variables["SGLANG_USE_CPU_ENGINE"] = "1"
        if edit.changed("expert_parallel", "tensor_parallel"):
            edit.set_or_remove("--ep-size", values["tensor_parallel"] if values["expert_parallel"] else None)
        if edit.changed("speculation") and self.needs_draft(values) and edit.draft_weights:
            line.set(_DRAFT, edit.draft_weights)
        if edit.role != "both":
            line.set("--disaggregation-mode", edit.role)
        if edit.role == "prefill":
            edit.transfer_port = next(place.spare_ports)
            line.set("--disaggregation-bootstrap-port", edit.transfer_port)
        if place.adapters:
            listed = line.find("--lora-paths")
            paths = [f"{name}={path}" for name, path in place.adapters.items()]
            line.set("--enable-lora")
            line.set("--lora-paths", *(listed.values if listed else ()), *paths)

    def _split_attention(self, edit: Edit) -> None:
        """In the words that the command uses, or else in those that the build knows."""
        line, build, ranks = edit.line, edit.target.build, edit.values["tensor_parallel"]
        is_older = build.origin != "assumed" and "--attn-dp-size" not in build.flags
        is_older = is_older or bool(edit.values.get("--enable-dp-attention"))  # Among a user's flags.
        if not edit.values["attention_parallel"]:
            if line.find("--enable-dp-attention"):
                line.remove("--enable-dp-attention", "--dp-size")
            line.remove("--attn-dp-size", "--enable-dp-lm-head")
        elif not line.find("--attn-dp-size") and (is_older or line.find("--enable-dp-attention")):
            line.set("--enable-dp-attention")
            line.set("--dp-size", ranks)
        else:
            line.set("--attn-dp-size", ranks)

    def server(self, edit: Edit, *, is_alone: bool = True) -> Server:
        return replace(super().server(edit, is_alone=is_alone), takes_key=edit.values["tokenizers"] == 1)

    def lock(self, key: str) -> Lock:
        return Lock(flags=("--api-key", key))

    def first_moves(self, target: Target, concurrency: float) -> list[Knobs]:
        """On cards, from GPUStack's runs; docs/first-guesses.md has the evidence."""
        if target.device.accelerator == "cpu":
            return [{"scheduling": "lpm"}, {"dtype": "float32"}, {"mixed_steps": True, "step_tokens": 512}]
        # Speculation lowers the default limit of requests to 48.
        room: Knobs = {"max_sequences": next((n for n in (64, 128, 256, 512) if n >= 2 * concurrency), 1024)}
        speculation: list[Knobs] = [
            {"speculation": method} | room for method in (*reversed(_TREE_DRAFTERS), "DFLASH", "NGRAM")
        ]
        if concurrency <= _QUIET:
            tree: Knobs = {"tree_depth": 4, "tree_branching": 4, "draft_tokens": 16}
            speculation.insert(0, {"speculation": "EAGLE3"} | tree | room)
        # Its own choice of the memory's share leaves attention by request too small a KV cache.
        by_request: Knobs = {"attention_parallel": True, "memory_share": 0.85}
        moves: list[Knobs] = [*self.shared_moves(target), {"kv_type": "fp8_e4m3"}, *speculation]
        # Every card would hold the whole of a latent cache.
        moves.insert(0 if target.model.kv_latent else len(moves), by_request)
        moves += [{"scheduling": "lpm"}, {"host_cache": True}, {"mixed_steps": True}, {"step_tokens": 16384}]
        is_hopper = target.device.card is not None and target.device.card.generation == 9
        return moves if is_hopper else [*moves, {"attention": "flashinfer"}]
