"""Real embedders and rerankers, and texts of mixed length for them."""

import random
from contextlib import contextmanager

import httpx

from tests.support.local_server import LocalService, serve
from xpuray.config.settings import parse_settings
from xpuray_worker.loading.checkpoint import locate

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"

QUERY = "How many people live in Berlin?"
TEXTS = [
    "The cat sat on the mat.",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "",
    "  Größe, naïveté, 東京 and 🙂\n",
    "Berlin is well known for its museums. " * 12,
    "a [SEP] b",
]
TOO_LONG = "Each card holds a share of every layer, and the ranks sum their results. " * 60


def download(name):
    return str(locate(name, None, weights=True))


def mixed_texts(count, most_words):
    draw, words = random.Random(0), " ".join([*TEXTS, TOO_LONG[:80]]).split()
    return [" ".join(draw.choices(words, k=draw.randint(1, most_words))) for _ in range(count)]


@contextmanager
def serving(model, **given):
    """Yields the service, and a client of its server."""
    settings = parse_settings({"model": str(model), "served_model_name": "m", "device": "cpu", **given})
    service = LocalService(settings)
    try:
        with serve(settings, service) as url, httpx.Client(base_url=url, timeout=120, trust_env=False) as http:
            yield service, http
    finally:
        service.stop()
