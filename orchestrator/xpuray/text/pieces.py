"""The bytes that each token stands for."""

import re

import tokenizers

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible byte as itself, and the others, in order, as the characters from U+0100."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    hidden = sorted(set(range(256)) - visible)
    return {chr(byte): byte for byte in visible} | {chr(0x100 + place): byte for place, byte in enumerate(hidden)}


_BYTE_OF = _byte_level_alphabet()


class Pieces(dict[int, bytes]):
    """From a token id to what it adds in the middle of a text, learnt from the tokenizer's decoder on first use.

    An id that the tokenizer lacks, as in a padded vocabulary, adds nothing.
    """

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        super().__init__()
        self._backend = backend
        self._anchor: list[int] = backend.encode("a", add_special_tokens=False).ids
        self._anchor_length = len(self._decode(self._anchor))
        added = backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token for token, entry in added.items() if entry.special)

    def __missing__(self, token: int) -> bytes:
        text = self._decode([*self._anchor, token])[self._anchor_length :]
        piece = self[token] = self._part_of_character(token, text) if "\ufffd" in text else text.encode()
        return piece

    def opening(self, token: int) -> bytes:
        """What the token adds at the start of a text, where SentencePiece drops a space."""
        text = self._decode([token])
        return self[token] if "\ufffd" in text else text.encode()

    def _decode(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))

    def _part_of_character(self, token: int, text: str) -> bytes:
        name = self._backend.id_to_token(token) or ""
        if byte := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        if all(character in _BYTE_OF for character in name):
            return bytes(_BYTE_OF[character] for character in name)
        return text.encode()  # the token really is U+FFFD
