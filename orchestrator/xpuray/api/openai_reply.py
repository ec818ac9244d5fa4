"""What OpenAI's two protocols share in an answer: the envelope, usage and the framing of events."""

import time
import uuid
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from msgspec.json import encode

from xpuray.api.bodies import GenerationBody
from xpuray.api.logprobs import LogprobWriter
from xpuray.choice import Choice, Delta
from xpuray.text.tokenizer import Tokenizer


class OpenAIReply(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: GenerationBody, model: str, choices: list[Choice], tokenizer: Tokenizer | None) -> None:
        self._choices = choices
        self._logprobs = LogprobWriter(tokenizer, as_ids=body.return_tokens_as_token_ids)
        self._with_token_ids = body.return_token_ids or tokenizer is None
        self._envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._event_head = b'data: %b,"choices":[' % encode(self._envelope)[:-1]
        self._usage_at_end = bool(body.stream_options.include_usage)
        self._usage_throughout = bool(body.stream_options.continuous_usage_stats)
        # A prompt counts once, however many choices it has.
        self._num_prompt_tokens = sum(len(choice.prompt) for choice in choices[:: body.n])
        self._num_completion_tokens = 0
        self._num_cached_tokens = 0
        self._n = body.n
        self._opened = False

    @abstractmethod
    def _content(self, index: int, choice: Choice, delta: Delta) -> dict[str, Any]:
        """The protocol's own fields of one entry in `choices`."""

    def _about_prompt(self) -> dict[str, Any]:
        """Top-level fields for the whole body, or for the first event."""
        return {}

    def whole(self) -> dict[str, Any]:
        entries = [self._entry(index) for index in range(len(self._choices))]
        return self._envelope | {"choices": entries, "usage": self._usage()} | self._about_prompt()

    def event(self, index: int) -> bytes:
        entry = encode(self._entry(index))
        if self._opened and not self._usage_throughout:
            return b"%b%b]}\n\n" % (self._event_head, entry)
        more = {"usage": self._usage() if self._usage_throughout else None}
        if not self._opened:
            more |= self._about_prompt()
            self._opened = True
        return b"%b%b],%b\n\n" % (self._event_head, entry, encode(more)[1:])

    def last_events(self) -> bytes:
        usage = b'%b],"usage":%b}\n\n' % (self._event_head, encode(self._usage())) if self._usage_at_end else b""
        return usage + b"data: [DONE]\n\n"

    def _entry(self, index: int) -> dict[str, Any]:
        choice = self._choices[index]
        delta = choice.take()
        self._num_completion_tokens += len(choice.token_ids) - delta.start
        if delta.is_first and index % self._n == 0:
            self._num_cached_tokens += choice.num_cached_tokens
        entry = self._content(index, choice, delta)
        entry["finish_reason"] = choice.finish_reason
        if choice.finish_reason:
            entry["stop_reason"] = choice.stop_reason
        if self._with_token_ids:
            entry["token_ids"] = choice.token_ids[delta.start :]
        return entry

    def _usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_completion_tokens,
            "total_tokens": self._num_prompt_tokens + self._num_completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._num_cached_tokens},
        }
