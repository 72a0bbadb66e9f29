"""A program for llm-compressor's environment. It imports nothing of Trimtab's.

compressor.py measure MODEL CONVERSATIONS SCALES
compressor.py write MODEL SCALES FOLDER
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

_FIRST_TOKENS, _LAST_TOKENS = 1024, 3072
"""A prompt's first tokens have the largest activations, and its last ones differ most from other prompts."""


def measure(model_folder: str, conversations: str, scales: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(model_folder, trust_remote_code=False)
    given = json.loads(Path(conversations).read_bytes())
    samples = list(_samples(tokenizer, given))
    if 2 * len(samples) < len(given):
        sys.exit(f"error: the model's chat template took only {len(samples)} of {len(given)} conversations")
    model = _quantized(model_folder, dataset=torch.utils.data.DataLoader(samples, batch_size=None))
    Path(scales).write_text(json.dumps({name: scale.item() for name, scale in _input_scales(model)}))


def write(model_folder: str, scales: str, folder: str) -> None:
    measured = json.loads(Path(scales).read_bytes())
    model = _quantized(model_folder, pipeline="datafree")
    for name, scale in _input_scales(model):
        scale.data.fill_(measured[name])
    model.save_pretrained(folder, save_compressed=True)


def _samples(tokenizer: Any, conversations: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for conversation in conversations:
        try:
            tokens = tokenizer.apply_chat_template(
                conversation["messages"],
                tools=conversation["tools"],
                add_generation_prompt=True,
                return_dict=False,
            )
        except (TemplateError, TypeError, ValueError):
            continue  # The error is not shown, since it may quote the text.
        kept = torch.tensor([tokens[:_FIRST_TOKENS] + tokens[_FIRST_TOKENS:][-_LAST_TOKENS:]])
        yield {"input_ids": kept, "attention_mask": torch.ones_like(kept)}


def _quantized(model_folder: str, **how: object) -> Any:
    """The scheme has one scale for each matrix and one for its input, which vLLM and SGLang both load."""
    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype="auto", trust_remote_code=False)
    tokenizer = AutoTokenizer.from_pretrained(model_folder, trust_remote_code=False)
    recipe = QuantizationModifier(targets="Linear", scheme="FP8", ignore=["lm_head"])
    oneshot(model=model, processor=tokenizer, recipe=recipe, **how)
    return model


def _input_scales(model: Any) -> Iterator[tuple[str, Any]]:
    for name, module in model.named_modules():
        if hasattr(module, "input_scale"):
            yield name, module.input_scale


if __name__ == "__main__":
    {"measure": measure, "write": write}[sys.argv[1]](*sys.argv[2:])
