"""The `xpuray serve` command that carries out a plan. Pure."""

import json
import math
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from xpuray.config.spellings import flag
from xpuray.config.vllm_options import PARTITION_VARIABLE
from xpuray.hardware.planning.survey import Plan
from xpuray_worker.models import Architecture


def launch_line(plan: Plan, model: str, given: Mapping[str, Any], partition: Sequence[int] | None = None) -> str | None:
    """The plan was made under the flags `given`, by the names of their settings, and under that `partition`."""
    if (chosen := plan.chosen) is None:
        return None
    decided = {
        "device": plan.hardware.product.kind,
        "tensor_parallel_size": chosen.tensor_parallel_size if chosen.tensor_parallel_size > 1 else None,
        "pipeline_parallel_size": chosen.pipeline_parallel_size if chosen.pipeline_parallel_size > 1 else None,
        "data_parallel_size": plan.num_replicas if plan.num_replicas > 1 else None,
        "quantization": chosen.quantization,
        "kv_cache_dtype": "fp8" if plan.has_tried_fp8_cache else None,
        # The engine then takes what it measures, and starts even if that is less than the estimate.
        "max_model_len": "auto" if plan.max_model_len is None and not chosen.has_margin else None,
    }
    variables = plan.hardware.mask(plan.num_replicas * chosen.world_size)
    if partition:
        variables[PARTITION_VARIABLE] = ",".join(map(str, partition))
    words = [*(f"{name}={value}" for name, value in variables.items()), "xpuray", "serve", model]
    for name, value in {**given, **{name: value for name, value in decided.items() if value is not None}}.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        else:
            words += [flag(name), json.dumps(value, separators=(",", ":")) if isinstance(value, dict) else str(value)]
    return shlex.join(words)


def stretching(architecture: Architecture, max_model_len: int | None) -> dict[str, Any]:
    """The overrides that let a model without a RoPE scaling take a context beyond its own, if that is asked for."""
    if any(rope.scaling for rope in architecture.ropes) or (max_model_len or 0) <= architecture.max_context:
        return {}
    factor = float(math.ceil((max_model_len or 0) / architecture.max_context))
    scaling = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": architecture.max_context}
    return {"rope_scaling": scaling}
