"""A small tokenizer of each kind that models publish, and of the kinds that treat a text's ends in their own way."""

import string

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

_LETTERS = [*string.printable, "▁", "é", "\u0301", "雪"]
_MERGES = [("a", "b"), ("ab", "c"), ("<", "|"), (">", "<"), ("b", "<")]


def _bpe(space, alphabet, **options):
    merges = [*_MERGES, (space, "a"), (space, space), (space, "<")]
    names = dict.fromkeys(["<unk>", *alphabet, *(left + right for left, right in merges)])
    return models.BPE({name: token for token, name in enumerate(names)}, merges, **options)


def _bytes():
    return _bpe("Ġ", sorted(pre_tokenizers.ByteLevel.alphabet()))


def _pieces():
    return _bpe("▁", [*_LETTERS, *(f"<0x{byte:02X}>" for byte in range(256))], byte_fallback=True)


def _unigram():
    return models.Unigram([("<unk>", 0.0), *((name, -3.0) for name in _LETTERS), ("▁a", -1.0), ("ab", -2.0)], 0)


def _word_piece():
    names = ["<unk>", *_LETTERS, "ab", *(f"##{name}" for name in string.ascii_lowercase)]
    return models.WordPiece({name: token for token, name in enumerate(names)}, unk_token="<unk>")


_SPLIT = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+(?!\S)|\s+"), "isolated")
_WORDS = pre_tokenizers.Sequence([_SPLIT, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])
_SPACES = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
KINDS = {
    "qwen": (_bytes, normalizers.NFC(), _WORDS),
    "prefix-space": (_bytes, None, pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "llama-2": (_pieces, _SPACES, None),
    "space-at-the-start": (_pieces, None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "stripping": (_unigram, normalizers.Strip(), pre_tokenizers.Metaspace(prepend_scheme="always")),
    "word-piece": (_word_piece, normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()),
}


def make_kind(kind, added, frame="<s> $A"):
    model, normalizer, pre_tokenizer = KINDS[kind]
    tokenizer = Tokenizer(model())
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.add_tokens(added)
    ends = [(name, tokenizer.token_to_id(name)) for name in ("<s>", "</s>")]
    tokenizer.post_processor = processors.TemplateProcessing(frame, special_tokens=ends)
    return tokenizer
