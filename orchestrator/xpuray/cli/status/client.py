"""Reads `/status` and `/metrics` of a server."""

import json
import urllib.error
import urllib.request
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit

from xpuray.cli.status.plots import Totals, read_totals
from xpuray.escaping import harmless
from xpuray_worker.config import ConfigError

DEADLINE_S = 10.0
MAX_BYTES = 64 * 2**20


class NoAnswer(Exception):
    """Asking again may succeed, which it would not after a `ConfigError`."""


class Client:
    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        if not _is_address(self.url):
            raise ConfigError(f"{url!r} is not a server's address. Give --url one like http://127.0.0.1:8000.")
        if api_key and not (api_key.isascii() and api_key.isprintable()):  # urllib's own complaint would quote the key
            raise ConfigError("The API key has a character that a header cannot carry. Check it for a line break.")
        self._api_key = api_key
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def status(self) -> dict[str, Any]:
        body = self._get("status")
        try:
            status = json.loads(body)
        except ValueError:
            status = None
        if not isinstance(status, dict) or not _is_status(status):
            raise NoAnswer(f"What answers at {self.url}/status is not xpuray.")
        return status

    def totals(self) -> Totals:
        text = self._get("metrics").decode(errors="replace")
        try:
            return read_totals(text)
        except ValueError:
            raise NoAnswer(f"The metrics at {self.url}/metrics cannot be read.") from None

    def _get(self, route: str) -> bytes:
        address = f"{self.url}/{route}"
        request = urllib.request.Request(address)
        if self._api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
        try:
            with self._opener.open(request, timeout=DEADLINE_S) as reply:
                body: bytes = reply.read(MAX_BYTES)
        except (OSError, ValueError, HTTPException) as error:
            if isinstance(error, urllib.error.HTTPError) and error.code == 401:
                cause = "refused that API key. Give its own" if self._api_key else "needs its API key. Give it"
                raise ConfigError(f"{address} {cause} with --api-key or VLLM_API_KEY.") from None
            raise NoAnswer(f"No {route} at {address}: {harmless(str(getattr(error, 'reason', error)))}.") from None
        return body


def _is_status(status: dict[str, Any]) -> bool:
    bodies = status.get("models", [status])
    return isinstance(bodies, list) and all(
        isinstance(body, dict) and {"replicas", "incidents"} <= body.keys() for body in bodies
    )


def _is_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        is_whole = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return is_whole and url.isprintable() and " " not in url
