import pytest

from xpuray.errors import RequestError
from xpuray.serve.front.routing import LOAD_ADAPTER, UNLOAD_ADAPTER, Offer, choose_model, read_address

OFFERS = [
    Offer(["embedder"], "embed"),
    Offer(["chat", "alias"], "generate"),
    Offer(["reranker"], "score"),
    Offer(["coder", "sql"], "generate", takes_adapters=True),
    Offer(["writer"], "generate", takes_adapters=True, checkpoint="org/writer-7b"),
]


@pytest.mark.parametrize(
    ("route", "body", "expected"),
    [
        ("/v1/chat/completions", b'{"messages": [{"model": "chat"}], "model": "sql"}', 3),
        ("/v1/embeddings", b'{"mod\\u0065l": "alias"}', 1),
        ("/v1/messages", b'{"model": null}', 1),
        ("/v1/completions", b'{"model": ["coder"]}', 1),
        ("/v1/completions", b'{"prompt": ' + b"[" * 100_000, 1),
        ("/v1/embeddings", b"", 0),
        ("/v1/rerank", b"{}", 2),
        (LOAD_ADAPTER, b'{"lora_name": "new", "base_model_name": "org/unknown"}', 3),
        (LOAD_ADAPTER, b'{"lora_name": "new", "base_model_name": "org/writer-7b"}', 4),
        (LOAD_ADAPTER, b'{"lora_name": "new", "model": "chat"}', 1),
        (UNLOAD_ADAPTER, b'{"lora_name": "sql"}', 3),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_request_goes_to_the_model_it_names_or_to_the_first_that_serves_its_route(route, body, expected):
    assert choose_model(OFFERS, route, read_address(body)) == expected


def test_an_adapter_cannot_take_a_name_of_another_model():
    with pytest.raises(RequestError, match="in use for chat"):
        choose_model(OFFERS, LOAD_ADAPTER, read_address(b'{"lora_name": "alias"}'))
