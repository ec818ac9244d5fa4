"""`/v1/completions`."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from xpuray.api import reply_size
from xpuray.api.bodies import Context, GenerationBody, renaming
from xpuray.api.generation import Generation
from xpuray.api.openai_reply import OpenAIReply
from xpuray.api.structure import read_structure
from xpuray.errors import RequestError
from xpuray.requests.output_processor import Delta, OutputProcessor
from xpuray.requests.sampling_params import SamplingParams
from xpuray.text.detokenizer import Detokenizer
from xpuray.text.tokenizer import Tokenizer
from xpuray_worker.protocol.messages import Logprobs

MAX_CHOICES = 1024
DEFAULT_MAX_TOKENS = 16


class CompletionBody(GenerationBody, kw_only=True):
    sampling_fields = GenerationBody.sampling_fields | {"logprobs"}

    prompt: str | list[str | int | list[int]]
    echo: bool = False
    add_special_tokens: bool = True


class _Echo(NamedTuple):
    text: str
    offsets: Sequence[int]  # of the prompt's tokens


def translate(body: CompletionBody, context: Context) -> Generation:
    input_processor, capacity = context.chat.input_processor, context.capacity
    prompts, n = _split(body.prompt), body.sampling.n
    if len(prompts) * n > MAX_CHOICES:
        message = f"{len(prompts):,} prompts with n={n} are over the limit of {MAX_CHOICES:,} choices in a request."
        raise RequestError(message, "prompt")
    params = body.sampling_params(echo=body.echo)
    if body.echo and params.logprobs is not None:
        params.prompt_logprobs = max(params.logprobs, params.prompt_logprobs or 0)
    structure_field, params.structured_outputs = read_structure(body)
    uses_default_limit = params.max_tokens is None
    choices: list[OutputProcessor] = []
    as_given: list[str | None] = []
    for prompt in prompts:
        is_text = isinstance(prompt, str)
        ids = context.encode(prompt, params, add_special_tokens=body.add_special_tokens) if is_text else prompt
        if uses_default_limit:
            params.max_tokens = _default_limit(params, len(ids), capacity.max_model_len)
        with renaming(structured_outputs=structure_field):
            like = choices[0].sampling if choices else None
            choices += input_processor.admit(ids, params, capacity, context.model.adapter, like=like)
        as_given.append(prompt if is_text and len(choices[-1].prompt) == len(ids) else None)
    reply_size.bound_reply(choices, _token_bytes(body, params.prompt_logprobs), may_shorten=False)
    echoes = [
        _echo(given, choice.prompt, input_processor.tokenizer, params.skip_special_tokens)
        for given, choice in zip(as_given, choices[::n], strict=True)
        if body.echo
    ]
    return Generation(choices, _CompletionReply(body, context, choices, echoes), body.stream)


def _token_bytes(body: CompletionBody, num_prompt_top: int | None) -> reply_size.TokenBytes:
    """`num_prompt_top` is what the engine reports, which may be more than either field shows."""
    ids, short = reply_size.ID_BYTES * body.return_token_ids, reply_size.SHORT_SCORE_BYTES
    written = reply_size.TEXT_BYTES + reply_size.score_bytes(body.sampling.logprobs, short)
    is_scored = body.sampling.prompt_logprobs is not None
    scored = reply_size.score_bytes(num_prompt_top, reply_size.LONG_SCORE_BYTES) * is_scored
    return reply_size.TokenBytes(prompt=written * body.echo + ids + scored, output=written + ids)


def _default_limit(params: SamplingParams, num_prompt_tokens: int, max_model_len: int) -> int:
    """OpenAI's default, raised to `min_tokens` and lowered to the room that the prompt leaves."""
    if (most := params.truncate_prompt_tokens) is not None:
        num_prompt_tokens = min(num_prompt_tokens, max(most, 1))  # with -1 it is the prompt that gives way
    return max(min(max(DEFAULT_MAX_TOKENS, params.min_tokens), max_model_len - num_prompt_tokens), 1)


def _split(prompt: str | list[Any]) -> list[Any]:
    """The request's prompts, each a text or a list of ids."""
    if isinstance(prompt, str) or all(isinstance(item, int) for item in prompt):
        return [prompt]
    if any(isinstance(item, int) for item in prompt):
        raise RequestError("prompt must be a text, a list of token ids, or a list of either.", "prompt")
    return prompt


def _echo(given: str | None, ids: Sequence[int], tokenizer: Tokenizer | None, skip_special: bool) -> _Echo:
    """`given` is the prompt as the caller wrote it, or None if it came as ids or was truncated."""
    if tokenizer is None:
        return _Echo("", array("i", [0]) * len(ids))
    pieces = tokenizer.pieces
    detokenizer = Detokenizer(pieces, skip_special=skip_special or given is not None)
    parts = list(map(detokenizer.step, ids))
    text = "".join(parts) if given is None else given
    offsets, offset = array("i"), 0
    for token, part in zip(ids, parts, strict=True):
        offsets.append(offset)
        # A special token takes up room if the caller wrote it, and none if the tokenizer added it.
        if given is not None and token in pieces.special_ids and given.startswith(pieces[token].decode(), offset):
            part = pieces[token].decode()
        offset = min(offset + len(part), len(text))
    return _Echo(text, offsets)


class _CompletionReply(OpenAIReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, body: CompletionBody, context: Context, choices: list[OutputProcessor], echoes: list[_Echo]
    ) -> None:
        super().__init__(body, context, choices)
        self._num_top = body.sampling.logprobs
        self._echoes = echoes

    def _take(self, index: int) -> tuple[Delta, dict[str, Any]]:
        choice = self._choices[index]
        delta = choice.take()
        echo = self._echoes[index // self._n] if self._echoes else None
        entry: dict[str, Any] = {"index": index, "text": delta.text, "logprobs": None}
        entry["finish_reason"] = choice.finish_reason
        if self._num_top is not None:
            entry["logprobs"] = self._scores(choice, delta, echo, self._num_top)
        if delta.is_first:
            if echo:
                entry["text"] = echo.text + delta.text
            if self._with_prompt_ids:
                entry["prompt_token_ids"] = list(choice.prompt)
            if self._num_prompt_top is not None:
                entry["prompt_logprobs"] = self._logprobs.for_prompt(choice, self._num_prompt_top)
        return delta, entry

    def _scores(self, choice: OutputProcessor, delta: Delta, echo: _Echo | None, num_top: int) -> dict[str, Any]:
        ids = list(choice.token_ids[delta.start :])
        logprobs: list[Logprobs | None] = [*choice.logprobs[delta.start :]]
        offsets = [offset + (len(echo.text) if echo else 0) for offset in choice.text_offsets[delta.start :]]
        if echo and delta.is_first:
            ids, offsets = [*choice.prompt, *ids], [*echo.offsets, *offsets]
            logprobs = [None, *choice.prompt_logprobs, *logprobs]
        return self._logprobs.for_completion(ids, logprobs, offsets, num_top)
