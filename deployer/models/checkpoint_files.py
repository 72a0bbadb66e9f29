"""A model for the engines that load Hugging Face checkpoints. Its facts need no weights."""

from collections.abc import Sequence
from pathlib import Path

from deployer.models.calibration import Calibration, ensure_checkpoint, with_static_fp8
from deployer.models.checkpoint import read_config, read_model_config
from deployer.models.download import download
from deployer.models.hub import remember_pin
from deployer.models.local import require_unchanged
from deployer.models.pinned import CONFIGS, PinnedModel, Weights
from search_space.common.errors import BadInputError
from search_space.common.progress import Say
from search_space.model import FP8_STATIC, FULL_PRECISION, ModelFacts
from search_space.model_config import facts_of

_INDEX = "model.safetensors.index.json"
_CONFIGS = (*CONFIGS, _INDEX, "hf_quant_config.json", "adapter_config.json")


class CheckpointFiles:
    """`others` are the same model in further formats. A `contained` engine sees only Trimtab's cache."""

    def __init__(
        self,
        pinned: PinnedModel,
        others: Sequence[PinnedModel],
        cache: Path,
        report: Say,
        *,
        contained: bool = False,
        calibration: Calibration | None = None,
    ) -> None:
        self._cache, self._contained, self._calibration = cache, contained, calibration
        stock = checkpoint_facts(pinned, cache, report)
        described = [(other, checkpoint_facts(other, cache, report)) for other in others]
        self.facts = with_checkpoints(with_static_fp8(stock) if calibration else stock, described)
        self._by_format = {facts.stock_weights: pin for pin, facts in [(pinned, stock), *described]}

    def weights(self, format: str, report: Say) -> Path:
        """A format that the engine makes as it loads comes from the stock weights."""
        pinned = self._by_format.get(format) or self._by_format[self.facts.stock_weights]
        if format == FP8_STATIC and self._calibration:
            stock_folder = fetch(pinned, self._cache, report)
            return ensure_checkpoint(self._calibration, pinned, stock_folder, self._cache, report)
        return fetch(pinned, self._cache, report, contained=self._contained)


def with_checkpoints(stock: ModelFacts, others: Sequence[tuple[PinnedModel, ModelFacts]]) -> ModelFacts:
    """With the sizes of the model's further formats."""
    sizes = dict(stock.weight_bytes)
    for other, facts in others:
        require_same_model(stock, facts, other.label, taken=sizes)
        sizes |= facts.weight_bytes
    return stock.model_copy(update={"weight_bytes": sizes})


def require_same_model(stock: ModelFacts, other: ModelFacts, label: str, taken: dict[str, int]) -> None:
    if (other.layers, other.hidden_size, other.experts) != (stock.layers, stock.hidden_size, stock.experts):
        raise BadInputError(
            f"the checkpoint {label} is not of this model: its layers differ in number or size"
        )
    if other.stock_weights in taken:
        raise BadInputError(f"the checkpoint {label} is {other.stock_weights}, which the run has already")


def checkpoint_facts(pinned: PinnedModel, cache: Path, report: Say) -> ModelFacts:
    if pinned.stock.is_gguf:
        raise BadInputError(f"{pinned.label} is a GGUF, which only llama-server loads")
    folder = _configs(pinned, cache, report)
    facts = facts_of(read_model_config(folder), pinned.label)
    tensors = Weights(files=tuple(f for f in pinned.stock.files if f.name.endswith((".safetensors", ".bin"))))
    # Some mirrors of the hub list no sizes.
    return facts.weighing(tensors.size) if tensors.size else weighed_by_index(facts, folder)


def weighed_by_index(facts: ModelFacts, folder: Path) -> ModelFacts:
    """With the size that the folder's index declares, if it has one that can be believed."""
    metadata = read_config(folder / _INDEX).get("metadata") if (folder / _INDEX).exists() else None
    declared = metadata.get("total_size") if isinstance(metadata, dict) else None
    if not isinstance(declared, int | float) or not 0 < declared < 2**60:
        return facts
    # Some quantized checkpoints declare the size that they had at 16 bits.
    is_quantized = facts.is_known and facts.stock_weights not in FULL_PRECISION
    return facts if is_quantized and declared > 1.9 * facts.parameters else facts.weighing(int(declared))


def adapter_rank(pinned: PinnedModel, cache: Path, report: Say) -> int:
    config = read_config(_configs(pinned, cache, report) / "adapter_config.json")
    if not isinstance(rank := config.get("r"), int):
        raise BadInputError(f"{pinned.label} is no LoRA adapter: its adapter_config.json has no rank")
    return rank


def fetch(pinned: PinnedModel, cache: Path, report: Say, *, contained: bool = False) -> Path:
    """The folder that holds all of its files."""
    if pinned.is_local:
        require_unchanged(pinned)
        return Path(pinned.location)
    folder = download(pinned, pinned.stock, cache, report, contained=contained)
    remember_pin(pinned, cache)
    return folder


def _configs(pinned: PinnedModel, cache: Path, report: Say) -> Path:
    if pinned.is_local:
        return Path(pinned.location)
    return download(
        pinned, Weights(files=tuple(f for f in pinned.stock.files if f.name in _CONFIGS)), cache, report
    )
