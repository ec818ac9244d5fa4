"""`/v1/embeddings`, `/v1/rerank` and `/v1/score`, in vLLM's shapes."""

import asyncio
import base64
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from fastapi import Response
from msgspec import Meta, Struct
from starlette.types import Receive, Scope, Send

from xpuray.api.bodies import Body, Context
from xpuray.api.errors import json_response
from xpuray.api.generation import KEEP_ALIVE_S, unless_disconnected
from xpuray.api.trace import Usage, trace_of
from xpuray.api.unsupported import unsupported
from xpuray.errors import OverloadedError, RequestError
from xpuray.requests.checking import check_count
from xpuray.requests.pooling import PoolingParams, PoolingProcessor, Priority
from xpuray.requests.pooling_results import Pooled
from xpuray.supervision.service import TokenService, TokenStream

MAX_INPUTS = 4096  # as many as the queue holds by default
MAX_VALUES = 2048 * 4096  # in the vectors of one request: OpenAI's most inputs, from the widest models
MAX_HELD_TEXT_BYTES = 256 * 2**20  # the largest body's texts take up to four times its size


class PoolingBody(Body, kw_only=True):
    request_id: str | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["right"] = "right"
    use_activation: bool | None = None
    cache_salt: str | None = None
    priority: Priority = 0

    def params(self, **more: Any) -> PoolingParams:
        shared = ("truncate_prompt_tokens", "use_activation", "cache_salt", "priority")
        given = {name: value for name, value in more.items() if value is not None}
        return PoolingParams(**given | {name: value for name in shared if (value := getattr(self, name)) is not None})


class EmbeddingBody(PoolingBody, kw_only=True):
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "native"
    dimensions: int | None = None
    normalize: bool | None = None  # the older name of use_activation
    add_special_tokens: bool = True
    prompt_name: str | None = None


class Document(Struct):
    text: str


class PairsBody(PoolingBody, kw_only=True):
    activation: bool | None = None  # the older name of use_activation
    instruction: str | None = None
    max_tokens_per_query: int = 0
    max_tokens_per_doc: int = 0

    def score(self, queries: list[str], documents: list[str], context: Context) -> Pooled:
        for name in ("max_tokens_per_query", "max_tokens_per_doc"):
            if 0 < getattr(self, name) < context.capacity.max_model_len:
                raise unsupported(name)
        _check_inputs("documents", documents, context)
        params = self.params(use_activation=self.activation, instruction=self.instruction)
        return _processor(context).score(queries, documents, params, context.capacity)


class RerankBody(PairsBody, kw_only=True):
    query: str
    documents: str | list[str | Document]
    top_n: Annotated[int, Meta(ge=0)] = 0
    return_documents: bool = True


class ScoreBody(PairsBody, kw_only=True):
    """vLLM has several names for each side."""

    queries: str | list[str] | None = None
    text_1: str | list[str] | None = None
    data_1: str | list[str] | None = None
    documents: str | list[str] | None = None
    items: str | list[str] | None = None
    text_2: str | list[str] | None = None
    data_2: str | list[str] | None = None

    def side(self, *names: str) -> list[str]:
        given = [value for name in names if (value := getattr(self, name)) is not None]
        if len(given) != 1:
            raise RequestError(f"Give exactly one of {', '.join(names)}.", names[0])
        return [given[0]] if isinstance(given[0], str) else list(given[0])


@dataclass(frozen=True, slots=True)
class PoolingJob:
    pooled: Pooled
    reply: Callable[[], dict[str, Any]]  # the body, once every input has its answer
    text_bytes: int = 0  # that `reply` holds


class HeldTexts:
    """Bounds the documents that wait to be returned. The limit on tokens does not, as a document may be truncated."""

    def __init__(self) -> None:
        self._num_bytes = 0

    @contextmanager
    def holding(self, num_bytes: int) -> Iterator[None]:
        if self._num_bytes + num_bytes > MAX_HELD_TEXT_BYTES:
            raise OverloadedError(
                f"Open requests are at the limit of {MAX_HELD_TEXT_BYTES >> 20} MiB of documents. "
                "Try again later, or set return_documents to false."
            )
        self._num_bytes += num_bytes
        try:
            yield
        finally:
            self._num_bytes -= num_bytes


def embed(body: EmbeddingBody, context: Context) -> PoolingJob:
    given = body.input
    is_one = isinstance(given, str) or (given and all(isinstance(item, int) for item in given))
    inputs: list[Any] = [given] if is_one else list(given)
    if any(isinstance(item, int) for item in inputs):
        raise RequestError("input must be a text, a list of token ids, or a list of either.", "input")
    _check_inputs("input", inputs, context)
    params = body.params(
        dimensions=body.dimensions,
        use_activation=body.normalize,
        add_special_tokens=body.add_special_tokens,
        prompt_name=body.prompt_name,
    )
    pooled = _processor(context).embed(inputs, params, context.capacity)
    head, is_base64 = _list_head("embd", body, pooled, context), body.encoding_format == "base64"

    def reply() -> dict[str, Any]:
        # Row by row, so that the event loop gets its turns, and only one row's floats exist at a time.
        rows = (
            base64.b64encode(row.tobytes()).decode() if is_base64 else msgspec.Raw(msgspec.json.encode(row.tolist()))
            for row in pooled.vectors()
        )
        return head | {"data": [{"index": at, "object": "embedding", "embedding": row} for at, row in enumerate(rows)]}

    return PoolingJob(pooled, reply)


def score(body: ScoreBody, context: Context) -> PoolingJob:
    queries, documents = body.side("queries", "text_1", "data_1"), body.side("documents", "items", "text_2", "data_2")
    pooled = body.score(queries, documents, context)
    head = _list_head("score", body, pooled, context)

    def reply() -> dict[str, Any]:
        scores = enumerate(pooled.scores())
        return head | {"data": [{"index": index, "object": "score", "score": value} for index, value in scores]}

    return PoolingJob(pooled, reply)


def rerank(body: RerankBody, context: Context) -> PoolingJob:
    given = [body.documents] if isinstance(body.documents, str) else body.documents
    texts = [each if isinstance(each, str) else each.text for each in given]
    pooled = body.score([body.query], texts, context)
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), pooled.num_tokens)
    head = {"id": f"rerank-{context.reply_id(body.request_id)}", "model": context.model.name, "usage": usage}
    returned, top_n = texts if body.return_documents else [], body.top_n  # so that the body is not held

    def result(index: int, value: float) -> dict[str, Any]:
        document = {"document": {"text": returned[index], "multi_modal": None}} if returned else {}
        return {"index": index, **document, "relevance_score": value}

    def reply() -> dict[str, Any]:
        ranked = sorted(enumerate(pooled.scores()), key=lambda each: -each[1])
        return head | {"results": [result(*each) for each in ranked[: top_n or None]]}

    return PoolingJob(pooled, reply, sum(map(sys.getsizeof, returned)))


class PoolingResponse(Response):
    """Opens all inputs at once, and frees them however the exchange ends."""

    def __init__(self, job: PoolingJob, service: TokenService, texts: HeldTexts) -> None:
        super().__init__()
        self._job = job
        self._inputs = job.pooled.by_length()
        self._service = service
        self._texts = texts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        pooled, inputs = self._job.pooled, self._inputs
        try:
            with (
                self._texts.holding(self._job.text_bytes),
                closing(self._service.open([(each.prompt, each.sampling) for each in inputs])) as stream,
            ):
                response = await unless_disconnected(self._gather(stream), receive)
        finally:
            trace_of(scope).usage = Usage(pooled.num_tokens, sum(each.num_cached_tokens for each in inputs), 0)
        if response:
            await response(scope, receive, send)

    async def _gather(self, stream: TokenStream) -> Response | None:
        inputs, num_open = self._inputs, len(self._inputs)
        while num_open:
            num_open -= sum(inputs[index].advance(output) for index, output in await stream.read(KEEP_ALIVE_S))
        if len(inputs) == 1:  # a query is waited for, and takes less time than the change of threads
            return json_response(self._job.reply())
        return await asyncio.to_thread(lambda: json_response(self._job.reply()))


def _processor(context: Context) -> PoolingProcessor:
    assert context.pooling is not None  # the route has checked the model's task
    return context.pooling


def _check_inputs(name: str, inputs: list[Any], context: Context) -> None:
    if not inputs:
        raise RequestError(f"{name} is empty. Give at least one text.", name)
    check_count(name, len(inputs), min(MAX_INPUTS, MAX_VALUES // _processor(context).pooler.size))


def _list_head(prefix: str, body: PoolingBody, pooled: Pooled, context: Context) -> dict[str, Any]:
    count = pooled.num_tokens
    return {
        "id": f"{prefix}-{context.reply_id(body.request_id)}",
        "object": "list",
        "created": int(time.time()),
        "model": context.model.name,
        "usage": {"prompt_tokens": count, "total_tokens": count, "completion_tokens": 0},
    }
