import pytest

from deployer.models import declared_context, pin_model
from tests.deployer.models.fakes import write_checkpoint, write_gguf


@pytest.mark.parametrize(("scaling", "length"), [(None, 4096), ({"type": "yarn", "factor": 4}, None)])
def test_only_a_repositorys_config_is_fetched(hub, settings, scaling, length):
    write_checkpoint(hub.folder, max_position_embeddings=4096, rope_scaling=scaling)
    assert declared_context(pin_model("acme/tiny", settings), settings.cache, print) == length
    assert hub.downloads == ["config.json"]


def test_a_local_gguf_tells_its_own(settings, tmp_path):
    pinned = pin_model(str(write_gguf(tmp_path / "tiny.gguf")), settings)
    assert declared_context(pinned, settings.cache, print) == 512
