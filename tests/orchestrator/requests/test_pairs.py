"""A cross-encoder's pairs, against what the tokenizers library makes of them."""

import itertools
from dataclasses import replace

import msgspec
import pytest
from tokenizers import processors

from tests.support.byte_tokenizer import END, make_tokenizer
from xpuray.errors import RequestError
from xpuray.requests.pooling import PoolingParams, PoolingProcessor
from xpuray.text.tokenizer import load_tokenizer
from xpuray_worker.models.pooling import Pooler
from xpuray_worker.protocol.messages import Capacity

SCORER = Pooler(task="score", method="CLS", is_encoder=True, size=1)
CAPACITY = Capacity(
    max_model_len=16, max_num_seqs=1, max_num_batched_tokens=16, block_size=1, num_pages=0, vocab_size=300
)


@pytest.fixture(params=[processors.BertProcessing, processors.RobertaProcessing])
def tokenizers(request, tmp_path):
    """The library's, and ours."""
    backend = make_tokenizer()
    backend.post_processor = request.param(*((name, backend.token_to_id(name)) for name in (END, "<|pad|>")))
    backend.save(str(tmp_path / "tokenizer.json"))
    return backend, load_tokenizer(tmp_path)


@pytest.mark.parametrize("limit", [15, 16])
def test_pairs_are_framed_typed_and_cut_as_the_library_does_it(tokenizers, limit):
    backend, ours = tokenizers
    backend.enable_truncation(limit)
    pairs = [("q" * first, "d" * second) for first, second in itertools.product(range(15), repeat=2)]
    params = PoolingParams(truncate_prompt_tokens=limit)
    pooled = PoolingProcessor(SCORER, ours).score(*zip(*pairs, strict=True), params, CAPACITY)
    for each, expected in zip(pooled.inputs, backend.encode_batch(pairs), strict=True):
        assert each.prompt.tolist() == expected.ids
        assert each.sampling.pooling.second_segment == (expected.type_ids.index(1) if 1 in expected.type_ids else None)


def text_of_a_pair(tokenizer, pooler, query, **params):
    capacity = msgspec.structs.replace(CAPACITY, max_model_len=512)
    [ids] = PoolingProcessor(pooler, tokenizer).score([query], ["d"], PoolingParams(**params), capacity).prompts()
    return tokenizer.decode(ids)


def test_a_cross_encoders_default_prompt_stands_before_the_query(tokenizers):
    prompted = replace(SCORER, default_prompt="Find: ")
    assert text_of_a_pair(tokenizers[1], prompted, "q") == text_of_a_pair(tokenizers[1], SCORER, "Find: q")


def test_a_decoders_default_prompt_is_the_instruction_unless_the_request_has_one(tokenizers):
    pooler = replace(SCORER, method="LAST", is_encoder=False, default_prompt="Find")
    assert "<Instruct>: Find\n<Query>: q\n" in text_of_a_pair(tokenizers[1], pooler, "q")
    assert "<Instruct>: Sort\n" in text_of_a_pair(tokenizers[1], pooler, "q", instruction="Sort")


def test_a_query_counts_against_the_limit_of_tokens_with_every_document(tokenizers):
    processor = PoolingProcessor(SCORER, tokenizers[1], max_tokens=100)
    with pytest.raises(RequestError, match="over 100 tokens together"):
        processor.score(["q" * 10], ["d"] * 10, PoolingParams(), CAPACITY)
