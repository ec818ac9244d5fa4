"""Every failure, in OpenAI's shape."""

from collections.abc import Mapping
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from xpuray.choice import GenerationError
from xpuray.request_error import RequestError
from xpuray.service import OverloadedError, UnavailableError

EXPECTED = (RequestError, GenerationError, OverloadedError, UnavailableError)


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, media_type="application/json")


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The HTTP status and the body."""
    message, param, code = str(error), None, None
    match error:
        case RequestError():
            status, kind, param, code = error.status, "invalid_request_error", error.param, error.code
        case HTTPException():
            status, kind, message = error.status_code, "invalid_request_error", error.detail
        case OverloadedError():
            status, kind = 429, "rate_limit_error"
        case UnavailableError():
            status, kind = 503, "service_unavailable_error"
        case GenerationError():
            status, kind = 500, "server_error"
        case _:
            status, kind, message = 500, "server_error", "The server failed on this request. Its log has the cause."
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def answer_errors(app: FastAPI) -> None:
    async def answer(_: Request, error: Exception) -> Response:
        status, body = describe(error)
        return json_response(body, status, error.headers if isinstance(error, HTTPException) else None)

    for kind in (*EXPECTED, HTTPException, Exception):
        app.add_exception_handler(kind, answer)
