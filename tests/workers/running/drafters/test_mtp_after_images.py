"""The MTP head's own logits in prompts with images. The oracle is transformers' MtpModel, on three-axis positions."""

import pytest
import torch

from tests.support.image_requests import Illustrated, text
from tests.support.ranks import start_ranks
from tests.support.tiny_vision import IMAGE_TOKEN, make_vision_checkpoint, model_inputs, random_image
from tests.workers.running.drafters.test_mtp import SETTINGS, HeadOracle
from xpuray_worker.config import EngineConfig, SpeculativeConfig
from xpuray_worker.protocol.messages import Sampling
from xpuray_worker.running.drafters.mtp import MTPDrafter


def with_a_head(folder):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    model = make_vision_checkpoint(folder, "qwen3.5", mtp_num_hidden_layers=1, **layers)
    (folder / "model.safetensors").unlink()
    layer, size = model.model.language_model.layers[1], model.config.text_config.hidden_size
    head = {f"layers.0.{name}": tensor.flip(0) for name, tensor in layer.state_dict().items()}
    head["fc.weight"] = torch.randn(size, 2 * size, generator=torch.Generator().manual_seed(1)) / size**0.5
    head |= {f"{name}.weight": torch.zeros(size) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    tensors = model.state_dict() | {f"mtp.{name}": tensor for name, tensor in head.items()}
    model.save_pretrained(folder, state_dict=tensors, max_shard_size="500KB", save_original_format=False)
    return model


@pytest.mark.slow
@torch.inference_mode()
def test_the_head_s_first_draft_matches_transformers_after_an_image(tmp_path, monkeypatch):
    subject, image = Illustrated("qwen3.5", tmp_path, with_a_head(tmp_path)), random_image(40, 56)
    asked = SpeculativeConfig(method="mtp", num_speculative_tokens=1)
    sampling = Sampling(max_tokens=6, logprobs=1, logit_bias=((IMAGE_TOKEN, -100.0),))
    passes, draft = [], MTPDrafter.draft

    def recording(drafter, step, count, caches):
        known = step.input_batch.tokens[step.rows[0], : step.starts[0] + 1].long()
        drafter._pick = lambda logits, _: (passes.append((known, logits[0].clone())), logits.argmax(-1))[1]
        draft(drafter, step, count, caches)

    with start_ranks(EngineConfig(model=str(tmp_path), speculative_config=asked, **SETTINGS)) as group:
        monkeypatch.setattr(MTPDrafter, "draft", recording)
        completions = subject.generate(group, [[text(5), image, text(7, 1)]], sampling)
    assert passes and subject.worst_error(completions) < 1e-3

    head, model, pixels = HeadOracle(tmp_path)._head, subject.model, model_inputs("qwen3.5", [image])
    for known, logits in passes:
        tokens = known[None, :-1]
        kinds = (tokens == IMAGE_TOKEN).int()
        positions, _ = model.model.get_rope_index(tokens, kinds, pixels["image_grid_thw"])
        hidden = model.model(tokens, mm_token_type_ids=kinds, use_cache=False, **pixels).last_hidden_state
        output = head.forward_layer(0, hidden, positions, None, input_ids=known[None, 1:])
        assert (logits - model.lm_head(output[0, -1])).abs().max() < 1e-3
