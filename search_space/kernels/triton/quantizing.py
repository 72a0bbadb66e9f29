"""The steps before an FP8 matrix product, each in one pass over memory.

A row has as many scales as `scales` has columns: one, or one for each group of values.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def _store_quantized(
    values: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    scale_stride: tl.tensor,
    LARGEST: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    grouped = tl.reshape(values, (BLOCK // GROUP, GROUP))
    # The floor keeps a row of zeros from dividing by zero, and is vLLM's.
    scale = tl.maximum(tl.max(tl.abs(grouped), 1) / LARGEST, 1 / (LARGEST * 512))
    scaled = tl.minimum(tl.maximum(grouped / scale[:, None], -LARGEST), LARGEST)
    columns, groups = first + tl.arange(0, BLOCK), first // GROUP + tl.arange(0, BLOCK // GROUP)
    tl.store(out + columns, tl.reshape(scaled, (BLOCK,)).to(out.dtype.element_ty), columns < width)
    tl.store(scales + groups * scale_stride, scale, groups * GROUP < width)


@triton.jit
def add_norm_rows(
    out: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    scale_stride: tl.tensor,
    LARGEST: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, places = columns < width, row * width + columns
    summed = tl.load(x + places, inside, 0.0).to(tl.float32) + tl.load(residual + places, inside, 0.0).to(
        tl.float32
    )
    tl.store(residual + places, summed.to(residual.dtype.element_ty), inside)
    normed = summed * tl.rsqrt(tl.sum(summed * summed, 0) / width + epsilon)
    values = normed * tl.load(weight + columns, inside, 0.0).to(tl.float32)
    _store_quantized(
        values, out + row * width, scales + row * row_stride, 0, width, scale_stride, LARGEST, BLOCK, GROUP
    )


@triton.jit
def silu_mul_rows(
    out: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    scale_stride: tl.tensor,
    LARGEST: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    columns = first + tl.arange(0, BLOCK)
    gate = tl.load(x + 2 * row * width + columns, columns < width, 0.0).to(tl.float32)
    up = tl.load(x + (2 * row + 1) * width + columns, columns < width, 0.0).to(tl.float32)
    values = gate * tl.sigmoid(gate) * up
    _store_quantized(
        values,
        out + row * width,
        scales + row * row_stride,
        first,
        width,
        scale_stride,
        LARGEST,
        BLOCK,
        GROUP,
    )


def add_norm_quant(
    out: torch.Tensor,
    scales: torch.Tensor,
    x: torch.Tensor,
    residual: torch.Tensor,
    weight: torch.Tensor,
    epsilon: float,
    **config: int,
) -> None:
    (rows, width), block = x.shape, triton.next_power_of_2(x.shape[1])
    add_norm_rows[(rows,)](
        out,
        scales,
        x,
        residual,
        weight,
        epsilon,
        width,
        *scales.stride(),
        _largest(out),
        block,
        _group(out, scales),
        **config,
    )


def silu_mul_quant(
    out: torch.Tensor, scales: torch.Tensor, x: torch.Tensor, *, BLOCK: int, **config: int
) -> None:
    (rows, width), group = out.shape, _group(out, scales)
    block = max(BLOCK, group)
    silu_mul_rows[rows, triton.cdiv(width, block)](
        out, scales, x, width, *scales.stride(), _largest(out), block, group, **config
    )


def _group(out: torch.Tensor, scales: torch.Tensor) -> int:
    return int(triton.next_power_of_2(out.shape[1] // scales.shape[1]))


def _largest(out: torch.Tensor) -> float:
    """AMD's format reaches 240, and vLLM stops short of that for accuracy."""
    return 224.0 if out.dtype == torch.float8_e4m3fnuz else 448.0


VARIANTS = {
    "add-norm-quant": {
        "operation": "add_norm_quant",
        "run": add_norm_quant,
        "configs": {"num_warps": [8, 2, 4, 16]},
    },
    "silu-mul-quant": {
        "operation": "silu_mul_quant",
        "run": silu_mul_quant,
        "configs": {"BLOCK": [512, 128, 256, 1024, 2048], "num_warps": [4, 1, 2, 8]},
    },
}
