import pytest

from deployer.installs.probe import accelerator_of, parse_devices, parse_help
from tests.deployer.installs.fakes import HELP


def test_every_spelling_of_every_working_flag_is_listed() -> None:
    assert set(parse_help(HELP)) == {
        *("-h", "--help", "--usage", "-m", "--model", "-ctk", "--cache-type-k", "--list-devices", "--port"),
        *("-kvu", "--kv-unified", "-no-kvu", "--no-kv-unified"),
    }


def test_an_entry_is_whole_and_stops_before_the_next_heading() -> None:
    flags = parse_help(HELP)

    assert flags["-ctk"] == flags["--cache-type-k"]
    assert "allowed values: f32, f16, q8_0" in flags["-ctk"]
    assert flags["-ctk"].endswith("(default: f16)")
    assert flags["--list-devices"].endswith("and exit")


@pytest.mark.parametrize(
    ("listing", "accelerator"),
    [
        ("  (none)", "cpu"),
        ("  BLAS: OpenBLAS (0 MiB, 0 MiB free)", "cpu"),
        ("  Vulkan0: NVIDIA L4 (1 MiB)\n  CUDA0: NVIDIA L4 (1 MiB)", "cuda"),
        ("  BLAS: Accelerate (0 MiB)\n  MTL0: Apple M2 (1 MiB)", "metal"),
        ("  Metal: Apple M1 (1 MiB)", "metal"),
        ("  Vulkan0: AMD Radeon (1 MiB)", "vulkan"),
    ],
)
def test_the_accelerator_comes_from_the_listed_devices(listing: str, accelerator: str) -> None:
    output = f"ggml_cuda_init: failed to initialize CUDA\nAvailable devices:\n{listing}\n"

    assert accelerator_of(parse_devices(output)) == accelerator
