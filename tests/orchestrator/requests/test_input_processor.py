import pytest

from xpuray import SamplingParams
from xpuray.config.settings import Settings
from xpuray.errors import RequestError
from xpuray.requests.input_processor import InputProcessor
from xpuray_worker.protocol.messages import Capacity


@pytest.fixture(scope="module")
def input_processor(small_model):
    return InputProcessor(Settings(model=small_model))


def context(length):
    return Capacity(
        max_model_len=length, max_num_seqs=1, max_num_batched_tokens=1, block_size=16, num_pages=1, vocab_size=49_152
    )


def test_ten_times_a_long_context_is_refused_after_about_one_context_is_tokenized(input_processor, monkeypatch):
    text, lengths, encode = " the" * 10 * 2**17, [], input_processor.tokenizer.encode

    def counting(text, **options):
        lengths.append(len(text))
        return encode(text, **options)

    monkeypatch.setattr(input_processor.tokenizer, "encode", counting)
    with pytest.raises(RequestError, match=f"{2**17} tokens, and the prompt, of {len(text)} characters") as refusal:
        input_processor.encode(text, context(2**17), SamplingParams())
    assert refusal.value.code == "context_length_exceeded"
    assert sum(lengths) < len(text) / 8


def test_a_text_that_just_fits_is_not_refused_for_the_tokens_that_slices_cut(input_processor):
    text = " international" * 20_000
    ids = input_processor.tokenizer.encode(text, add_special_tokens=True)
    assert input_processor.encode(text, context(len(ids)), SamplingParams()).tolist() == ids


@pytest.mark.parametrize("params", [None, SamplingParams(truncate_prompt_tokens=8)])
def test_a_text_that_is_only_counted_or_is_truncated_may_pass_the_context(input_processor, params):
    assert len(input_processor.encode(" the" * 20_000, context(2000), params)) == 20_000
