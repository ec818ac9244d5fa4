"""Loads the vision tower on rank 0 if it fits, and proves it. One that fails is left out aloud."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from math import isqrt
from pathlib import Path
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from xpuray_kernels.ops.interface import Batch, UnsupportedError
from xpuray_kernels.out_of_memory import is_out_of_memory
from xpuray_worker.config import ConfigError, EngineConfig
from xpuray_worker.device import Device
from xpuray_worker.distributed.interface import Collective
from xpuray_worker.distributed.numbers import gather_numbers
from xpuray_worker.layers.attention import PagedAttention
from xpuray_worker.layers.model import Model
from xpuray_worker.layers.vision import load_tower
from xpuray_worker.loading.checkpoint import fetch_tower_files
from xpuray_worker.models.vision import Tower, read_tower
from xpuray_worker.protocol.messages import Capacity, ImageSpan, Loading, Sampling
from xpuray_worker.running.images import Images
from xpuray_worker.running.runner import Runner
from xpuray_worker.scheduling.images.fitting import fit_tower, left_out
from xpuray_worker.scheduling.plan import Admission, ImagePart, made_up_pages, prefill_plan
from xpuray_worker.scheduling.speculation.fitting import Fit, Room

_CPU_TOKENS = 16  # the largest image would take a CPU minutes, and it has no card's memory to run short of
_STEP_TOKENS = 96


class TowerChoice:
    """Every rank makes the same calls, and comes to the same choice."""

    def __init__(self, config: EngineConfig, folder: Path, stated: Mapping[str, Any], device: Device) -> None:
        """`stated` is config.json. It downloads the tower's files."""
        self._source = None if config.load_format == "dummy" else folder
        self._device = device
        self.tower: Tower | None = None
        self.images: Images | None = None
        self.off_reason: str | None = None
        self.proofs: list[str] = []
        try:
            self.tower = read_tower(stated) if config.max_images else None
        except ConfigError as error:
            self.off_reason = left_out(error)
        if self.tower and self._source:
            fetch_tower_files(config.model, config.revision, config.download_dir, folder)

    def load(self, room: Room, fit: Fit, model: Model, group: Collective, report: Callable[[Loading], None]) -> Fit:
        """The fit with the tower, or else the one that was given."""
        if (tower := self.tower) is None:
            return fit
        try:
            seeing = fit_tower(room, fit, tower)
        except ConfigError as error:
            self.off_reason = left_out(error)
            return fit
        report(Loading("weights"))
        has_loaded = self._succeeds(partial(self._load, tower, model, seeing.capacity, group.rank), group)
        report(Loading("cache"))
        return seeing if has_loaded else fit

    def prove(self, runner: Runner, capacity: Capacity, group: Collective) -> Capacity:
        """With the largest image, once the cache and the graphs have their memory."""
        if self.images is None:
            return capacity
        tokens = (
            min(capacity.max_image_tokens, _CPU_TOKENS) if self._device.kind == "cpu" else capacity.max_image_tokens
        )
        if not self._succeeds(partial(self._time, tokens), group):
            runner.images = None
            return structs.replace(capacity, max_image_tokens=0, images_attend_both_ways=False)
        if self._device.kind != "cpu":  # the CPU compiles nothing
            _step_with_an_image(runner, self.images, capacity)
        self.proofs.append(f"The vision tower gave finite embeddings for an image of {tokens:,} tokens.")
        return capacity

    def _load(self, tower: Tower, model: Model, capacity: Capacity, rank: int) -> None:
        if tower.output_size != model.hidden_size:
            raise ConfigError(f"Its embeddings have {tower.output_size} elements, and the model's {model.hidden_size}.")
        if tower.attends_both_ways:
            _attend_both_ways(model, capacity.block_size, self._device)
        encoder = None if rank else load_tower(tower, self._source, self._device.torch_device, model.dtype)
        self.images = Images(tower, encoder, model, self._device)
        self._encode(1)

    def _time(self, tokens: int) -> None:
        """The time is shared between tokens and pairs as the arithmetic is."""
        assert self.images is not None
        if self._device.kind != "cpu":  # the first run sets up the libraries' kernels
            self._encode(tokens)
        began_s = time.perf_counter()
        self._encode(tokens)
        took_s, tower = time.perf_counter() - began_s, self.images.tower
        pair = (tower.flops(2) - 2 * tower.flops(1)) / 2
        flop_s = took_s / tower.flops(tokens)
        self.images.costs_s = flop_s * (tower.flops(1) - pair), flop_s * pair

    def _encode(self, tokens: int) -> None:
        assert self.images is not None
        encoder = self.images.encoder
        if encoder and not encoder.encode(*_made_up_image(self.images.tower, tokens)).isfinite().all():
            raise ConfigError("Its output is not finite. In float16 that is usually an overflow: try --dtype bfloat16.")

    def _succeeds(self, attempt: Callable[[], None], group: Collective) -> bool:
        """On every rank. The attempt makes no collective call."""
        problem = None
        try:
            attempt()
        except ConfigError as error:
            problem = str(error)
        except UnsupportedError as error:
            problem = f"The chosen kernels cannot run images, as {error}. Pass --kernels triton."
        except (RuntimeError, MemoryError) as error:
            problem = f"It failed on {self._device.name} ({' '.join(str(error).split())[:200]})."
            if is_out_of_memory(error):
                problem = f"{self._device.name} ran out of memory. Allow smaller images with --mm-processor-kwargs."
        if not any(gather_numbers(problem is not None, self._device, group)):
            return True
        self.images, self.off_reason = None, left_out(problem or "It failed on another rank. See that rank's log.")
        self._device.release_memory()
        return False


def _made_up_image(tower: Tower, tokens: int) -> tuple[dict[str, Tensor], tuple[int, int]]:
    """Of nearly so many tokens, and no more."""
    grid = isqrt(tokens), tokens // isqrt(tokens)
    shape, generator = (grid[0] * grid[1] * tower.merge**2, tower.patch_elements), torch.Generator().manual_seed(0)
    return {"pixel_values": torch.randint(256, shape, dtype=torch.uint8, generator=generator)}, grid


def _attend_both_ways(model: Model, block_size: int, device: Device) -> None:
    """Raises `UnsupportedError` if the backend cannot. In a whole pass, that would leave other ranks in a sum."""
    layers = {each.attention.cache_shape: each.attention for each in model.layers}
    upload, backend = device.upload, model.parts.kernels.attention
    places, lengths = upload([0, 1]), (upload([[0]]).int(), upload([0, 2]).int(), upload([2]).int())
    for layer in (each for each in layers.values() if isinstance(each, PagedAttention)):
        shape = layer.cache_shape
        cache = backend.allocate_cache(shape, 1, block_size, device.torch_device)
        heads = torch.zeros(2, shape.num_kv_heads, shape.head_size, dtype=model.dtype, device=device.torch_device)
        backend.write_cache(heads, heads, cache, places)
        layer.attend(heads, Batch(places, places, *lengths, 0, [2], [2], visible_ends=upload([2, 2]).int()), cache)


def _step_with_an_image(runner: Runner, images: Images, capacity: Capacity) -> None:
    most = min(_STEP_TOKENS, capacity.max_image_tokens, capacity.max_num_batched_tokens - 1, capacity.max_model_len - 2)
    if most < 1:
        return
    pixels, grid = _made_up_image(images.tower, most)
    span = ImageSpan(b"", 0, length := grid[0] * grid[1], grid)
    images.pixels[span.digest] = pixels
    plan = structs.replace(
        prefill_plan(0, 0, length + 1),
        admissions=[Admission(0, [0] * (length + 1), [], Sampling(max_tokens=1, images=(span,)), 1)],
        new_pages=made_up_pages(capacity, [0], length + 1),
        images=[ImagePart(span, 0, length, 0, True)],
    )
    runner.run(plan)
    images.keep(())
