"""Answers HTTP requests in place of the API until that is ready."""

from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from xpuray.service import TokenService


class Gate(Starlette):
    """A Starlette application, because Serve expects the lifespan and the routes of one."""

    def __init__(self, service: TokenService) -> None:
        super().__init__()
        self.error: str | None = None  # why it will never open
        self._service = service
        self._api: ASGIApp | None = None

    def open(self, api: ASGIApp) -> None:
        self._api = api

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await super().__call__(scope, receive, send)
        else:
            await (self._api or self._answer(scope["path"]))(scope, receive, send)

    def _answer(self, path: str) -> Response:
        if path == "/status":
            status = self._service.status()
            for replica in status["replicas"]:  # the ranks can be ready before the tokenizer is
                replica.update(state="failed" if self.error else "starting", cause=self._cause)
            return JSONResponse(status)
        if path == "/live" and self.error is None:
            return Response()
        error = {"message": self._cause, "type": "service_unavailable", "param": None, "code": 503}
        return JSONResponse({"error": error}, 503)

    @property
    def _cause(self) -> str:
        return self.error or "The model is still loading."
