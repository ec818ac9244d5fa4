"""A server of several models, from one settings file."""

import json

from tests.conftest import SMALL_MODEL
from tests.support.server import BIN, free_port

RETRIEVAL = [
    {"model": SMALL_MODEL, "served_model_name": "chat", "max_model_len": 2048, "dtype": "float32"},
    {"model": "sentence-transformers/all-MiniLM-L6-v2", "served_model_name": "embedder"},
    {"model": "cross-encoder/ms-marco-MiniLM-L6-v2", "served_model_name": "reranker"},
]


def serve_models(sandbox, models, **shared):
    port, file = free_port(), sandbox.folder / "serve.yaml"
    file.write_text(json.dumps({"device": "cpu", "port": port, **shared, "models": models}))
    return sandbox.launch(BIN / "xpuray", "serve", "--config", file, port=port)


def model_status(server, name):
    return next(each for each in server.get("/status").json()["models"] if each["model"] == name)
