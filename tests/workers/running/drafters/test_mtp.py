"""The MTP head's own logits. The oracle is transformers' MtpModel."""

import pytest
import torch

from tests.support.drafter_logits import record_passes
from tests.support.tiny_models import make_checkpoint, random_prompt
from xpuray_worker.config import EngineConfig, SpeculativeConfig
from xpuray_worker.protocol.messages import Sampling
from xpuray_worker.running.drafters.mtp import MTPDrafter

SETTINGS = {"dtype": "float32", "block_size": 8, "max_num_seqs": 2, "max_num_batched_tokens": 16, "max_model_len": 96}
# MtpModel copies the last layer, and looks for its weights in an index.
LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "max_shard_size": "500KB"}


class HeadOracle:
    def __init__(self, folder):
        from transformers import AutoModelForCausalLM
        from transformers.modeling_layers import MtpModel

        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        self._model.config.num_mtp_layers, self._model.config.mtp_layer_types = 1, ["full_attention"]
        self._head = MtpModel.from_pretrained(self._model)

    @torch.inference_mode()
    def logits(self, known, drafts):
        hidden = self._model.model(torch.tensor([known[:-1]]), use_cache=False).last_hidden_state
        for count in range(len(drafts)):
            following = torch.tensor([known[1:] + drafts[:count]])
            positions = 1 + torch.arange(following.shape[1])[None]
            output = self._head.forward_layer(0, hidden, positions, None, input_ids=following)
            hidden = torch.cat((hidden, output[:, -1:]), dim=1)
        return self._model.lm_head(hidden[0, -len(drafts) :])


@pytest.mark.parametrize(
    "variant", ["qwen3.5-published", pytest.param("qwen3.5-moe-published", marks=pytest.mark.slow)]
)
def test_each_pass_matches_transformers_after_chunks_prefix_hits_and_partly_accepted_steps(
    tmp_path, monkeypatch, variant
):
    folder = make_checkpoint(tmp_path, variant, **LAYERS)
    asked = SpeculativeConfig(method="mtp", num_speculative_tokens=3)
    config = EngineConfig(model=str(folder), speculative_config=asked, **SETTINGS)
    prompt = random_prompt(33)  # after a hit on all of its pages, one token is left
    turns = [[prompt, random_prompt(1, 1)], [prompt]]
    passes, accepted = record_passes(monkeypatch, MTPDrafter, config, turns, Sampling(max_tokens=11))
    assert accepted[0] > accepted[1] > accepted[2] > 0
    oracle = HeadOracle(folder)
    errors = [(len(known), (logits - oracle.logits(known, drafts)).abs().max()) for known, drafts, logits in passes]
    assert max(error for _, error in errors) < 1e-3, errors


def test_a_4_bit_copy_of_the_head_gives_nearly_the_same_logits(tmp_path, monkeypatch):
    folder = make_checkpoint(tmp_path, "qwen3.5-published", **LAYERS)
    asked = SpeculativeConfig(method="mtp", num_speculative_tokens=2, draft_lm_head_quantization="int4")
    config = EngineConfig(model=str(folder), speculative_config=asked, **SETTINGS)
    passes, _ = record_passes(monkeypatch, MTPDrafter, config, [[random_prompt(9)]], Sampling(max_tokens=5))
    expected = HeadOracle(folder).logits(passes[0].known, passes[0].drafts)
    assert 0.01 < (passes[0].logits - expected).norm() / expected.norm() < 0.12
