import pytest

from tests.support.image_chats import make_chat_checkpoint, parts_of, reference_logprobs, reference_prompt
from tests.support.tiny_vision import UNIFIED, random_image
from xpuray import LLM, SamplingParams


@pytest.mark.parametrize(
    "kind", ["qwen3.5", *(pytest.param(each, marks=pytest.mark.slow) for each in ("gemma4", UNIFIED))]
)
def test_a_pil_image_and_a_url_give_the_logprobs_of_transformers(tmp_path, kind):
    model, images = make_chat_checkpoint(tmp_path, kind), [random_image(24, 40), random_image(50, 30, 1)]
    content = [{"type": "image_pil", "image_pil": images[0]}, *parts_of("and", images[1])]
    messages = [{"role": "user", "content": content}]
    with LLM(tmp_path, device="cpu", dtype="float32", max_model_len=256) as llm:
        [result] = llm.chat(messages, SamplingParams(temperature=0, max_tokens=4, logprobs=0), use_tqdm=False)
        with pytest.raises(ValueError, match=r"Give it to LLM\("):
            llm.chat(messages, mm_processor_kwargs={"max_pixels": 1024})
    plain = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "and"}, {"type": "image"}]}]
    [output], prompt = result.outputs, reference_prompt(tmp_path, kind, plain, images)
    assert result.prompt_token_ids == prompt
    got = [scores[token].logprob for token, scores in zip(output.token_ids, output.logprobs, strict=True)]
    assert got == pytest.approx(reference_logprobs(model, kind, prompt, output.token_ids, images), abs=1e-3)
