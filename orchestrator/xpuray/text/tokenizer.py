"""A model's tokenizer and chat template. Safe to use from several threads."""

import copy
import inspect
import os
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from xpuray.config.settings import Settings
from xpuray.errors import RequestError, check_text
from xpuray.text.detokenizer import Detokenizer
from xpuray.text.pieces import Pieces
from xpuray.text.preambles import render_with_preambles
from xpuray.text.rendering import render
from xpuray.text.tekken_template import tekken_template
from xpuray_worker.config import ConfigError
from xpuray_worker.loading.tekken import is_tekken_only, read_tekken
from xpuray_worker.loading.tokenizer_files import check_tokenizer, load_pretrained


class Tokenizer:
    def __init__(self, loaded: Any) -> None:
        """Takes a transformers tokenizer, and calls its backend directly: the wrapper changes state on each call."""
        self._loaded = loaded
        self.backend: tokenizers.Tokenizer = loaded.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self._reserved = {*inspect.signature(loaded.apply_chat_template).parameters, "self", "messages"}
        self.added_tokens = {entry.content: token for token, entry in self.backend.get_added_tokens_decoder().items()}
        self.pieces = Pieces(self.backend)
        self.end_id: int | None = loaded.eos_token_id
        self.longest_token = max(map(len, self.backend.get_vocab()))

    @property
    def template(self) -> str | None:
        """Of several named templates, the one that renders a request with tools."""
        given = self._loaded.chat_template
        return (given.get("tool_use") or given.get("default") if isinstance(given, dict) else given) or None

    @property
    def template_text(self) -> str:
        """Spells the added tokens that a chat is likely to hold."""
        return f"{self._loaded.bos_token or ''} {self._loaded.eos_token or ''} {self.template or ''}"

    def copy_for_caller(self) -> Any:
        """The transformers tokenizer. A copy, since a call that truncates or pads would change this one's backend."""
        return copy.deepcopy(self._loaded)

    def special_id(self, text: str) -> int | None:
        """The id of the added token with this text, if there is one."""
        return self.added_tokens.get(text)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        check_text("prompt", text)
        # Unlike `encode`, the batch call lets go of the GIL.
        return list(self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def decode(self, ids: Sequence[int]) -> str:
        detokenizer = Detokenizer(self.pieces, skip_special=False)
        return "".join(map(detokenizer.step, ids)) + detokenizer.flush()

    def require_template(self) -> None:
        if self.template is None:
            message = "This model has no chat template. Use /v1/completions, or serve it with --chat-template."
            raise RequestError(message, "messages")

    def reserved_among(self, variables: Mapping[str, Any]) -> str | None:
        """A name that would be taken for an argument of transformers, and not reach the template."""
        return min(self._reserved.intersection(variables), default=None)

    def render_chat(
        self,
        messages: Sequence[dict[str, Any]],
        variables: Mapping[str, Any],
        *,
        add_generation_prompt: bool,
        continue_final_message: bool,
        tools: list[dict[str, Any]] | None = None,
        swap: tuple[str, str] | None = None,
    ) -> str:
        """With `swap`, the template writes the second text wherever it would write the first."""
        self.require_template()
        if reserved := self.reserved_among(variables):
            raise RequestError(f"chat_template_kwargs cannot set {reserved}.", "chat_template_kwargs")

        def run(marked: Sequence[dict[str, Any]]) -> str:
            given = {**variables, "tools": tools, "add_generation_prompt": add_generation_prompt}
            source = self._loaded.get_chat_template(None, tools)
            source = source.replace(*swap) if swap else source
            if continue_final_message:
                return str(
                    self._loaded.apply_chat_template(
                        list(marked), chat_template=source, tokenize=False, continue_final_message=True, **given
                    )
                )
            return render(source, marked, self._loaded.special_tokens_map | given)

        try:
            return render_with_preambles(run, messages)
        except Exception as error:  # a template is a program, and may fail in any way on input it did not expect
            raise RequestError(f"The model's chat template refused the messages: {error}", "messages") from None


def require_tokenizer(tokenizer: Tokenizer | None, param: str) -> Tokenizer:
    if tokenizer is None:
        raise RequestError(f"{param} needs a tokenizer, but with skip_tokenizer_init only token ids work.", param)
    return tokenizer


def load_tokenizer(folder: Path, settings: Settings | None = None) -> Tokenizer:
    template = _read_template(settings.chat_template) if settings and settings.chat_template is not None else None
    trusts = bool(settings and settings.trust_remote_code)
    check_tokenizer(folder, trust_remote_code=trusts)
    loaded = load_pretrained(folder, trust_remote_code=trusts)
    if not loaded.chat_template and is_tekken_only(folder):
        loaded.chat_template = tekken_template(read_tekken(folder).config.version, loaded.get_added_vocab())
    if template is not None:
        loaded.chat_template = template
        _check_syntax(loaded)
    return Tokenizer(loaded)


def _read_template(given: str) -> str:
    path = os.path.expanduser(given)
    if not os.path.exists(path):
        if "{{" in given or "{%" in given:
            return given
        raise ConfigError(
            f"--chat-template is {reprlib.repr(given)}, which is neither a file nor a Jinja template. Check the path."
        )
    try:
        template = Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"--chat-template {given} cannot be read: {error}. Name a text file in UTF-8.") from None
    if not template.strip():
        raise ConfigError(f"--chat-template {given} is empty. Leave the flag out to use the model's template.")
    return template


def _check_syntax(loaded: Any) -> None:
    from jinja2 import TemplateSyntaxError

    try:
        loaded.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
    except TemplateSyntaxError as error:
        raise ConfigError(f"--chat-template is not valid Jinja, at line {error.lineno}: {error.message}") from None
    except Exception:  # it compiled, and may rightly want other messages or variables than these
        return
