import pytest
from tokenizers import Tokenizer, decoders, models, normalizers


@pytest.fixture(scope="session")
def byte_level(small_model):
    return Tokenizer.from_file(f"{small_model}/tokenizer.json")


@pytest.fixture(scope="session")
def sentencepiece():
    """Built as Llama 2's and Mistral's are: a marker for spaces, a space put first, and bytes for the rest."""
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "é", "▁a", "ab", "▁▁"]
    vocabulary = {name: token for token, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("a", "b"), ("▁", "▁")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.add_special_tokens(["<|im_end|>"])
    return tokenizer
