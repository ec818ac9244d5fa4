"""Embeddings and scores over HTTP, with real weights, against the sentence-transformers library."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import jsonschema
import numpy as np
import openai
import pytest

from tests.support.local_server import serve, wait_until
from tests.support.retrieval import CROSS_ENCODER, E5, MINILM, QUERY, TEXTS, TOO_LONG, download, mixed_texts, serving
from xpuray.api import pooling
from xpuray.config.settings import parse_settings


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def library(name, **options):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    return (CrossEncoder if name == CROSS_ENCODER else SentenceTransformer)(download(name), device="cpu", **options)


def embed(http, given, **fields):
    reply = http.post("/v1/embeddings", json={"input": given, **fields})
    assert reply.status_code == 200, reply.text
    return [each["embedding"] for each in reply.json()["data"]]


def scores(http, queries, documents, **fields):
    reply = http.post("/v1/score", json={"queries": queries, "documents": documents, **fields})
    assert reply.status_code == 200, reply.text
    return [each["score"] for each in reply.json()["data"]]


@pytest.fixture(scope="module")
def served():
    with serving(download(MINILM)) as served:
        yield served


@pytest.fixture(scope="module")
def minilm(served):
    return served[1]


@pytest.fixture(scope="module")
def reference():
    return library(MINILM)


def check_embedder(http, reference):
    texts = [*TEXTS, TOO_LONG]
    expected = reference.encode(texts)
    assert_close(embed(http, texts, truncate_prompt_tokens=-1), expected)
    assert_close([embed(http, text, truncate_prompt_tokens=-1)[0] for text in texts], expected)


def test_minilm_agrees_with_the_library_alone_and_in_a_mixed_batch(minilm, reference):
    check_embedder(minilm, reference)


@pytest.mark.slow
def test_e5_agrees_with_the_library_alone_and_in_a_mixed_batch():
    with serving(download(E5)) as (_, http):
        check_embedder(http, library(E5))


@pytest.mark.slow
def test_a_cross_encoder_agrees_with_the_library_and_gives_no_embeddings():
    pairs = [*((QUERY, text) for text in [*TEXTS, TOO_LONG]), (TOO_LONG, QUERY), (TOO_LONG, "Is " + TOO_LONG)]
    expected = library(CROSS_ENCODER).predict(pairs)
    with serving(download(CROSS_ENCODER)) as (_, http):
        assert_close(scores(http, *zip(*pairs, strict=True), truncate_prompt_tokens=-1), expected)
        assert_close([scores(http, *pair, truncate_prompt_tokens=-1)[0] for pair in pairs], expected)
        [best] = http.post("/v1/rerank", json={"query": QUERY, "documents": TEXTS, "top_n": 1}).json()["results"]
        assert (best["index"], best["relevance_score"]) == (1, pytest.approx(expected[1], abs=1e-4))
        refused = http.post("/v1/rerank", json={"query": QUERY, "documents": ["a", TOO_LONG]})
        assert refused.json()["error"]["param"] == "documents[1]"
        assert "Use /v1/rerank" in http.post("/v1/embeddings", json={"input": "a"}).json()["error"]["message"]


def test_the_official_client_gets_the_same_vectors_from_texts_and_ids_in_both_encodings(minilm, reference):
    ids = reference.tokenizer(TEXTS)["input_ids"]
    with openai.OpenAI(base_url=str(minilm.base_url.join("/v1")), api_key="unused", max_retries=0) as client:
        packed = client.embeddings.create(model="m", input=TEXTS)  # it asks for base64
        plain = client.embeddings.create(model="m", input=ids, encoding_format="float")
        [one] = client.embeddings.create(model="m", input=ids[0], dimensions=384).data
    for reply in (packed, plain):
        assert [each.index for each in reply.data] == list(range(len(TEXTS)))
        assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids))
        assert_close([each.embedding for each in reply.data], reference.encode(TEXTS))
    assert_close(one.embedding, packed.data[0].embedding)


def test_truncation_keeps_the_start_and_the_special_tokens(minilm, reference):
    ids = reference.tokenizer(TEXTS[1])["input_ids"]
    far_apart = TEXTS[1].replace(" ", " " * 5000)
    for vector in embed(minilm, [TEXTS[1], ids, far_apart, TEXTS[1] + " a" * 10**5], truncate_prompt_tokens=6):
        assert_close(vector, reference.encode("Berlin had a population"))


def test_dimensions_cut_a_vector_before_it_is_normalized(served, reference):
    settings = parse_settings({"model": download(MINILM), "hf_overrides": {"is_matryoshka": True}})
    with serve(settings, served[0]) as url, httpx.Client(base_url=url, trust_env=False) as http:
        expected = reference.encode(TEXTS[:2], truncate_dim=64, normalize_embeddings=True)
        assert_close(embed(http, TEXTS[:2], dimensions=64), expected)
        for wrong in (0, -1, 385):
            assert http.post("/v1/embeddings", json={"input": "a", "dimensions": wrong}).status_code == 400


@pytest.mark.parametrize("path", ["/v1/rerank", "/rerank", "/v2/rerank"])
def test_an_embedder_reranks_by_the_cosine(minilm, reference, path):
    cosines = reference.encode(TEXTS) @ reference.encode(QUERY)
    documents = [{"text": TEXTS[0]}, *TEXTS[1:]]
    results = minilm.post(path, json={"query": QUERY, "documents": documents, "top_n": 3}).json()["results"]
    best = np.argsort(-cosines)[:3]
    assert [(each["index"], each["document"]["text"]) for each in results] == [(at, TEXTS[at]) for at in best]
    assert_close([each["relevance_score"] for each in results], cosines[best])


def test_score_pairs_lists_under_each_of_vllms_names(minilm, reference):
    first, second = TEXTS[:2], [QUERY, TEXTS[4]]
    expected = (reference.encode(first) * reference.encode(second)).sum(axis=1)
    for names in [("text_1", "text_2"), ("data_1", "data_2"), ("queries", "items")]:
        data = minilm.post("/score", json=dict(zip(names, (first, second), strict=True))).json()["data"]
        assert_close([each["score"] for each in data], expected)


LANGCHAIN = "check_embedding_ctx_length=False"


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/embeddings", {"input": ["a", TOO_LONG]}, "256 tokens, and input[1] has more"),
        ("/v1/embeddings", {"input": [[9906, 1917]]}, LANGCHAIN),  # tiktoken's for "Hello world"
        ("/v1/embeddings", {"input": [101, 99_000, 102]}, LANGCHAIN),
        ("/v1/embeddings", {"input": [[]], "add_special_tokens": False}, "input[0] is empty"),
        ("/v1/embeddings", {"input": []}, "input is empty"),
        ("/v1/embeddings", {"input": ["a", 1]}, "a list of either"),
        ("/v1/embeddings", {"input": ["a"] * 4097}, "at most 4,096"),
        ("/v1/embeddings", {"input": "a", "dimensions": 64}, "is_matryoshka"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "at least 3"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 257}, "to 256"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "query"}, "no prompt named"),
        ("/v1/rerank", {"query": "a", "documents": ["b", TOO_LONG]}, "documents[1] has more"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "max_tokens_per_doc": 4}, "truncate_prompt_tokens"),
        ("/v1/score", {"queries": ["a", "b"], "documents": ["c"]}, "one for each"),
        ("/v1/score", {"queries": "a"}, "exactly one of documents"),
        ("/v1/completions", {"prompt": "a"}, "Use /v1/embeddings"),
        ("/v1/messages", {"messages": [], "max_tokens": 1}, "Use /v1/embeddings"),
    ],
)
def test_what_cannot_be_served_is_refused_with_the_way_out(minilm, path, body, words):
    reply = minilm.post(path, json=body)
    assert reply.status_code == 400
    assert words in reply.json()["error"]["message"]


def test_a_model_that_generates_refuses_scores(http):
    reply = http.post("/v1/rerank", json={"query": "a", "documents": ["b"]})
    assert (reply.status_code, "generates text" in reply.text) == (400, True)
    assert "--convert classify" in reply.text


def test_a_client_that_hangs_up_frees_its_inputs(served):
    service, http = served
    with service.paused():
        with pytest.raises(httpx.ReadTimeout):
            http.post("/v1/embeddings", json={"input": mixed_texts(50, 20)}, timeout=1)
        wait_until(lambda: not service.streams)
    wait_until(lambda: service.idle)


def test_documents_that_wait_to_be_returned_are_bounded(served, monkeypatch):
    service, http = served
    monkeypatch.setattr(pooling, "MAX_HELD_TEXT_BYTES", 1500)

    def rerank(**fields):
        return http.post("/v1/rerank", json={"query": "a", "documents": ["b" + " " * 1000], **fields})

    with ThreadPoolExecutor() as threads, service.paused():
        waiting = [threads.submit(rerank), threads.submit(rerank, return_documents=False)]
        wait_until(lambda: len(service.streams) == 4)
        refused = rerank()
    assert refused.status_code == 429 and "return_documents" in refused.text
    assert [each.result().status_code for each in waiting] == [200, 200] and rerank().status_code == 200


def test_each_api_key_has_its_own_cache_salt(served, monkeypatch):
    service, salts, real_open = served[0], [], served[0].open

    def note(sequences):
        salts.append(sequences[0][1].cache_salt)
        return real_open(sequences)

    monkeypatch.setattr(service, "open", note)
    with serve(parse_settings({"model": download(MINILM), "api_key": ["a", "b"]}), service) as url:
        for key in "aba":
            with httpx.Client(base_url=url, headers={"x-api-key": key}, trust_env=False) as http:
                embed(http, "text")
    assert salts[0] == salts[2] != salts[1]


def test_the_openapi_document_describes_the_bodies(minilm):
    spec = minilm.get("/openapi.json").json()
    for path, body in {
        "/v1/embeddings": {"input": [[101, 102]], "encoding_format": "base64"},
        "/v2/rerank": {"query": "a", "documents": ["b"]},
        "/score": {"text_1": "a", "text_2": ["b"]},
    }.items():
        schema = spec["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        takes = jsonschema.Draft202012Validator(spec | schema)
        takes.validate(body)
        assert not takes.is_valid(body | {"truncate_prompt_tokens": "all"})
