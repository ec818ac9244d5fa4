"""Turns texts, token ids and pairs into sequences that are pooled. The API and `LLM` share it."""

import hashlib
import itertools
import reprlib
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from msgspec import Meta

from xpuray.errors import RequestError, check_text
from xpuray.requests.checking import check_most, check_token_ids
from xpuray.requests.pooling_results import Pooled, PooledInput
from xpuray.text.framing import Frame, Ids, find_frame, share_room, tokenize_heads
from xpuray.text.reranker_prompt import RerankerPrompt
from xpuray.text.tokenizer import Tokenizer, require_tokenizer
from xpuray_worker.models.pooling import Pooler
from xpuray_worker.protocol.messages import Capacity, Pooling, Sampling
from xpuray_worker.protocol.tokens import pack

Priority = Annotated[int, Meta(ge=-(2**31), lt=2**31)]
Task = Literal["generate", "embed", "score"]

_OTHER_TOKENIZER = (
    "They may be of another tokenizer. Send texts instead: with LangChain's OpenAIEmbeddings, set "
    "check_embedding_ctx_length=False."
)
_NUM_TIKTOKEN_IDS = 100_277  # of cl100k_base, which LangChain takes for a model that it does not know
_Framed = tuple[memoryview, int | None]  # a prompt, and where its second token type starts


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """The names are vLLM's, and `prompt_name` is that of sentence-transformers. None leaves a choice to the model."""

    dimensions: int | None = None
    use_activation: bool | None = None  # whether a vector is normalized, or a score goes through its sigmoid
    truncate_prompt_tokens: int | None = None  # -1 keeps as many as fit
    add_special_tokens: bool = True
    prompt_name: str | None = None
    instruction: str | None = None  # for a reranker with a template
    cache_salt: str | None = None
    priority: Priority = 0


class PoolingProcessor:
    """Safe to use from several threads. Its methods raise `RequestError`."""

    def __init__(self, pooler: Pooler, tokenizer: Tokenizer | None, max_tokens: int | None = None) -> None:
        """`max_tokens` bounds those of one request."""
        self.pooler = pooler
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens
        self._requests = itertools.count(1)
        is_pair = pooler.task == "score"
        self._frame = find_frame(tokenizer, of_a_pair=is_pair) if tokenizer else Frame()
        self._template = RerankerPrompt(tokenizer) if tokenizer and is_pair and not pooler.is_encoder else None

    def embed(self, inputs: Sequence[Any], params: PoolingParams, capacity: Capacity) -> Pooled:
        """Each input is a text or a list of ids."""
        size = self._dimensions(params.dimensions)
        framed = self._frame_inputs(inputs, [f"input[{index}]" for index in range(len(inputs))], params, capacity)
        normalizes = self.pooler.normalize if params.use_activation is None else params.use_activation
        return Pooled(self._admit(framed, params), size, normalizes)

    def score(
        self, queries: Sequence[str], documents: Sequence[str], params: PoolingParams, capacity: Capacity
    ) -> Pooled:
        """One query goes with every document, and several go with one each. An embedder scores by the cosine."""
        if len(queries) not in (1, len(documents)):
            raise RequestError(
                f"There are {len(queries):,} queries and {len(documents):,} documents. Give one query, or one for each."
            )
        names = [f"query[{index}]" for index in range(len(queries))]
        names += [f"documents[{index}]" for index in range(len(documents))]
        texts = [*queries, *documents]
        for name, text in zip(names, texts, strict=True):
            if not isinstance(text, str):
                raise RequestError(f"{name} must be a text.", name)
        if self.pooler.task == "embed":
            framed = self._frame_inputs(texts, names, params, capacity)
            return Pooled(self._admit(framed, params), self._dimensions(params.dimensions), True, len(queries))
        prompt = self._prompt(params.prompt_name, has_ids=False)
        if self._template:
            params = replace(params, instruction=params.instruction or prompt)
            framed = self._fill_template(self._template, queries, documents, params, capacity)
        else:
            texts = [*(prompt + query for query in queries), *documents]
            framed = self._frame_pairs(self._prepare(texts, names, ""), len(queries), params, capacity)
        return Pooled(self._admit(framed, params), 1, self.pooler.sigmoid and params.use_activation is not False)

    def _frame_inputs(
        self, inputs: Sequence[Any], names: list[str], params: PoolingParams, capacity: Capacity
    ) -> Iterator[_Framed]:
        _refuse_instruction(params)
        frame = self._frame if params.add_special_tokens else Frame()
        room = _room(frame, params, capacity)
        places = [place for place, each in enumerate(inputs) if isinstance(each, str)]
        prefix = self._prompt(params.prompt_name, has_ids=len(places) < len(inputs))
        texts = self._prepare([inputs[place] for place in places], [names[place] for place in places], prefix)
        tokenized = self._tokenize(texts, capacity)
        is_doubted = params.add_special_tokens and self._tokenizer is not None and not _tells_ids_apart(frame)
        for name, each in zip(names, inputs, strict=True):
            if isinstance(each, str):
                ids = next(tokenized)
            else:
                ids = _inside_frame(name, each, frame, capacity, is_doubted=is_doubted)
            if len(ids) > room and params.truncate_prompt_tokens is None:
                raise _too_long(name, name, capacity)
            if not ids and not frame.size:
                raise RequestError(f"{name} is empty. Give at least one token.", name)
            yield frame.around(ids[:room]), None

    def _frame_pairs(
        self, texts: list[str], num_queries: int, params: PoolingParams, capacity: Capacity
    ) -> Iterator[_Framed]:
        _refuse_instruction(params)
        frame = self._frame
        room = _room(frame, params, capacity)
        queries, documents = (self._tokenize(part, capacity) for part in (texts[:num_queries], texts[num_queries:]))
        queries = itertools.repeat(next(queries)) if num_queries == 1 else queries
        for index, (query, document) in enumerate(zip(queries, documents, strict=False)):
            if len(query) + len(document) > room and params.truncate_prompt_tokens is None:
                raise _too_long(f"documents[{index}] with its query", f"documents[{index}]", capacity)
            first, second = share_room(len(query), len(document), room)
            start = None if frame.num_of_first_type is None else frame.num_of_first_type + first
            yield frame.around(query[:first], document[:second]), start

    def _fill_template(
        self,
        template: RerankerPrompt,
        queries: Sequence[str],
        documents: Sequence[str],
        params: PoolingParams,
        capacity: Capacity,
    ) -> Iterator[_Framed]:
        pairs = list(zip(itertools.cycle(queries), documents))
        num_chars = sum(len(query) + len(document) + len(params.instruction or "") for query, document in pairs)
        if self._max_tokens and num_chars > (most := 2 * self._max_tokens):  # the query is tokenized in every pair
            raise RequestError(f"The pairs have over {most:,} characters together. Send fewer at once.", "documents")
        # One token more than fits is enough to refuse a pair.
        limit = _room(Frame(), params, capacity) + (params.truncate_prompt_tokens is None)
        for index, (query, document) in enumerate(pairs):
            ids = template.encode(query, document, params.instruction, limit)
            if len(ids) > capacity.max_model_len:
                raise _too_long(f"documents[{index}] with its query", f"documents[{index}]", capacity)
            yield pack(ids), None

    def _prepare(self, texts: list[str], names: list[str], prefix: str) -> list[str]:
        for name, text in zip(names, texts, strict=True):
            check_text(name, text)
        return [(prefix + text).lower() if self.pooler.lowercase else prefix + text for text in texts]

    def _tokenize(self, texts: Sequence[str], capacity: Capacity) -> Iterator[Ids]:
        if texts:
            yield from tokenize_heads(require_tokenizer(self._tokenizer, "A text"), texts, capacity.max_model_len)

    def _admit(self, framed: Iterable[_Framed], params: PoolingParams) -> list[PooledInput]:
        check_text("cache_salt", params.cache_salt or "")
        salt = hashlib.blake2b(params.cache_salt.encode(), digest_size=16).digest() if params.cache_salt else b""
        request, inputs, num_tokens = next(self._requests), [], 0
        for prompt, start in framed:
            num_tokens += len(prompt)
            if self._max_tokens and num_tokens > self._max_tokens:
                raise RequestError(f"The inputs have over {self._max_tokens:,} tokens together. Send fewer at once.")
            pooling = Pooling(start, request)
            sampling = Sampling(max_tokens=1, cache_salt=salt, priority=params.priority, pooling=pooling)
            inputs.append(PooledInput(prompt, sampling))
        return inputs

    def _prompt(self, name: str | None, *, has_ids: bool) -> str:
        if name is None:
            return self.pooler.default_prompt
        if has_ids:
            raise RequestError("prompt_name goes with texts, not with token ids. Leave it out.", "prompt_name")
        if name not in self.pooler.prompts:
            known = f"Give {' or '.join(self.pooler.prompts)}, or leave" if self.pooler.prompts else "Leave"
            raise RequestError(f"This model has no prompt named {reprlib.repr(name)}. {known} it out.", "prompt_name")
        return self.pooler.prompts[name]

    def _dimensions(self, asked: int | None) -> int:
        pooler = self.pooler
        if asked is None or asked == pooler.size:
            return asked or pooler.dimensions or pooler.size
        if not pooler.is_matryoshka:
            raise RequestError(
                f"This model's vectors have {pooler.size} dimensions, and it does not say that they may be cut. Leave "
                """dimensions out, or serve it with --hf-overrides '{"is_matryoshka": true}'.""",
                "dimensions",
            )
        sizes = pooler.matryoshka_dimensions
        if asked not in (sizes or range(1, pooler.size)):
            allowed = f"one of {', '.join(map(str, sizes))}" if sizes else f"from 1 to {pooler.size}"
            raise RequestError(f"dimensions must be {allowed}, not {reprlib.repr(asked)}.", "dimensions")
        return asked


def check_task(pooler: Pooler | None, asked: Task, ways: Mapping[Task, str]) -> None:
    """`ways` says how this caller asks for each task."""
    if asked in (("generate",) if pooler is None else (pooler.task, "score")):
        return
    if pooler is None:
        can = f"generates text, for {ways['generate']}. Use an embedding model or a reranker"
        can += ". A Qwen3-Reranker without modules.json needs --convert classify" if asked == "score" else ""
    elif pooler.task == "embed":
        can = f"gives embeddings, and scores by their cosine. Use {ways['embed']} or {ways['score']}"
    else:
        can = f"scores pairs of texts. Use {ways['score']}"
    lack = {"generate": "no text", "embed": "no embeddings", "score": "no scores"}[asked]
    raise RequestError(f"This model gives {lack}. It {can}.", "model", code="unsupported_parameter")


def _room(frame: Frame, params: PoolingParams, capacity: Capacity) -> int:
    """For the tokens inside the frame."""
    most = params.truncate_prompt_tokens
    if most is None or most == -1:
        return max(capacity.max_model_len - frame.size, 0)
    if check_most("truncate_prompt_tokens", most, capacity.max_model_len, frame.size + 1) <= frame.size:
        message = f"truncate_prompt_tokens must be at least {frame.size + 1}, or -1 to keep as much as fits."
        raise RequestError(message, "truncate_prompt_tokens")
    return most - frame.size


def _tells_ids_apart(frame: Frame) -> bool:
    """One low id does not: Gemma's first token, 2, is tiktoken's for the # that begins a Markdown text."""
    return frame.size > 1 or any(token >= _NUM_TIKTOKEN_IDS for token in (*frame.before, *frame.after))


def _inside_frame(name: str, given: Any, frame: Frame, capacity: Capacity, *, is_doubted: bool) -> Ids:
    """LangChain sends tiktoken's ids by default, which would give a wrong vector with no error."""
    try:
        ids = frame.strip(array("i", check_token_ids(name, given, capacity.vocab_size)))
    except RequestError as error:
        raise RequestError(f"{error} {_OTHER_TOKENIZER}", name) from None
    if ids is None or is_doubted:
        raise RequestError(
            f"The ids of {name} lack special tokens that would show them to be this model's. {_OTHER_TOKENIZER} "
            "If they are meant as they are, set add_special_tokens to false.",
            name,
        )
    return ids


def _refuse_instruction(params: PoolingParams) -> None:
    if params.instruction is not None:
        raise RequestError("This model takes no instruction. Leave it out.", "instruction")


def _too_long(what: str, param: str, capacity: Capacity) -> RequestError:
    return RequestError(
        f"This model's maximum context length is {capacity.max_model_len} tokens, and {what} has more. "
        "Shorten it, or set truncate_prompt_tokens to -1 to cut it.",
        param,
        code="context_length_exceeded",
    )
