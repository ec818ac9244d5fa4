"""The whole server on a real GPU."""

import os
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.server import Sandbox
from tests.support.tiny_models import make_checkpoint, random_prompt

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")]

ON_A_CARD = ("--device", "auto", "--skip-tokenizer-init", "--num-gpu-blocks-override", 64)


def has_a_card_open(process):
    files = [os.readlink(link) for link in Path(f"/proc/{process.pid}/fd").iterdir() if link.exists()]
    return any(file.startswith(("/dev/nvidia", "/dev/dri/")) for file in files)


@pytest.mark.parametrize("ranks", [1, 2])
def test_it_answers_as_transformers_does_and_only_the_ranks_open_the_card(tmp_path, ranks):
    model, prompt = make_checkpoint(tmp_path, "qwen2"), random_prompt(70)
    oracle = AutoModelForCausalLM.from_pretrained(model)
    expected = oracle.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)[0, 70:].tolist()
    with Sandbox() as sandbox:
        server = sandbox.serve(model, *ON_A_CARD, "--dtype", "float32", "-tp", ranks, "--ranks-per-device", ranks)
        reply = server.wait_healthy().complete(prompt, max_tokens=24, return_token_ids=True)
        assert reply["choices"][0]["token_ids"] == expected
        replica = server.replica()
        assert bool(replica["capacity"]["graph_buckets"]) == (ranks == 1)
        assert {worker["kernels"]["attention"] for worker in replica["workers"]} == {"triton"}
        ours = [each for each in sandbox.processes() if each.pid == server.process.pid or "ray::" in each.cmdline()[0]]
        openers = {each.pid: each.cmdline()[0] for each in ours if has_a_card_open(each)}
        assert set(openers) == {worker["pid"] for worker in replica["workers"]}, openers
