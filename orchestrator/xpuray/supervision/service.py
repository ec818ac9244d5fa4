"""What the API needs of whatever produces tokens."""

from collections.abc import Sequence
from typing import Any, Protocol

from xpuray.lora.spool import Spool
from xpuray.metrics import Snapshot
from xpuray.supervision.open_images import OpenImages
from xpuray_worker.protocol.messages import Capacity, Output, Sampling
from xpuray_worker.protocol.tokens import Tokens

LOADING = "The model is still loading."


class TokenStream(Protocol):
    """The tokens of the sequences that one request opened."""

    async def read(self, wait_s: float) -> list[tuple[int, Output]]:
        """All that has arrived, each with its sequence's index in the request; empty if `wait_s` passed first.

        Every sequence ends with an output that has a finish reason, unless it was cancelled.
        """

    def cancel(self, index: int) -> None:
        """Frees one sequence that met a stop string. Nothing more is read for it."""

    def close(self) -> None:
        """Frees whatever is still open. It may be called twice."""


class TokenService(Protocol):
    """Used from one event loop."""

    spool: Spool  # where it finds the adapters that sequences name
    images: OpenImages  # likewise

    @property
    def capacity(self) -> Capacity:
        """Raises `UnavailableError` until the first group has started."""

    @property
    def healthy(self) -> bool:
        """Whether requests make progress."""

    @property
    def live(self) -> bool:
        """False once there is no hope of serving again."""

    def open(self, sequences: Sequence[tuple[Tokens, Sampling]]) -> TokenStream:
        """Starts all of the checked prompts or none. Raises `UnavailableError`, `OverloadedError` or `RequestError`."""

    def status(self) -> dict[str, Any]:
        """The body of `/status`."""

    def metrics(self) -> Sequence[Snapshot]:
        """One for each replica, at any time, even before the first group has started."""
