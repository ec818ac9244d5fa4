"""The images of open requests. Rank 0 may ask for one at any time: after a preemption, or in a new group."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from xpuray.errors import OverloadedError
from xpuray.images.image import Image
from xpuray_worker.protocol.messages import FetchImage, ImageData

MAX_HELD_BYTES = 2**30

logger = logging.getLogger(__name__)


class OpenImages:
    def __init__(self) -> None:
        self._requests: dict[object, dict[bytes, Image]] = {}
        self._num_bytes = 0
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="xpuray-open-images")

    @contextmanager
    def holding(self, images: Sequence[Image]) -> Iterator[None]:
        """A request that finds no other open is never refused."""
        key, num_bytes = object(), sum(image.num_bytes for image in images)
        if self._num_bytes and self._num_bytes + num_bytes > MAX_HELD_BYTES:
            raise OverloadedError(
                f"Open requests are at the limit of {MAX_HELD_BYTES >> 20:,} MiB of images. Try again later."
            )
        self._requests[key] = {image.digest: image for image in images}
        self._num_bytes += num_bytes
        try:
            yield
        finally:
            del self._requests[key]
            self._num_bytes -= num_bytes

    def answer(self, fetch: FetchImage) -> ImageData:
        """May block for a decode, on any thread."""
        image = next((held[fetch.digest] for held in list(self._requests.values()) if fetch.digest in held), None)
        try:
            return ImageData(fetch.digest, image.tensors() if image else b"")
        except Exception:  # rank 0 waits for an answer, and then fails only the sequences with this image
            logger.exception("An image could not be decoded again.")
            return ImageData(fetch.digest, b"")

    def answer_soon(self, fetch: FetchImage) -> asyncio.Future[ImageData]:
        return asyncio.wrap_future(self._thread.submit(self.answer, fetch))
