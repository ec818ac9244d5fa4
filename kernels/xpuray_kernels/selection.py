"""Chooses the backends for a device."""

import os

import torch

from xpuray_kernels.interface import Backend, Kernels
from xpuray_kernels.reference import ReferenceBackend


class BackendUnavailableError(RuntimeError):
    """A backend that was asked for by name cannot run here."""


def select_kernels(choice: str, device: torch.device) -> tuple[Kernels, list[str]]:
    """The kernels, and a sentence for each fallback. Only "auto" falls back."""
    if choice == "reference" or (choice == "auto" and device.type == "cpu"):
        return Kernels.all_from(ReferenceBackend()), []
    if choice == "triton":
        return Kernels.all_from(_triton(device)), []
    if choice != "auto":
        raise BackendUnavailableError(
            f"There is no kernel backend {choice!r}. Use --kernels auto, reference or triton."
        )
    try:
        return Kernels.all_from(_triton(device)), []
    except BackendUnavailableError as error:
        return Kernels.all_from(ReferenceBackend()), [f"Using the slower reference kernels. {error}"]


def _triton(device: torch.device) -> Backend:
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        raise BackendUnavailableError(
            "The Triton kernels need a GPU. Use --kernels auto on a CPU, "
            "or set TRITON_INTERPRET=1 to test them in Triton's slow interpreter."
        )
    try:
        from xpuray_kernels.triton.backend import TritonBackend
    except Exception as error:  # a Triton that does not match torch fails to load in many ways
        raise BackendUnavailableError(
            f"Triton does not load ({type(error).__name__}: {error}). "
            "Install the Triton that belongs to this torch build, or use --kernels reference."
        ) from error
    return TritonBackend(device)
