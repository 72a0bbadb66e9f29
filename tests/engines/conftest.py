from contextlib import closing

import pytest
import yaml

from store.settings import Settings
from tests.engines import environments
from tests.support.homes import OwnHome

QUIET = {
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


@pytest.fixture(scope="session")
def engines_file(tmp_path_factory):
    """Both engines with a capped KV cache, or they would take most of the machine's memory."""
    entries = {
        "vllm": {
            "environment": str(environments.vllm_server()),
            "env": QUIET | {"VLLM_CPU_KVCACHE_SPACE": "1"},
            "flags": "--enforce-eager",
        },
        "sglang": {
            "environment": str(environments.sglang_server()),
            "accelerator": "cpu",
            "env": QUIET | {"OMP_NUM_THREADS": "1"},
            "flags": "--attention-backend torch_native --disable-overlap-schedule --max-total-tokens 32768",
        },
    }
    (path := tmp_path_factory.mktemp("engines") / "engines.yaml").write_text(yaml.safe_dump(entries))
    return path


@pytest.fixture
def home(tmp_path, engines_file):
    variables = {
        "TRIMTAB_CACHE": Settings().cache,
        "TRIMTAB_ENGINES": engines_file,
        "TRIMTAB_VOID_REPEATS": 0,
    }
    with closing(OwnHome(tmp_path, **variables)) as own:
        yield own
