import pytest

from tests.support.tiny_models import make_checkpoint


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The arguments of `xpuray serve` for a model that loads in no time."""
    folder = tmp_path_factory.mktemp("tiny")
    make_checkpoint(folder)
    return folder, "--skip-tokenizer-init"
