"""transformers' image processor for a checkpoint's tower, and the tokens that stand for an image."""

from collections.abc import Mapping
from math import isqrt, sqrt
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from safetensors.numpy import save

from xpuray.config.settings import Settings
from xpuray_worker.models.vision import Tower

Grid = tuple[int, int]  # rows and columns of tokens

# What the family's checkpoints state, for one that has lost the file. The class's own defaults are an older model's.
_QWEN: dict[str, Any] = {
    "size": {"shortest_edge": 2**16, "longest_edge": 2**24},
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


class Processor:
    """Safe to use from several threads."""

    def __init__(self, folder: Path, config: Mapping[str, Any], tower: Tower, settings: Settings) -> None:
        """The sizes of patches are the tower's, whatever the processor's file says."""
        from transformers import Gemma4ImageProcessorPil, Qwen2VLImageProcessorPil

        self._is_qwen, self._merge = tower.kind == "qwen3_5", tower.merge
        kind: Any = Qwen2VLImageProcessorPil if self._is_qwen else Gemma4ImageProcessorPil
        stated: dict[str, Any] = kind.get_image_processor_dict(folder)[0] if _is_described(folder) else {}
        frames = config["vision_config"].get("temporal_patch_size", 2) if self._is_qwen else 1
        patch_size = isqrt(tower.patch_elements // (3 * frames))
        self._token_side = patch_size * tower.merge
        self.token_id = tower.image_token_id
        # Tokens around an image's own: those that a chat template writes, and those that come with the expansion.
        self.template_frame: tuple[int, ...] = ()
        self.frame: tuple[int, ...] = ()
        if self._is_qwen:
            given = {name: settings.mm_processor_kwargs.get(name) for name in ("min_pixels", "max_pixels")}
            stated = _QWEN | {name: value for name, value in (*stated.items(), *given.items()) if value is not None}
            stated |= {"size": dict(stated["size"]), "merge_size": tower.merge, "temporal_patch_size": frames}
            self.template_frame = config.get("vision_start_token_id", 248053), config.get("vision_end_token_id", 248054)
        else:
            stated["pooling_kernel_size"] = tower.merge
            if settings.max_soft_tokens:
                stated["max_soft_tokens"] = settings.max_soft_tokens
            self.frame = config.get("boi_token_id", 255999), config.get("eoi_token_id", 258882)
        self._processor = kind.from_dict(stated | {"patch_size": patch_size, "do_resize": True})

    def process(self, image: Image.Image, max_tokens: int) -> tuple[bytes, Grid]:
        """The tensors as safetensors. Their values stay bytes, and the tower normalizes them."""
        options = {}
        if self._is_qwen:
            size = self._processor.size
            most = min(size.longest_edge or 2**24, max_tokens * self._token_side**2)
            options["size"] = {"shortest_edge": min(size.shortest_edge or 1, most), "longest_edge": most}
        pixels, grid = self._run(image, **options)
        if grid[0] * grid[1] > max_tokens:  # Qwen's rounds up, and Gemma's takes only a few budgets
            rows, columns = _shrunk(grid, max_tokens)
            smaller = image.resize((columns * self._token_side, rows * self._token_side), Image.Resampling.BICUBIC)
            pixels, grid = self._run(smaller, do_resize=False)
        tensors = {"pixel_values": np.ascontiguousarray(pixels, np.uint8)}
        if self._processor.do_normalize:
            tensors |= {each: np.full(3, getattr(self._processor, each), "f") for each in ("image_mean", "image_std")}
        return save(tensors), grid

    def _run(self, image: Image.Image, **options: Any) -> tuple[np.ndarray, Grid]:
        result = self._processor(image, do_rescale=False, do_normalize=False, return_tensors="np", **options)
        rows, columns = (
            result["image_grid_thw"][0, 1:] if self._is_qwen else result["image_position_ids"][0].max(0)[::-1] + 1
        )
        return result["pixel_values"], (int(rows) // self._merge, int(columns) // self._merge)


def _is_described(folder: Path) -> bool:
    newer = folder / "processor_config.json"
    is_in_newer = newer.is_file() and b'"image_processor"' in newer.read_bytes()
    return is_in_newer or (folder / "preprocessor_config.json").is_file()


def _shrunk(grid: Grid, max_tokens: int) -> Grid:
    scale = sqrt(max_tokens / (grid[0] * grid[1]))
    rows, columns = (min(max(1, int(side * scale)), max_tokens) for side in grid)
    return rows, columns
