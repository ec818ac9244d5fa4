"""A model's tokenizer and chat template. Safe to use from several threads."""

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from xpuray.request_error import RequestError, check_text
from xpuray.text.detokenizer import Detokenizer
from xpuray.text.pieces import Pieces
from xpuray_worker.config import ConfigError

_WAY_OUT = "Name one with --tokenizer, or work with token ids under --skip-tokenizer-init."


class Tokenizer:
    def __init__(self, loaded: Any) -> None:
        """Takes a transformers tokenizer, and calls its backend directly: the wrapper changes state on each call."""
        self._loaded = loaded
        self._backend: tokenizers.Tokenizer = loaded.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._reserved = {*inspect.signature(loaded.apply_chat_template).parameters, "self", "messages"}
        self.pieces = Pieces(self._backend)
        self.end_id: int | None = loaded.eos_token_id
        self.longest_token = max(map(len, self._backend.get_vocab()))

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        check_text("prompt", text)
        # Unlike `encode`, the batch call lets go of the GIL.
        return list(self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def decode(self, ids: Sequence[int]) -> str:
        detokenizer = Detokenizer(self.pieces, skip_special=False)
        return "".join(map(detokenizer.step, ids)) + detokenizer.flush()

    def token_name(self, token: int) -> str | None:
        name: str | None = self._backend.id_to_token(token)
        return name

    def render_chat(
        self,
        messages: list[dict[str, str]],
        variables: Mapping[str, Any],
        *,
        add_generation_prompt: bool,
        continue_final_message: bool,
    ) -> str:
        if not self._loaded.chat_template:
            raise RequestError(
                "This model has no chat template. Use /v1/completions, or serve it with a --tokenizer that has one.",
                "messages",
            )
        if reserved := sorted(self._reserved.intersection(variables)):
            raise RequestError(f"chat_template_kwargs cannot set {reserved[0]}.", "chat_template_kwargs")
        if "developer" not in str(self._loaded.chat_template):
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        try:
            text = self._loaded.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **variables,
            )
        except Exception as error:  # a template is a program, and may fail in any way on input it did not expect
            raise RequestError(f"The model's chat template refused the messages: {error}", "messages") from None
        return str(text)


def load_tokenizer(folder: Path) -> Tokenizer:
    # Importing transformers takes seconds, which a server that works with token ids alone is spared.
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # tokenizers raises the base class
        raise ConfigError(f"No tokenizer could be loaded from {folder}: {error}\n{_WAY_OUT}") from error
    # Without its files, transformers may build a tokenizer that knows only special tokens.
    if not hasattr(loaded, "backend_tokenizer") or len(loaded) <= len(loaded.added_tokens_decoder):
        raise ConfigError(f"{folder} has no tokenizer.json. {_WAY_OUT}")
    return Tokenizer(loaded)
