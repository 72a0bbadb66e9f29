"""Real builds of ggml. With an empty cache, llama-server is compiled first."""

import sys

import pytest

from deployer.installs import ensure_llama_server
from deployer.installs.cpu_kernels import ensure_variant
from search_space.kernels.isolated import ask
from store.settings import Settings

pytestmark = [pytest.mark.kernels, pytest.mark.timeout(2400)]
DAMAGED = """
from search_space.kernels import ggml_probe as probe
exact = probe.dequantize
probe.dequantize = lambda *given: 1.05 * exact(*given)
probe.answer(probe._work)
"""


def probed(variant, weights, program=("-m", "search_space.kernels.ggml_probe")):
    settings = Settings(llama_build="compile")
    server = ensure_variant(ensure_llama_server(settings, print), variant, settings.cache, print)
    question = {"folder": str(server.parent), "threads": 2, "weights": weights, "check": True}
    return ask([sys.executable, *program], question | {"shapes": [[1, 96, 576], [40, 64, 512]]}, 120)


@pytest.mark.parametrize("variant", ["portable", "blas"])
@pytest.mark.parametrize("weights", ["F16", "BF16", "Q8_0", "Q4_K_M"])
def test_a_build_matches_float32_and_is_timed(variant, weights):
    found = probed(variant, weights)
    assert len(found.get("seconds", ())) == 2, found


def test_a_product_that_is_five_percent_off_is_rejected():
    assert "it is wrong by" in probed("native", "Q8_0", ("-c", DAMAGED))["error"]
