"""Images through a real server of two ranks."""

import openai
import pytest

from tests.support.faults import incidents, wait_for_restarts
from tests.support.image_chats import make_chat_checkpoint, parts_of, reference_logprobs, reference_prompt, url_of
from tests.support.server import HTTP
from tests.support.tiny_vision import IMAGE_TOKEN, UNIFIED, random_image

IMAGES = [random_image(24, 40), random_image(50, 30, 1)]


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("qwen3.5", marks=pytest.mark.own_server),
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("gemma4", UNIFIED)),
    ],
)
def test_a_stream_with_images_matches_transformers_across_a_killed_rank(sandbox, faults, tmp_path, kind):
    model = make_chat_checkpoint(tmp_path, kind)
    # With no cache in host memory, the new group must ask for the images again.
    flags = "-tp", 2, "--dtype", "float32", "--max-num-batched-tokens", 32, "--kv-offloading-size", 0
    server = sandbox.serve(tmp_path, *flags, "--served-model-name", "tiny").wait_healthy()
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="k", http_client=HTTP, max_retries=0, timeout=120)
    request = {
        "model": "tiny",
        "messages": [{"role": "user", "content": parts_of(IMAGES[0], "and", IMAGES[1])}],
        "max_tokens": 24,
        "temperature": 0,
        "logprobs": True,
        "logit_bias": {IMAGE_TOKEN: -100},  # transformers would take it for a part of an image
        "extra_body": {"return_token_ids": True, "ignore_eos": True},
    }
    tokens, logprobs = [], []
    faults.set("slow-0", 0.2)
    for count, chunk in enumerate(client.chat.completions.create(**request, stream=True)):
        tokens += chunk.choices[0].token_ids
        logprobs += [each.logprob for each in chunk.choices[0].logprobs.content]
        if count == 2:
            faults.strike(server, "SIGKILL", 0)
            faults.clear("slow-0")
    wait_for_restarts(server, 1)

    plain = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "and"}, {"type": "image"}]}]
    prompt = reference_prompt(tmp_path, kind, plain, IMAGES)
    assert len(tokens) == 24 and "Recovered. Sequences that go on: 1." in server.output
    assert logprobs == pytest.approx(reference_logprobs(model, kind, prompt, tokens, IMAGES), abs=1e-3)
    again = client.chat.completions.create(**request)
    assert (again.prompt_token_ids, again.choices[0].token_ids) == (prompt, tokens)
    assert url_of(IMAGES[0])[100:140] not in server.output + str(incidents(server))
    server.process.terminate()
    server.wait_exit()
