import socket

import pytest

from tests.support.server import free_port
from xpuray.cluster.runtime import find_cluster
from xpuray_worker.config import ConfigError


def test_the_last_started_cluster_is_joined_only_while_it_answers(tmp_path):
    environ = {"RAY_TMPDIR": str(tmp_path)}
    assert find_cluster(environ) is None
    with socket.create_server(("127.0.0.1", 0)) as head:
        address = f"127.0.0.1:{head.getsockname()[1]}"
        (tmp_path / "ray").mkdir()
        (tmp_path / "ray/ray_current_cluster").write_text(address)
        assert find_cluster(environ) == find_cluster(environ | {"RAY_ADDRESS": "auto"}) == address
        assert find_cluster(environ | {"RAY_ADDRESS": "local"}) is None
    assert find_cluster(environ) is None


def test_a_named_cluster_that_does_not_answer_is_an_error():
    with pytest.raises(ConfigError, match="No Ray cluster answers at RAY_ADDRESS"):
        find_cluster({"RAY_ADDRESS": f"127.0.0.1:{free_port()}"})
