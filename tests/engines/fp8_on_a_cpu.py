"""A plug-in that gives the engines PyTorch's own operators in place of their CUDA kernels for static FP8.

Their loaders stay as they are.
"""

import torch


def _quantize(values, scale):
    largest = torch.finfo(torch.float8_e4m3fn).max
    return (values.float() / scale).clamp(-largest, largest).to(torch.float8_e4m3fn), scale


def _multiply(input, weight, weight_scale, input_scale, bias, **_):
    product = _quantize(input, input_scale)[0].bfloat16() @ weight.bfloat16()
    return (product * (input_scale * weight_scale) + (0 if bias is None else bias)).to(input.dtype)


def _activate_and_quantize(result, values, scale):
    gate, up = values.chunk(2, dim=-1)
    result.copy_(_quantize(torch.nn.functional.silu(gate) * up, scale)[0])


def vllm():
    from vllm import _custom_ops

    _custom_ops.scaled_fp8_quant = _quantize
    torch.ops._C.silu_and_mul_quant = _activate_and_quantize


def sglang():
    from sglang.srt.layers.quantization import utils
    from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors
    from sglang.srt.layers.quantization.compressed_tensors.schemes import compressed_tensors_w8a8_fp8

    utils.scaled_fp8_quant = _quantize
    compressed_tensors_w8a8_fp8.apply_fp8_linear = _multiply
    compressed_tensors.CompressedTensorsConfig._check_scheme_supported = lambda *_, **__: True
