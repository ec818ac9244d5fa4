"""From the ranks' answers to vectors and scores, and what `LLM.embed` and `LLM.score` return, under vLLM's names."""

from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from xpuray.requests.output_processor import raise_if_failed
from xpuray_worker.protocol.messages import Output, Sampling

Result = TypeVar("Result")

_LEAST_LENGTH = 1e-12  # as in torch's normalize


@dataclass(eq=False, slots=True)
class PooledInput:
    """One sequence, and its answer once that has come."""

    prompt: memoryview
    sampling: Sampling
    pooled: bytes = b""
    num_cached_tokens: int = 0

    @property
    def images(self) -> tuple[()]:
        return ()

    def advance(self, output: Output) -> bool:
        """True once it has finished."""
        raise_if_failed(output)
        self.pooled, self.num_cached_tokens = output.pooled or b"", output.num_cached_tokens
        return output.finish_reason is not None


@dataclass(frozen=True, slots=True)
class Pooled:
    """The inputs of one request."""

    inputs: list[PooledInput]
    dimensions: int
    uses_activation: bool
    num_queries: int = 0  # if it scores by the cosine: these come first, and the documents follow

    @property
    def num_tokens(self) -> int:
        return sum(len(each.prompt) for each in self.inputs)

    def by_length(self) -> list[PooledInput]:
        """The order to run them in: neighbours of one length attend in one call."""
        return sorted(self.inputs, key=lambda each: len(each.prompt))

    def vectors(self) -> NDArray[np.float32]:
        vectors = self._answers()
        if self.uses_activation:
            vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(_LEAST_LENGTH)
        return vectors

    def scores(self) -> list[float]:
        if self.num_queries:
            vectors = self.vectors()
            scores = (vectors[: self.num_queries] * vectors[self.num_queries :]).sum(axis=1)
        else:
            logits = self._answers()[:, 0].astype(np.float64)
            scores = np.exp(-np.logaddexp(0, -logits)) if self.uses_activation else logits
        return list(map(float, scores))

    def prompts(self) -> list[list[int]]:
        """The ids behind each vector or score."""
        ids = [each.prompt.tolist() for each in self.inputs]
        queries, rest = ids[: self.num_queries], ids[self.num_queries :]
        return [queries[index % len(queries)] + each for index, each in enumerate(rest)] if queries else rest

    def _answers(self) -> NDArray[np.float32]:
        data = b"".join(each.pooled[: 4 * self.dimensions] for each in self.inputs)
        return np.frombuffer(data, np.float32).reshape(len(self.inputs), self.dimensions)


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(slots=True)
class ScoringOutput:
    score: float


@dataclass(slots=True)
class PoolingRequestOutput(Generic[Result]):
    request_id: str
    outputs: Result
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool = True


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    pass


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    pass
