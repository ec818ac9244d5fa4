"""Every operation in plain torch: the standard for the other backends, and the path that serves on a CPU."""

from xpuray_kernels.reference.backend import ReferenceBackend

__all__ = ["ReferenceBackend"]
