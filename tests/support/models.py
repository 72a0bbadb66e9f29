"""The shapes of well-known models, as their makers publish them, and targets for them."""

import json
from pathlib import Path

from search_space.candidate import Candidate
from search_space.engines import get_engine
from search_space.engines.base import Target
from search_space.hardware import described_device
from search_space.model_config import facts_of

DENSE = {  # Llama 3.1 8B
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": False,
}
MOE = {  # Qwen3 30B-A3B
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "torch_dtype": "bfloat16",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": False,
}
MLA = {  # DeepSeek V3
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "torch_dtype": "bfloat16",
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "first_k_dense_replace": 3,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "num_nextn_predict_layers": 1,
    "vocab_size": 129280,
    "max_position_embeddings": 163840,
    "tie_word_embeddings": False,
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
}
SLIDING = {  # Gemma 2 9B
    "architectures": ["Gemma2ForCausalLM"],
    "model_type": "gemma2",
    "torch_dtype": "bfloat16",
    "hidden_size": 3584,
    "intermediate_size": 14336,
    "num_hidden_layers": 42,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "sliding_window": 4096,
    "vocab_size": 256000,
    "max_position_embeddings": 8192,
}
RECORDED_FLAGS = Path(__file__).parents[1] / "search_space" / "recorded_flags"


def target_for(name: str, config: dict, hardware: str, **fields) -> Target:
    """With the flags that were recorded from the engine's pinned version, if there are any."""
    engine, device = get_engine(name), described_device(hardware)
    build = engine.assumed_build(device.accelerator)
    if (recorded := RECORDED_FLAGS / f"{name}-{getattr(engine, 'pinned_version', '')}.json").exists():
        flags, modules = json.loads(recorded.read_text()), tuple(engine.optional_modules)
        build = build.model_copy(update={"origin": "user", "flags": flags, "modules": modules})
    return Target(build=build, model=facts_of(config, name), device=device, **{"context": 8192} | fields)


def sampled_candidates(target: Target, count: int, rng):
    """Distinct ones that would be launched. Some change few knobs and some most."""
    engine, found = get_engine(target.build.engine), {}
    space = engine.space(target)
    while len(found) < count:
        share = rng.choice([0.15, 0.4, 0.8])
        knobs = {k.name: rng.choice(k.values) for k in space if k.values and rng.random() < share}
        candidate = Candidate(engine=engine.name, knobs=space.normalize(knobs))
        if not engine.misfit(candidate, target):
            found[str(candidate.knobs)] = candidate
    return list(found.values())


def write_checkpoint(folder: Path, config: dict) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
