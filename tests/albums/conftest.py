import pytest
import torch

from ccl.albums.generated import write_albums
from ccl.albums.job import train
from tests.albums.support import settings


@pytest.fixture(scope="session")
def generated(tmp_path_factory):
    """132 training, 12 validation and 36 test albums, with scores. Read only."""
    folder = tmp_path_factory.mktemp("albums") / "generated"
    write_albums(folder)
    return folder


@pytest.fixture(scope="session")
def album_run(generated, tmp_path_factory):
    """A finished run of a tiny RNN-DistAS. Read only."""
    pytest.importorskip("deepspeed")
    out = tmp_path_factory.mktemp("albums") / "run"
    train(settings(), generated, out)
    return out


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """An untrained image model, which extracts features without a download."""
    from ccl.models.network import build_network
    from ccl.models.saved import TrainedModel
    from ccl.recipes import load_recipe

    torch.manual_seed(0)
    config, file = (
        load_recipe("demo", {"model.image_size": 42}),
        tmp_path_factory.mktemp("backbone") / "small.safetensors",
    )
    TrainedModel(build_network(config.model, 2), config, ["a", "b"]).save(file)
    return file
