import numpy as np
import pytest

from tests.support.retrieval import MINILM, QUERY, TEXTS, TOO_LONG, download
from xpuray import LLM, PoolingParams


@pytest.fixture(scope="module")
def llm():
    with LLM(download(MINILM), device="cpu") as llm:
        yield llm


def test_vectors_and_scores_come_in_order_as_the_library_gives_them(llm):
    from sentence_transformers import SentenceTransformer

    reference, texts = SentenceTransformer(download(MINILM), device="cpu"), [TOO_LONG, *TEXTS[:3]]
    expected = reference.encode(texts)
    results = llm.embed(texts, truncate_prompt_tokens=-1)
    np.testing.assert_allclose([each.outputs.embedding for each in results], expected, atol=1e-4)
    assert results[1].prompt_token_ids == reference.tokenizer(TEXTS[0])["input_ids"]
    scored = llm.score(QUERY, texts, use_tqdm=False, tokenization_kwargs={"truncate_prompt_tokens": -1})
    np.testing.assert_allclose([each.outputs.score for each in scored], expected @ reference.encode(QUERY), atol=1e-4)
    [raw] = llm.embed(QUERY, pooling_params=PoolingParams(use_activation=False))
    assert np.linalg.norm(raw.outputs.embedding) > 2
    assert llm.embed([]) == llm.score(QUERY, []) == []


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda llm: llm.generate("a"), "Use LLM.embed"),
        (lambda llm: llm.embed(["a", TOO_LONG]), r"input\[1\]"),
        (lambda llm: llm.embed("a", pooling_params=PoolingParams(dimensions="8")), "dimensions"),
        (lambda llm: llm.score("a", [None]), r"documents\[0\] must be a text"),
    ],
)
def test_a_wrong_call_raises_a_value_error(llm, call, words):
    with pytest.raises(ValueError, match=words):
        call(llm)
