"""The ways in which llama-server's CPU kernels can be compiled."""

import platform
from collections.abc import Mapping, Set
from dataclasses import dataclass
from pathlib import Path

NATIVE = "native"
_AVX2 = {"SSE42": "sse4_2", "AVX": "avx", "AVX2": "avx2", "BMI2": "bmi2", "FMA": "fma", "F16C": "f16c"}
_AVX512 = _AVX2 | {"AVX512": "avx512bw"}
_VNNI = _AVX512 | {"AVX512_VBMI": "avx512vbmi", "AVX512_VNNI": "avx512_vnni"}
_BF16 = _VNNI | {"AVX512_BF16": "avx512_bf16"}
_AMX = _BF16 | {"AMX_TILE": "amx_tile", "AMX_INT8": "amx_int8"}
_AVX2_VNNI = _AVX2 | {"AVX_VNNI": "avx_vnni"}


@dataclass(frozen=True)
class CpuVariant:
    summary: str
    instructions: Mapping[str, str] | None = None
    """CMake's name of each set with the CPU's flag for it. None leaves the choice to the compiler."""
    off: str | None = None
    blas: bool = False

    def cmake_options(self) -> dict[str, str]:
        """Always all of them, since the variants share a build tree that remembers."""
        switches = {name: name in (self.instructions or ()) for name in _AMX | _AVX2_VNNI}
        switches |= {name: name != self.off for name in ("LLAMAFILE", "OPENMP", "CPU_REPACK")}
        switches |= {"NATIVE": self.instructions is None, "BLAS": self.blas}
        return {f"GGML_{name}": "ON" if is_on else "OFF" for name, is_on in switches.items()}


VARIANTS = {
    NATIVE: CpuVariant("what the compiler finds on this CPU"),
    "portable": CpuVariant("only what every CPU of this architecture has", {}),
    "avx2": CpuVariant("AVX2", _AVX2),
    "avx2-vnni": CpuVariant("AVX2 with VNNI", _AVX2_VNNI),
    "avx512": CpuVariant("AVX-512", _AVX512),
    "avx512-vnni": CpuVariant("AVX-512 with VNNI", _VNNI),
    "avx512-bf16": CpuVariant("AVX-512 with VNNI and bf16", _BF16),
    "amx": CpuVariant("AVX-512 and AMX", _AMX),
    "no-openmp": CpuVariant("native, on ggml's own thread pool", off="OPENMP"),
    "plain-gemm": CpuVariant("native, without the tiled built-in GEMM", off="LLAMAFILE"),
    "blas": CpuVariant("native, with OpenBLAS for large batches", blas=True),
}


def runnable_variants(flags: Set[str] | None = None) -> list[str]:
    """On a CPU with these flags; by default on this one."""
    flags = _cpu_flags() if flags is None else flags
    return [name for name, variant in VARIANTS.items() if flags >= set((variant.instructions or {}).values())]


def _cpu_flags() -> set[str]:
    cpuinfo = Path("/proc/cpuinfo")
    if platform.machine() != "x86_64" or not cpuinfo.exists():
        return set()
    lines = (line for line in cpuinfo.read_text().splitlines() if line.startswith("flags"))
    return set(next(lines, "").split())
