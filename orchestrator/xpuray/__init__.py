"""An LLM server for workstations with several Intel GPUs."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xpuray.offline.llm import LLM, LoRARequest
    from xpuray.requests.pooling import PoolingParams
    from xpuray.requests.sampling_params import SamplingParams, StructuredOutputsParams

__all__ = ["LLM", "LoRARequest", "PoolingParams", "SamplingParams", "StructuredOutputsParams"]

# Loaded on first use, so that the command line starts quickly.
_HOMES = {
    "LLM": "xpuray.offline.llm",
    "LoRARequest": "xpuray.offline.llm",
    "PoolingParams": "xpuray.requests.pooling",
    "SamplingParams": "xpuray.requests.sampling_params",
    "StructuredOutputsParams": "xpuray.requests.sampling_params",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
