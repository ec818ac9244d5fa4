import pytest
from hypothesis import given
from hypothesis import strategies as st

from xpuray.text.detokenizer import Detokenizer
from xpuray.text.pieces import Pieces

texts = st.lists(st.sampled_from(["a", "ab", " ", " a", "é", "雪", "🦉", "\n", "\ufffd", "<|im_end|>"])).map("".join)
# Special tokens and single bytes come first in this vocabulary, and the last ids lie beyond it.
any_ids = st.lists(st.integers(0, 260) | st.integers(0, 49160))


def in_two_parts(tokenizer, ids, cut, skip_special):
    """The text of ids[:cut], and then that of the rest as the output of this prompt."""
    pieces = Pieces(tokenizer)
    prompt = Detokenizer(pieces, skip_special=skip_special)
    output = Detokenizer(pieces, ids[:cut], skip_special=skip_special)
    return "".join([*map(prompt.step, ids[:cut]), *map(output.step, ids[cut:]), output.flush()])


@pytest.mark.parametrize("family", ["byte_level", "sentencepiece"])
@given(text=texts, cut=st.integers(0, 12), skip_special=st.booleans())
def test_any_split_of_a_texts_tokens_gives_the_whole_decoding(
    byte_level, sentencepiece, family, text, cut, skip_special
):
    tokenizer = byte_level if family == "byte_level" else sentencepiece
    ids = tokenizer.encode(text).ids
    assert in_two_parts(tokenizer, ids, cut, skip_special) == tokenizer.decode(ids, skip_special_tokens=skip_special)


@given(ids=any_ids, cut=st.integers(0, 12), skip_special=st.booleans())
def test_any_tokens_give_the_whole_decoding_even_when_they_are_not_utf8(byte_level, ids, cut, skip_special):
    assert in_two_parts(byte_level, ids, cut, skip_special) == byte_level.decode(ids, skip_special_tokens=skip_special)


def test_every_token_of_a_real_vocabulary_decodes_as_the_tokenizer_has_it(byte_level):
    pieces, ids = Pieces(byte_level), range(byte_level.get_vocab_size())
    expected = [byte_level.decode([token], skip_special_tokens=False) for token in ids]
    assert [pieces[token].decode(errors="replace") for token in ids] == expected


def test_a_stray_byte_token_spares_the_character_before_it(sentencepiece):
    assert in_two_parts(sentencepiece, [*"雪".encode(), 0xFF, ord("x")], 0, True) == "雪\ufffdx"
