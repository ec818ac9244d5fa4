"""Decodes the images of requests on threads of its own. One that was seen before costs only a hash."""

import asyncio
import hashlib
import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import PIL.Image

from xpuray.config.settings import Settings
from xpuray.errors import OverloadedError, RequestError, image_error
from xpuray.images.decoding import decode
from xpuray.images.image import Image
from xpuray.images.processing import Grid, Processor
from xpuray.images.sources import fetch, is_data_url, read_data_url
from xpuray_worker.config import ConfigError
from xpuray_worker.loading.checkpoint import read_config
from xpuray_worker.models.vision import read_tower

# Of one request:
MAX_TOTAL_PIXELS = 512_000_000
MAX_FETCHED_BYTES = 64 * 2**20
DEADLINE_S = 120.0
# Of all:
MAX_WAITING = 32
NUM_THREADS = 2
REMEMBERED_IMAGES = 2**15
MAX_TENSOR_BYTES = 256 * 2**20

Source = str | PIL.Image.Image  # a URL, or what `LLM` was given
_File = str | bytes | PIL.Image.Image  # here a string is a data URL
Value = TypeVar("Value")

logger = logging.getLogger(__name__)


class _Facts(NamedTuple):
    digest: bytes
    grid: Grid
    num_pixels: int


class _Recent(Generic[Value]):
    """Drops the least recently used. Safe to use from several threads."""

    def __init__(self, limit: int, size: Callable[[Value], int]) -> None:
        self._room, self._size = limit, size
        self._values: OrderedDict[bytes, Value] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: bytes) -> Value | None:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
            return self._values.get(key)

    def put(self, key: bytes, value: Value) -> None:
        with self._lock:
            if key not in self._values:
                self._values[key] = value
                self._room -= self._size(value)
            while self._room < 0:
                self._room += self._size(self._values.popitem(last=False)[1])


class ImageLoader:
    """Safe to use from several threads. Making it takes seconds if the model has a tower."""

    def __init__(self, settings: Settings, folder: Path) -> None:
        self.settings = settings
        self.threads = ThreadPoolExecutor(NUM_THREADS, thread_name_prefix="xpuray-images")
        self.places = threading.Semaphore(MAX_WAITING)
        self._folder = folder
        self.fallbacks: list[str] = []
        self._processor: Processor | None = None
        self._facts: _Recent[_Facts] = _Recent(REMEMBERED_IMAGES, lambda _: 1)
        self._tensors: _Recent[bytes] = _Recent(MAX_TENSOR_BYTES, len)
        if settings.max_images and not settings.skip_tokenizer_init:
            self._prepare()

    def _prepare(self) -> None:
        """transformers' processors import much of torch. At the first image, that would pause every stream."""
        try:
            config = read_config(self._folder, self.settings.hf_overrides)
            if tower := read_tower(config):
                self._processor = Processor(self._folder, config, tower, self.settings)
        except ConfigError:  # the engine logs why
            pass
        except Exception as error:  # a torchvision that does not suit torch fails in many ways
            logger.exception("transformers' image processor cannot be loaded.")
            root = error.__cause__ or error  # transformers wraps a failed import in words that hide it
            cause = str(root).strip().partition("\n")[0][:300]
            self.fallbacks.append(
                f"Images are refused, as transformers' image processor cannot be loaded ({type(root).__name__}: "
                f"{cause}). Check the model's processor config. If torchvision is installed, it must suit torch."
            )

    @property
    def processor(self) -> Processor:
        assert self._processor is not None  # `check_count` has refused images otherwise
        return self._processor

    def check_count(self, count: int, max_tokens: int) -> None:
        if not (max_tokens and self._processor):
            raise image_error(f"{self._why_none()} Leave images out of the request.", "unsupported_parameter")
        if count > self.settings.max_images:
            raise image_error(
                f"The request has {count:,} images, and the limit is {self.settings.max_images:,}. "
                "Send fewer, or raise --limit-mm-per-prompt."
            )

    def recall(self, file: _File, max_tokens: int, owner: bytes) -> Image | None:
        """Only what the same `owner` has had kept is found."""
        facts = None if isinstance(file, PIL.Image.Image) else self._facts.get(_key(file, max_tokens, owner))
        return self._image(facts, file, max_tokens) if facts else None

    def load(self, file: _File, max_tokens: int, owner: bytes, keeps: bool) -> Image:
        if known := self.recall(file, max_tokens, owner):
            return known
        tensors, grid, num_pixels = self._process(file, max_tokens)
        facts = _Facts(_hash(tensors, grid, owner), grid, num_pixels)
        self._tensors.put(facts.digest, tensors)
        if keeps and not isinstance(file, PIL.Image.Image):
            self._facts.put(_key(file, max_tokens, owner), facts)
        return self._image(facts, file, max_tokens)

    def _image(self, facts: _Facts, file: _File, max_tokens: int) -> Image:
        def tensors() -> bytes:
            return self._tensors.get(facts.digest) or self._process(file, max_tokens)[0]

        return Image(*facts, 0 if isinstance(file, PIL.Image.Image) else len(file), tensors)

    def _process(self, file: _File, max_tokens: int) -> tuple[bytes, Grid, int]:
        pixels = decode(read_data_url(file) if isinstance(file, str) else file)
        return *self.processor.process(pixels, max_tokens), pixels.width * pixels.height

    def _why_none(self) -> str:
        if self.settings.language_model_only:
            return "This server was started with --language-model-only."
        if not self.settings.max_images:
            return "This server's --limit-mm-per-prompt allows no image."
        if self.settings.skip_tokenizer_init:
            return "This server was started with --skip-tokenizer-init."
        if self.fallbacks:
            return "The image processor could not be loaded, and the log and /status say why."
        try:
            if read_tower(read_config(self._folder, self.settings.hf_overrides)) is None:
                return "This model is served as text only: images work with Qwen3.5's family and Gemma 4."
        except ConfigError as error:
            return str(error)
        return "This model's vision tower was left out at start-up, and the log and /status say why."


class RequestImages:
    """Those of one request. Making it hashes them, and `load` does the rest."""

    def __init__(
        self, loader: ImageLoader, sources: Sequence[Source], max_tokens: int, owner: bytes, *, keeps: bool
    ) -> None:
        loader.check_count(len(sources), max_tokens)
        self._loader, self._sources = loader, sources
        self._load = partial(loader.load, max_tokens=max_tokens, owner=owner, keeps=keeps)
        self._images = [None if _is_address(each) else loader.recall(each, max_tokens, owner) for each in sources]
        self._check_pixels()

    @property
    def is_loaded(self) -> bool:
        return all(self._images)

    @property
    def images(self) -> list[Image]:
        return [image for image in self._images if image]

    async def load(self) -> None:
        """One image at a time, so that requests take turns on the threads."""
        if not self._loader.places.acquire(blocking=False):
            raise OverloadedError(f"{MAX_WAITING} requests are waiting for their images. Try again later.")
        try:
            async with asyncio.timeout(DEADLINE_S):
                await self._load_each()
        except TimeoutError:
            raise OverloadedError(f"The images were not decoded within {DEADLINE_S:.0f} s. Try again.") from None
        finally:
            self._loader.places.release()

    async def _load_each(self) -> None:
        num_fetched_bytes = 0
        for index, source in enumerate(self._sources):
            if self._images[index]:
                continue
            try:
                file: _File = source
                if isinstance(source, str) and _is_address(source):  # what it holds may have changed
                    file = await fetch(source, self._loader.settings)
                    num_fetched_bytes += len(file)
                if num_fetched_bytes > MAX_FETCHED_BYTES:
                    raise image_error(f"The fetched images are over {MAX_FETCHED_BYTES >> 20} MiB in all. Send fewer.")
                self._images[index] = await asyncio.wrap_future(self._loader.threads.submit(self._load, file))
            except RequestError as error:
                place = f" (Image {index + 1} of {len(self._sources)}.)" if len(self._sources) > 1 else ""
                raise RequestError(f"{error}{place}", error.param, code=error.code) from None
            self._check_pixels()

    def _check_pixels(self) -> None:
        if sum(image.num_pixels for image in self.images) > MAX_TOTAL_PIXELS:
            raise image_error(f"The images have over {MAX_TOTAL_PIXELS:,} pixels in all. Send fewer or smaller ones.")


def _is_address(source: Source) -> bool:
    return isinstance(source, str) and not is_data_url(source)


def _key(file: str | bytes, max_tokens: int, owner: bytes) -> bytes:
    is_url = isinstance(file, str)
    return _hash(file.encode(errors="replace") if isinstance(file, str) else file, (is_url, max_tokens), owner)


def _hash(data: bytes, *context: object) -> bytes:
    """The owner is part of every digest, so that the time of an answer tells nothing of another's images."""
    digest = hashlib.sha256(ascii(context).encode())
    digest.update(data)
    return digest.digest()[:16]
