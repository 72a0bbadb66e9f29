"""Weight formats: their names, and how large they come out."""

import re

from deployer.models.gguf_header import Header, Tensor

MADE_ON_DEMAND = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0")

FORMAT_IN_NAME = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_(?:[0-8]|K|NL|X{0,2}[SML]))+|BF16|FP?16|FP?32|(?:MX|NV)FP4(?:_MOE)?)"
    r"(?![A-Z0-9])",
    re.IGNORECASE,
)

# Bits a weight. K-quants need rows of a multiple of 256; other rows get a wider type, the second number.
_BITS = {
    "Q8_0": (8.5, 8.5),
    "Q6_K": (6.5625, 8.5),
    "Q5_K_M": (5.67, 6.3),
    "Q4_K_M": (4.82, 5.8),
    "Q4_0": (4.5, 4.5),
}


def canonical(name: str) -> str:
    return re.sub(r"^FP(?=16|32)", "F", name.upper())


def nominal_bits(format: str) -> float:
    """Roughly the bits a weight of any format, from the number in its name."""
    number = re.search(r"\d+", format)
    bits = int(number[0]) if number else 16
    return bits if bits >= 16 else bits + 0.6


def estimate_bytes(header: Header, format: str) -> int:
    """The size of what llama-quantize would make of these weights."""
    names = {tensor.name for tensor in header.tensors}
    output = "output.weight" if "output.weight" in names else "token_embd.weight"

    def bits(tensor: Tensor) -> float:
        if len(tensor.shape) < 2:
            return 32
        # The output layer is never made coarser than Q6_K.
        aligned, ragged = _BITS["Q6_K" if tensor.name == output and format != "Q8_0" else format]
        return ragged if tensor.shape[0] % 256 else aligned

    return header.data_start + round(sum(tensor.elements * bits(tensor) for tensor in header.tensors) / 8)
