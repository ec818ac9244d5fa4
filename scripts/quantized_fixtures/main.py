"""Writes fixtures, each with its oracle. `write` runs this.

The libraries patch transformers, so each gets a process of its own, and the oracles are computed in this one.
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor

from scripts.quantized_fixtures.recipes import RECIPES
from scripts.quantized_fixtures.sources import model_class, random_tokens

ROOT = Path(__file__).resolve().parents[2]
KEPT = (
    "config.json",
    "quantize_config.json",
    "quantization_config.json",
    "hf_quant_config.json",
    "model*.safetensors*",
)
PROMPT = random_tokens(20, seed=0)
LIBRARY_DEADLINE_S = 1200


@torch.inference_mode()
def logprobs(folder: Path) -> Tensor:
    """[tokens - 1, vocabulary]. Row i is the distribution of the token after token i."""
    model, report = model_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return model(torch.tensor([PROMPT[:-1]]), use_cache=False).logits[0].log_softmax(-1)


def products(folder: Path) -> dict[str, Tensor]:
    """Each matrix times the cosines of 0, 1, 2 and so on: a small record to which every element adds."""
    return {
        name: (matrix.double() @ torch.arange(matrix.shape[1]).double().cos()).float()
        for name, matrix in load_file(folder / "model.safetensors").items()
        if matrix.ndim == 2 and matrix.dtype == torch.float32
    }


def write_fixture(name: str, work: Path) -> None:
    recipe, folder = RECIPES[name], ROOT / "tests/workers/loading/quantization/fixtures" / name
    expected = logprobs(work / "dequantized")
    distance = (expected - logprobs(work / "source")).abs().mean().item()
    assert 0 < distance < 0.7, f"{name} is {distance} from its source, which rounding does not explain"

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for path in (path for pattern in KEPT for path in (work / "saved").glob(pattern)):
        shutil.copyfile(path, folder / path.name)
    origin = {
        "versions": json.loads((work / "versions.json").read_text()),
        "written_by": recipe.library.written_by,
        "source": recipe.source,
        "options": recipe.options,
        "oracle": f"transformers {transformers.__version__}",
        "mean_distance_from_source": round(distance, 4),
    }
    (folder / "origin.json").write_text(json.dumps(origin, indent=2) + "\n")
    matrices = {key: each.numpy() for key, each in products(work / "dequantized").items()}
    np.savez(folder / "oracle.npz", prompt=PROMPT, logprobs=expected.numpy(), **matrices)
    print(f"Wrote {name}, whose logprobs are {distance:.3f} from its source's on average.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environments", type=Path)
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(RECIPES):
        parser.error(f"There is no recipe for {', '.join(sorted(unknown))}. Choose from {', '.join(RECIPES)}.")
    batches = defaultdict(list)
    for name in arguments.names or RECIPES:
        batches[RECIPES[name].environment, RECIPES[name].library].append(name)
    for (environment, _), names in batches.items():
        python = arguments.environments.absolute() / environment / "bin/python"
        with tempfile.TemporaryDirectory() as work:
            subprocess.run(
                [python, "-m", "scripts.quantized_fixtures.quantize", *names],
                cwd=work,
                env=os.environ | {"PYTHONPATH": str(ROOT)},
                check=True,
                timeout=LIBRARY_DEADLINE_S,
            )
            for name in names:
                write_fixture(name, Path(work) / name)


if __name__ == "__main__":
    main()
