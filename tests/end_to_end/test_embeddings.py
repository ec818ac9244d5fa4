import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from tests.support.retrieval import MINILM, download, mixed_texts
from tests.support.server import Sandbox

pytestmark = [pytest.mark.slow, pytest.mark.own_server]


def test_a_killed_rank_loses_none_of_2048_inputs():
    texts, folder = mixed_texts(2048, 20), download(MINILM)
    with Sandbox() as sandbox, ThreadPoolExecutor() as threads:
        server = sandbox.serve(folder, "--served-model-name", "m").wait_healthy()
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, timeout=300)
        before = client.embeddings.create(model="m", input=texts[::32])
        pid = server.replica()["workers"][0]["pid"]

        pending = threads.submit(client.embeddings.create, model="m", input=texts)
        server.wait_for(lambda: 0 < server.replica()["load"]["num_open"] < len(texts) or pending.done())
        os.kill(pid, signal.SIGKILL)
        reply = pending.result()

        vectors = [each.embedding for each in reply.data]
        assert len(vectors) == len(texts)
        np.testing.assert_allclose(vectors[::32], [each.embedding for each in before.data], atol=1e-4)
        assert server.replica()["restarts"] == 1
        metrics = server.scrape()
        assert metrics("vllm:prompt_tokens_total") == before.usage.prompt_tokens + reply.usage.prompt_tokens
        assert metrics("vllm:e2e_request_latency_seconds_count") == len(before.data) + len(texts)
