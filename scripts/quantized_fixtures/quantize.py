"""Runs in a library's environment. For each recipe named, leaves source/, saved/ and dequantized/ in a folder."""

import copy
import json
import sys
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors.torch import save_file

from scripts.quantized_fixtures.libraries import Matrices, read_config, read_tensors
from scripts.quantized_fixtures.recipes import RECIPES, Recipe
from scripts.quantized_fixtures.sources import tokenizer, write_source

_NOT_WEIGHTS = ("_proj_blocks", "_proj_scales", ".k_scale", ".v_scale")


def write_dequantized(saved: Path, matrices: Matrices, folder: Path) -> None:
    assert matrices and all(matrix.dtype == torch.float32 for matrix in matrices.values())
    tensors = {
        name: tensor
        for name, tensor in read_tensors(saved).items()
        if (name.rpartition(".")[0] not in matrices or name.endswith(".bias")) and not name.endswith(_NOT_WEIGHTS)
    }
    tensors |= {
        name if matrix.ndim == 3 else f"{name}.weight": matrix.contiguous() for name, matrix in matrices.items()
    }
    config = read_config(saved)
    config.pop("quantization_config", None)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def quantize(recipe: Recipe, work: Path) -> None:
    torch.manual_seed(0)
    recipe.library.write(work / "source", work / "saved", **copy.deepcopy(recipe.options))
    tokenizer().save_pretrained(work / "saved")
    with torch.no_grad():
        write_dequantized(work / "saved", recipe.library.dequantize(work / "saved"), work / "dequantized")
    packages = (*recipe.library.packages, "transformers", "torch")
    (work / "versions.json").write_text(json.dumps({package: version(package) for package in packages}))


def main(names: list[str]) -> None:
    for name in names:  # before a library has patched transformers
        write_source(RECIPES[name].source, RECIPES[name].dtype, Path.cwd() / name / "source")
    for name in names:
        quantize(RECIPES[name], Path.cwd() / name)


if __name__ == "__main__":
    main(sys.argv[1:])
