import pytest

from tests.support.faults import Faults
from tests.support.server import Sandbox
from tests.support.tiny_models import make_checkpoint


@pytest.fixture(scope="module")
def sandbox():
    with Sandbox() as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def faults(sandbox):
    return Faults(sandbox)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The arguments of `xpuray serve` for a model that loads in no time."""
    folder = tmp_path_factory.mktemp("tiny")
    make_checkpoint(folder)
    return folder, "--skip-tokenizer-init"
