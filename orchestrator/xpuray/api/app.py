"""Builds the application: a route for each protocol, inside the guard."""

import logging
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

from fastapi import FastAPI, Request, Response
from starlette.types import ASGIApp

from xpuray.api import adapters, chat, completions, pooling, tokens
from xpuray.api.anthropic import request as anthropic
from xpuray.api.anthropic.body import CountBody, MessagesBody
from xpuray.api.bodies import Body, Context, parse_body
from xpuray.api.errors import answer_errors, json_response
from xpuray.api.generation import Generation, GenerationResponse
from xpuray.api.guard import caller_of, guard, isolate
from xpuray.api.models import model_routes
from xpuray.api.monitoring import monitoring_routes
from xpuray.api.openapi import describe_api
from xpuray.api.reading import BodyReader
from xpuray.api.replicas import Replicas, SingleReplica
from xpuray.api.responses import request as responses
from xpuray.api.responses.body import ResponsesBody
from xpuray.api.trace import trace_of
from xpuray.config.settings import Settings
from xpuray.images.loader import RequestImages
from xpuray.lora.registry import AdapterRegistry
from xpuray.requests.chatting import Chat
from xpuray.requests.input_processor import InputProcessor
from xpuray.requests.pooling import PoolingProcessor, Task, check_task
from xpuray.supervision.queue_limit import MAX_QUEUED_TOKENS
from xpuray.supervision.service import TokenService
from xpuray_worker.loading.hub import shortfalls


class _Route(NamedTuple):
    """A route that takes JSON. `translate` gives sequences to run, or the whole answer at once."""

    path: str
    name: str
    body: type[Body]
    translate: Callable[[Any, Context], Generation | pooling.PoolingJob | dict[str, Any]]
    task: Task | None = "generate"  # None for a route that every model serves


_ROUTES = (
    _Route("/v1/completions", "complete", completions.CompletionBody, completions.translate),
    _Route("/v1/chat/completions", "complete_chat", chat.ChatBody, chat.translate),
    _Route("/v1/responses", "respond", ResponsesBody, responses.translate),
    _Route("/v1/messages", "create_message", MessagesBody, anthropic.translate),
    _Route("/v1/messages/count_tokens", "count_tokens", CountBody, anthropic.count_tokens),
    _Route("/tokenize", "tokenize", tokens.TokenizeBody, tokens.tokenize, None),
    _Route("/detokenize", "detokenize", tokens.DetokenizeBody, tokens.detokenize, None),
    _Route("/v1/embeddings", "embed", pooling.EmbeddingBody, pooling.embed, "embed"),
    *(_Route(f"{at}/rerank", "rerank", pooling.RerankBody, pooling.rerank, "score") for at in ("/v1", "", "/v2")),
    *(_Route(f"{at}/score", "score", pooling.ScoreBody, pooling.score, "score") for at in ("/v1", "")),
)
_WAYS: dict[Task, str] = {"generate": "/v1/chat/completions", "embed": "/v1/embeddings", "score": "/v1/rerank"}

logger = logging.getLogger(__name__)


def build_api(
    settings: Settings, service: TokenService, fallbacks: Sequence[str] = (), replicas: Replicas | None = None
) -> ASGIApp:
    """Loads the tokenizer and the adapters, which takes seconds. The service may still be starting."""
    input_processor = InputProcessor(settings)
    chatting, pooler = Chat(settings, input_processor), input_processor.pooler
    pooling_processor = PoolingProcessor(pooler, input_processor.tokenizer, MAX_QUEUED_TOKENS) if pooler else None
    registry = AdapterRegistry(settings, service.spool)
    reader, held_texts = BodyReader(), pooling.HeldTexts()
    of_images, notes = ((), ()) if pooler else (input_processor.image_loader.fallbacks, chatting.template_notes)
    fallbacks = [*fallbacks, *shortfalls(settings.model, settings.tokenizer), *of_images]
    for fallback in (*fallbacks, *notes):
        logger.warning("%s", fallback)
    replicas = replicas or SingleReplica(service, is_open=True)
    replicas.equip(registry, fallbacks, notes)

    def handler(route: _Route) -> Callable[[Request], Any]:
        async def handle(request: Request) -> Response:
            trace_of(request.scope).fields = route.body.known_fields()
            if route.task:
                check_task(pooler, route.task, _WAYS)
            capacity, request_id = service.capacity, request.headers.get("x-request-id")
            found: list[RequestImages] = []

            def off_the_loop(data: bytearray) -> Response:
                body = parse_body(data, route.body)
                served, caller = registry.find(body.model), caller_of(request.scope)
                context = Context(served, chatting, capacity, request_id, caller, found, pooling_processor)
                result = route.translate(body, context)
                if isinstance(result, pooling.PoolingJob):
                    for each in result.pooled.inputs:
                        each.sampling = isolate(each.sampling, request.scope, settings)
                    return pooling.PoolingResponse(result, service, held_texts)
                if not isinstance(result, Generation):
                    return json_response(result)
                for choice in result.choices:
                    choice.sampling = isolate(choice.sampling, request.scope, settings)
                return GenerationResponse(result, service)

            return await reader.read(request, off_the_loop)

        return handle

    app = FastAPI(title="xpuray", version=version("xpuray"), openapi_url=None)
    answer_errors(app)
    for route in _ROUTES:
        app.add_api_route(route.path, handler(route), methods=["POST"], name=route.name)
    app.include_router(model_routes(settings, service, registry))
    app.include_router(adapters.adapter_routes(replicas, settings.runtime_lora_dir, reader))
    app.include_router(monitoring_routes(replicas))
    bodies = {route.path: route.body for route in _ROUTES} | adapters.BODIES
    spec = describe_api(app, bodies, needs_key=bool(settings.api_key))

    @app.get("/openapi.json")
    async def openapi() -> Response:
        return json_response(spec)

    return guard(app, settings)
