"""Which model a request is for. Pure."""

import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from xpuray.errors import RequestError

LOAD_ADAPTER, UNLOAD_ADAPTER = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"

_NAMES_IN_A_MESSAGE = 16
_GENERATING = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens")
# The routes that need a loaded model, each with the tasks that serve it, the best first. No task stands for any.
TASKS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_GENERATING, ("generate",)),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank", "/v1/score", "/score"), ("score", "embed")),
    **dict.fromkeys(("/tokenize", "/detokenize"), ()),
    "/v1/embeddings": ("embed",),
}


class Offer(NamedTuple):
    """What one model serves."""

    names: Sequence[str]  # with its adapters'
    task: str | None  # until it has read its checkpoint
    takes_adapters: bool = False
    checkpoint: str = ""  # its `model` setting


class Address(msgspec.Struct):
    """The fields of a body that say where it goes. A wrong type is left for the model to refuse."""

    model: Any = None
    stream: Any = None
    lora_name: Any = None
    base_model_name: Any = None


class _Fields(msgspec.Struct):
    model: msgspec.Raw = msgspec.Raw(b"null")
    stream: msgspec.Raw = msgspec.Raw(b"null")
    lora_name: msgspec.Raw = msgspec.Raw(b"null")
    base_model_name: msgspec.Raw = msgspec.Raw(b"null")


_DECODER = msgspec.json.Decoder(_Fields)


def read_address(body: bytes | bytearray) -> Address:
    """Skips over the rest of the body, and builds no array or object, however large or deep they are."""
    try:
        fields = msgspec.structs.astuple(_DECODER.decode(body))
        return Address(*(None if memoryview(raw)[0] in b"[{" else msgspec.json.decode(raw) for raw in fields))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return Address()


def choose_model(offers: Sequence[Offer], route: str, address: Address) -> int:
    if route == LOAD_ADAPTER:
        return _base_of_new_adapter(offers, address)
    name = address.lora_name if route == UNLOAD_ADAPTER else address.model
    if name and isinstance(name, str):
        return owner_of(offers, name)
    for task in TASKS.get(route, ()):
        for index, offer in enumerate(offers):
            if offer.task in (task, None):  # one that may be the first must say that it is not ready
                return index
    return 0


def check_route(offer: Offer, route: str) -> None:
    """For an on-demand model, which would otherwise displace another only to refuse the request."""
    if offer.task and TASKS[route] and offer.task not in TASKS[route]:
        message = (
            f"{offer.names[0]} does not serve {route}, as its task is {offer.task}. /v1/models has each one's task."
        )
        raise RequestError(message, "model", code="unsupported_parameter")


def owner_of(offers: Sequence[Offer], name: str) -> int:
    for index, offer in enumerate(offers):
        if name in offer.names:
            return index
    names = sorted(((place, name) for offer in offers for place, name in enumerate(offer.names)), key=lambda at: at[0])
    others = ", or see /v1/models" if len(names) > _NAMES_IN_A_MESSAGE else ""
    known = " or ".join(name for _, name in names[:_NAMES_IN_A_MESSAGE]) + others
    message = f"The model {reprlib.repr(name)} is not served here. Ask for {known}."
    raise RequestError(message, "model", status=404, code="model_not_found")


def _base_of_new_adapter(offers: Sequence[Offer], address: Address) -> int:
    """`base_model_name` may be a served name, a checkpoint, or a name that only the adapter's own files know."""
    named = [at for at, offer in enumerate(offers) if address.base_model_name in offer.names]
    if address.model and isinstance(address.model, str):
        named = [owner_of(offers, address.model)]
    holders = [at for at, offer in enumerate(offers) if address.lora_name in offer.names]
    takers = [at for at, offer in enumerate(offers) if offer.takes_adapters]
    takers = [at for at in takers if offers[at].checkpoint == address.base_model_name] or takers
    base = (named or [at for at in holders if at in takers] or takers or [0])[0]
    if others := [at for at in holders if at != base]:
        holder = offers[others[0]].names[0]
        message = f"The name {address.lora_name!r} is in use for {holder}. Give the adapter another."
        raise RequestError(message, "lora_name")
    return base
