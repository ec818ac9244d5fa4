"""LangChain sends tiktoken's ids by default, and they must not pass for a model's own."""

import pytest
from tokenizers.processors import TemplateProcessing

from tests.support.byte_tokenizer import END, make_tokenizer
from xpuray.errors import RequestError
from xpuray.requests.pooling import PoolingParams, PoolingProcessor
from xpuray.text.tokenizer import load_tokenizer
from xpuray_worker.models.pooling import Pooler
from xpuray_worker.protocol.messages import Capacity

EMBEDDER = Pooler(task="embed", method="LAST", is_encoder=False, size=8)
CAPACITY = Capacity(
    max_model_len=16, max_num_seqs=1, max_num_batched_tokens=16, block_size=1, num_pages=0, vocab_size=2**18
)


def embedded(folder, ids, **params):
    """By a model whose tokenizer begins every text with the first of these ids."""
    backend = make_tokenizer()
    backend.post_processor = TemplateProcessing(f"{END} $A", special_tokens=[(END, ids[0])])
    backend.save(str(folder / "tokenizer.json"))
    return PoolingProcessor(EMBEDDER, load_tokenizer(folder)).embed([ids], PoolingParams(**params), CAPACITY).prompts()


def test_a_special_token_that_tiktoken_also_writes_is_no_proof(tmp_path):
    with pytest.raises(RequestError, match="check_embedding_ctx_length=False"):
        embedded(tmp_path, [2, 9906])
    assert embedded(tmp_path, [2, 9906], add_special_tokens=False) == [[2, 9906]]


def test_a_special_token_beyond_tiktokens_is_proof(tmp_path):
    assert embedded(tmp_path, [128_000, 9906]) == [[128_000, 9906]]
