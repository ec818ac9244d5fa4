"""`/v1/models`. An entry has OpenAI's fields and Anthropic's side by side."""

import reprlib
from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.datastructures import QueryParams

from xpuray.api.errors import json_response
from xpuray.config.settings import Settings
from xpuray.errors import RequestError
from xpuray.lora.registry import AdapterRegistry, Served
from xpuray.supervision.service import TokenService

MAX_PAGE = 1000


def model_routes(settings: Settings, service: TokenService, registry: AdapterRegistry) -> APIRouter:
    router, names, created = APIRouter(), settings.model_names, datetime.now(UTC).replace(microsecond=0)

    def entry(served: Served) -> dict[str, Any]:
        root, parent = (served.source or "", names[0]) if served.adapter else (settings.model, None)
        return model_entry(served.name, root, service.capacity.max_model_len, created, parent)

    @router.get("/v1/models")
    async def models(request: Request) -> Response:
        served = {each.name: each for each in (*map(Served, names), *registry.adapters)}
        return json_response(model_list({name: entry(each) for name, each in served.items()}, request.query_params))

    @router.get("/v1/models/{name:path}")
    async def model(name: str, request: Request) -> Response:
        return json_response(entry(registry.find(name))) if name else await models(request)

    return router


def model_entry(
    name: str, root: str, max_model_len: int | None, created: datetime, parent: str | None = None
) -> dict[str, Any]:
    """`parent` is an adapter's base model. The length is unknown for a model that has never been loaded."""
    return {
        "id": name,
        "object": "model",
        "created": int(created.timestamp()),
        "owned_by": "xpuray",
        "root": root,
        "max_model_len": max_model_len,
        "type": "model",
        "display_name": name,
        "created_at": created,
        "lifecycle": "active",
        "max_input_tokens": max_model_len,
        "max_tokens": max_model_len,
    } | ({"parent": parent} if parent else {})


def model_list(entries: dict[str, dict[str, Any]], query: QueryParams) -> dict[str, Any]:
    page, has_more = _page(list(entries), query)
    ends = {"first_id": page[0] if page else None, "last_id": page[-1] if page else None, "has_more": has_more}
    return {"object": "list", "data": [entries[name] for name in page]} | ends


def _page(names: list[str], query: QueryParams) -> tuple[list[str], bool]:
    """Anthropic's paging: the names that the query asks for, and whether more lie beyond them."""
    limit = query.get("limit", str(MAX_PAGE))
    if not (limit.isdecimal() and len(limit) <= 4 and 1 <= int(limit) <= MAX_PAGE):
        raise RequestError(f"limit must be from 1 to {MAX_PAGE:,}.", "limit")
    start = _place(names, query, "after_id") + 1 if "after_id" in query else 0
    end = _place(names, query, "before_id") if "before_id" in query else len(names)
    stages = [*query.getlist("lifecycle"), *query.getlist("lifecycle[]")]
    found = names[start:end] if not stages or "active" in ",".join(stages).split(",") else []
    page = found[-int(limit) :] if "before_id" in query else found[: int(limit)]
    return page, len(page) < len(found)


def _place(names: list[str], query: QueryParams, cursor: str) -> int:
    if query[cursor] not in names:
        raise RequestError(
            f"{cursor} is {reprlib.repr(query[cursor])}, which is not served here. Leave it out.", cursor
        )
    return names.index(query[cursor])
