"""What every backend is, and the names of the operations."""

from typing import Protocol

OPERATIONS = ("norm", "activation", "rope", "attention", "linear", "sample")  # every decoder needs these
OPTIONAL_OPERATIONS = ("lora", "quantized", "experts", "delta", "encoder")


class UnsupportedError(RuntimeError):
    """A backend cannot work on this device, or with this dtype or shape. The message says why."""


class Backend(Protocol):
    """A backend is a class that inherits the Protocol of each operation that it has kernels for."""

    name: str
    replays_prompts: bool = False  # whether its attention and its delta net take prompts under a graph

    @property
    def operations(self) -> tuple[str, ...]:
        inherited = {vars(base).get("operation") for base in type(self).__mro__}
        return tuple(each for each in OPERATIONS + OPTIONAL_OPERATIONS if each in inherited)
