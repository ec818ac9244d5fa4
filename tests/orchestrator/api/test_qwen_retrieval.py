"""Qwen3's embedder and reranker over HTTP, against the recipes of their model cards in transformers."""

import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from tests.support.byte_tokenizer import END
from tests.support.retrieval import serving
from tests.support.tiny_qwen_poolers import make_embedder, make_reranker
from xpuray.text.reranker_prompt import RerankerPrompt
from xpuray.text.tokenizer import load_tokenizer

TEXTS = ["Paris is in France.", "Größe 🙂", "Cats sleep a lot. " * 4]


@torch.no_grad()
def test_an_embedding_is_the_normalized_state_of_the_end_token_and_may_be_cut(tmp_path):
    model, tokenizer = make_embedder(tmp_path), Tokenizer.from_file(path := str(tmp_path / "tokenizer.json"))
    tokenizer.post_processor = TemplateProcessing(f"$A {END}", special_tokens=[(END, tokenizer.token_to_id(END))])
    tokenizer.save(path)
    states = [model(torch.tensor([tokenizer.encode(text).ids])).last_hidden_state[0, -1] for text in TEXTS]
    with serving(tmp_path) as (_, http):
        for size in (96, 32):
            answer = http.post("/v1/embeddings", json={"model": "m", "input": TEXTS, "dimensions": size}).json()
            expected = torch.nn.functional.normalize(torch.stack(states)[:, :size])
            vectors = torch.tensor([each["embedding"] for each in answer["data"]])
            torch.testing.assert_close(vectors, expected, atol=1e-4, rtol=0)


def test_ids_that_no_special_token_vouches_for_are_taken_only_when_the_client_says_so(tmp_path):
    make_embedder(tmp_path)
    ids = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(TEXTS[0]).ids
    with serving(tmp_path) as (_, http):
        bodies = {"input": ids}, {"input": ids, "add_special_tokens": False}, {"input": TEXTS[0]}
        refusal, of_ids, of_text = (http.post("/v1/embeddings", json=body) for body in bodies)
    assert refusal.status_code == 400 and "check_embedding_ctx_length=False" in refusal.text
    assert of_ids.json()["data"][0]["embedding"] == pytest.approx(of_text.json()["data"][0]["embedding"], abs=1e-5)


@torch.no_grad()
def test_a_score_is_the_probability_of_yes_against_no(tmp_path):
    model, tokenizer = make_reranker(tmp_path), Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    with serving(tmp_path, task="score") as (_, http):
        body = {"model": "m", "query": "Where is Paris?", "documents": TEXTS}
        scores = {
            each["index"]: each["relevance_score"] for each in http.post("/v1/rerank", json=body).json()["results"]
        }
        long = body | {"documents": ["a", "cat " * 100_000]}
        assert http.post("/v1/rerank", json=long).json()["error"]["param"] == "documents[1]"
        assert http.post("/v1/rerank", json=long | {"truncate_prompt_tokens": -1}).status_code == 200
    prompt = RerankerPrompt(load_tokenizer(tmp_path))
    for index, text in enumerate(TEXTS):
        logits = model(torch.tensor([prompt.encode(body["query"], text)])).logits[0, -1]
        expected = logits[[tokenizer.token_to_id("no"), tokenizer.token_to_id("yes")]].softmax(0)[1]
        assert scores[index] == pytest.approx(float(expected), abs=1e-4)
