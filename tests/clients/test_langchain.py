import json
from pathlib import Path

import pytest

from tests.support.server import Sandbox
from tests.support.several_models import RETRIEVAL, serve_models

pytestmark = pytest.mark.slow


def test_a_retrieval_program_indexes_reranks_and_chats_through_one_port(run, small_model, tmp_path):
    with Sandbox() as sandbox:
        server = serve_models(sandbox, RETRIEVAL).wait_healthy()
        run("python", Path(__file__).with_name("retrieval.py"), server.url, tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["best"] == "The office cat is called Biscuit." and len(report["found"]) == 3
    assert "Biscuit" in report["answer"]
