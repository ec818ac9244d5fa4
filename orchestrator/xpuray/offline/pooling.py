"""The arguments and results of `LLM.embed` and `LLM.score`."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import msgspec

from xpuray.errors import RequestError
from xpuray.requests.pooling import PoolingParams
from xpuray.requests.pooling_results import (
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Pooled,
    ScoringOutput,
    ScoringRequestOutput,
)

_TOKENIZATION = ("truncate_prompt_tokens", "add_special_tokens")


def read_params(given: object, truncation: int | None, tokenization: Mapping[str, Any] | None) -> PoolingParams:
    """vLLM has had three places for `truncate_prompt_tokens`."""
    if not isinstance(given, PoolingParams | None):
        raise RequestError("pooling_params must be one PoolingParams, for all inputs.", "pooling_params")
    fields = dict(tokenization or {})
    if fields.keys() - _TOKENIZATION:
        raise RequestError(f"tokenization_kwargs may hold only {' and '.join(_TOKENIZATION)}.", "tokenization_kwargs")
    if truncation is not None:
        fields["truncate_prompt_tokens"] = truncation
    try:
        return msgspec.convert(asdict(given or PoolingParams()) | fields, PoolingParams)
    except msgspec.ValidationError as error:
        raise RequestError(f"{str(error).replace('`$.', '`')}.") from None


def embedding_outputs(pooled: Pooled, request_ids: Iterator[int]) -> list[EmbeddingRequestOutput]:
    return [
        EmbeddingRequestOutput(str(next(request_ids)), EmbeddingOutput(vector), prompt, each.num_cached_tokens)
        for vector, prompt, each in zip(pooled.vectors().tolist(), pooled.prompts(), pooled.inputs, strict=True)
    ]


def scoring_outputs(pooled: Pooled, request_ids: Iterator[int]) -> list[ScoringRequestOutput]:
    documents = pooled.inputs[pooled.num_queries :]
    return [
        ScoringRequestOutput(str(next(request_ids)), ScoringOutput(score), prompt, each.num_cached_tokens)
        for score, prompt, each in zip(pooled.scores(), pooled.prompts(), documents, strict=True)
    ]
