"""Reads a request's JSON, and the fields that the OpenAI protocols have in common."""

import dataclasses
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Struct, field

from xpuray.api.aliases import resolve_aliases
from xpuray.api.limits import check_json_limits
from xpuray.api.reading import NotReadyError
from xpuray.api.unsupported import refuse_unsupported
from xpuray.errors import RequestError
from xpuray.images.image import Image
from xpuray.images.loader import RequestImages
from xpuray.lora.registry import Served
from xpuray.requests.chatting import Answer, Chat
from xpuray.requests.pooling import PoolingProcessor
from xpuray.requests.sampling_params import FIELD_TYPES, SamplingParams, StructuredOutputsParams, check_field
from xpuray.text.conversation import Conversation
from xpuray_worker.protocol.messages import Capacity

MAX_REQUEST_ID_LENGTH = 256  # it is repeated in every event


@dataclass(frozen=True, slots=True)
class Context:
    """What a protocol needs to translate one request."""

    model: Served
    chat: Chat
    capacity: Capacity
    request_id: str | None = None  # from the X-Request-Id header
    caller: bytes = b""  # the digest of its API key
    found: list[RequestImages] = dataclasses.field(default_factory=list)  # at most one; a second translation shares it
    pooling: PoolingProcessor | None = None  # if the model gives embeddings or scores

    def reply_id(self, from_body: str | None) -> str:
        """The body's comes first, because Serve's proxy makes up a header for a request that has none."""
        request_id = from_body or self.request_id or uuid.uuid4().hex
        if len(request_id) > MAX_REQUEST_ID_LENGTH:
            raise RequestError(f"request_id may have at most {MAX_REQUEST_ID_LENGTH} characters.", "request_id")
        return request_id

    def admit(self, conversation: Conversation, params: SamplingParams, *, cap: bool = False) -> list[Answer]:
        adapter, images = self.model.adapter, self._images(conversation, params)
        return self.chat.admit(
            conversation, params, self.capacity, adapter, cap_max_tokens=cap, caller=self.caller, images=images
        )

    def prompt(self, conversation: Conversation) -> memoryview:
        return self.chat.prompt(conversation, self.capacity, self.caller, self._images(conversation, None))

    def encode(self, text: str, params: SamplingParams | None, *, add_special_tokens: bool) -> memoryview:
        return self.chat.input_processor.encode(
            text, self.capacity, params, add_special_tokens=add_special_tokens, caller=self.caller
        )

    def _images(self, conversation: Conversation, params: SamplingParams | None) -> list[Image]:
        if not conversation.images:
            return []
        if not self.found:
            self.found.append(
                self.chat.input_processor.find_images(conversation.images, self.capacity, params, self.caller)
            )
        if not self.found[0].is_loaded:
            raise NotReadyError(self.found[0].load)
        return self.found[0].images


class Body(Struct, kw_only=True):
    is_completion_protocol: ClassVar[bool] = True  # false in messages and responses, which refuse other fields
    sampling_fields: ClassVar[frozenset[str]] = frozenset()  # those of `SamplingParams` that the route takes

    model: str | None = None

    @classmethod
    def known_fields(cls) -> frozenset[str]:
        return cls.sampling_fields.union(cls.__struct_fields__) - {"sampling"}


class ConstrainedBody(Body, kw_only=True):
    """With llama.cpp's two constraints, which its clients send on every route that generates."""

    grammar: str | None = None
    json_schema: dict[str, Any] | bool | None = None
    sampling: SamplingParams = field(default_factory=SamplingParams)  # in the JSON, its fields stand beside these


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Struct):
    schema: dict[str, Any] | bool
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema is enforced either way


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    schema: dict[str, Any] | bool | None = None  # where llama.cpp has it


class StructuredOutputs(StructuredOutputsParams, kw_only=True, forbid_unknown_fields=True):
    """A misspelt key is refused, as it would otherwise give free text with a 200."""

    disable_additional_properties: bool | None = None
    disable_fallback: bool | None = None  # there is one backend, so nothing to fall back to
    structural_tag: Any = None


class GenerationBody(ConstrainedBody, kw_only=True):
    # The rest are read by each route in its own way, or only `LLM` has them.
    sampling_fields = frozenset(FIELD_TYPES) - {"max_tokens", "logprobs", "thinking_token_budget", "detokenize"}

    request_id: str | None = None
    stream: bool = False
    stream_options: StreamOptions = field(default_factory=StreamOptions)
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    return_tokens_as_token_ids: bool = False
    return_token_ids: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: str | dict[str, Any] | bool | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    guided_decoding_backend: str | None = None

    def sampling_params(self, *, echo: bool = False) -> SamplingParams:
        is_scored = self.sampling.prompt_logprobs is not None
        if self.stream and is_scored:
            raise RequestError("prompt_logprobs cannot be streamed. Set stream to false.", "prompt_logprobs")
        max_tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        if max_tokens == 0 and not echo and not is_scored:
            raise RequestError("max_tokens must be at least 1, unless echo or prompt_logprobs is set.", "max_tokens")
        return replace(self.sampling, max_tokens=max_tokens)


AnyBody = TypeVar("AnyBody", bound=Body)


@contextmanager
def renaming(**names: str) -> Iterator[None]:
    """Words a refusal of a field of `SamplingParams` with the name that the caller used."""
    try:
        yield
    except RequestError as error:
        if error.param not in names:
            raise
        name = names[error.param]
        message = re.sub(rf"^{error.param}(\.\w+)?", name, str(error)) if name != error.param else str(error)
        raise RequestError(message, name, status=error.status, code=error.code) from None


def parse_body(data: bytearray, kind: type[AnyBody]) -> AnyBody:
    """Null means the same as absent. Hints, and fields that no protocol knows, are passed over."""
    check_json_limits(data)
    try:
        fields = msgspec.json.decode(data, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError(f"The body must be a JSON object, in UTF-8 with no lone surrogates: {error}.") from None
    fields = {name: value for name, value in fields.items() if value is not None and name != "sampling"}
    known = kind.known_fields()
    fields = resolve_aliases(fields, known)
    refuse_unsupported(fields, known, is_completion_protocol=kind.is_completion_protocol)
    try:
        body = msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        named = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"field `(\w+)`", str(error))
        raise RequestError(f"{str(error).replace('`$.', '`')}.", named[1] if named else None) from None
    if isinstance(body, ConstrainedBody):
        given = (name for name in fields if name in kind.sampling_fields)
        body.sampling = SamplingParams(**{name: check_field(name, fields[name]) for name in given})
    return body
