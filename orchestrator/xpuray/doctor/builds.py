"""Judges whether torch and the packages that are built against it belong together. Pure."""

from collections.abc import Iterator, Mapping

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion

from xpuray.doctor.facts import Package
from xpuray.doctor.finding import EVERY_DEVICE, Finding
from xpuray_worker.config import DeviceKind

IPEX = "intel-extension-for-pytorch"
BINDING = "oneccl-bind-pt"
VLLM_KERNELS = "vllm-xpu-kernels"
INTEL_TRITONS = ("triton-xpu", "pytorch-triton-xpu")
TRITONS = ("triton", *INTEL_TRITONS)
PACKAGES = ("torch", IPEX, BINDING, VLLM_KERNELS, *TRITONS, "oneccl", "intel-sycl-rt", "dpctl")

_XPU_INDEX = "--index-url https://download.pytorch.org/whl/xpu"
_TORCH_OF_VLLM_KERNELS = {"0.1.16": "2.14"}  # its wheel declares no dependencies

Packages = Mapping[str, Package]


def judge_builds(packages: Packages, *, has_card: bool) -> Iterator[Finding]:
    if (torch := packages.get("torch")) is None:
        fix = f"Run: pip install torch {_XPU_INDEX if has_card else ''}".rstrip()
        yield Finding("torch", "fatal", "torch is not installed.", fix, EVERY_DEVICE)
        return
    if has_card and not torch.is_xpu_build:
        fix = f"Run: pip install --force-reinstall torch {_XPU_INDEX}"
        yield Finding("torch", "fatal", f"torch {torch.version} is not built for Intel GPUs.", fix)
    else:
        versions = ", ".join(f"{name} {package.version}" for name, package in packages.items())
        yield Finding("torch", "ok", f"Installed: {versions}.", devices=EVERY_DEVICE)
    yield from _judge_extensions(packages, torch)
    yield from _judge_triton(packages, torch)
    yield from _judge_pins(packages, torch)
    if "oneccl" in packages and packages["oneccl"].version.startswith("2022.2.0") and not torch.is_xpu_build:
        summary = "oneccl 2022.2.0 has been seen to crash as a group of CPU ranks forms."
        yield Finding("oneccl", "warning", summary, "Run: pip install oneccl==2022.1.2", ("cpu",))
    if "dpctl" in packages and has_card:
        summary = "With dpctl installed, every Ray process opens Level Zero as it starts."
        yield Finding("dpctl", "warning", summary, "Run: pip uninstall dpctl")


def _judge_extensions(packages: Packages, torch: Package) -> Iterator[Finding]:
    series = _series(torch.version)
    for check, name in (("ipex", IPEX), ("oneccl", BINDING)):
        package = packages.get(name)
        if package and (_series(package.version), package.is_xpu_build) != (series, torch.is_xpu_build):
            build = "XPU" if torch.is_xpu_build else "CPU"
            effect = "torch imports it as it starts" if package.loads_with_torch else "It cannot be used"
            yield Finding(
                check,
                "fatal" if package.loads_with_torch else "warning",
                f"{name} {package.version} is not built for torch {torch.version}. {effect}.",
                f"Install its {build} build for torch {series} if there is one, or run: pip uninstall {name}",
                EVERY_DEVICE if package.loads_with_torch else ("xpu", "cpu"),
            )
    if kernels := packages.get(VLLM_KERNELS):
        wanted = _TORCH_OF_VLLM_KERNELS.get(".".join(kernels.version.split(".")[:3]))
        if not torch.is_xpu_build or wanted not in (None, series):
            summary = f"{VLLM_KERNELS} {kernels.version} is not built for torch {torch.version}."
            pin = f"'torch=={wanted}.*'" if wanted else "torch"
            yield Finding("vllm-xpu", "warning", summary, f"Uninstall it, or run: pip install {pin} {_XPU_INDEX}")


def _judge_triton(packages: Packages, torch: Package) -> Iterator[Finding]:
    installed = [name for name in TRITONS if name in packages]
    fix = f"Run `pip uninstall {' '.join(installed)}`, then install torch again, which brings its own Triton."
    if len(installed) > 1:
        summary = f"{' and '.join(installed)} are installed over one another, in the one folder named triton."
        yield Finding("triton", "warning", summary, fix, ("xpu", "cuda"))
    elif torch.is_xpu_build and installed == ["triton"]:
        yield Finding("triton", "warning", f"triton {packages['triton'].version} has no Intel backend.", fix)


def _judge_pins(packages: Packages, torch: Package) -> Iterator[Finding]:
    """An XPU torch names the very oneCCL, SYCL runtime and Triton that it was built with."""
    devices: tuple[DeviceKind, ...] = ("xpu",) if torch.is_xpu_build else ("cuda",)
    for line in torch.requirements:
        try:
            requirement = Requirement(line)
            name = canonicalize_name(requirement.name)
            if name not in PACKAGES or (requirement.marker and not requirement.marker.evaluate({"extra": ""})):
                continue
            if name in packages and requirement.specifier.contains(packages[name].version, prereleases=True):
                continue
        except (InvalidRequirement, InvalidVersion):
            continue
        wanted = f"{name}{requirement.specifier}"
        found = f"{packages[name].version} is" if name in packages else "it is not"
        yield Finding(
            "triton" if name in TRITONS else "oneccl" if name == "oneccl" else "torch",
            "warning",
            f"torch {torch.version} needs {wanted}, and {found} installed.",
            f"Run: pip install '{wanted}'" + (f" {_XPU_INDEX}" if name in INTEL_TRITONS else ""),
            devices,
        )


def _series(version: str) -> str:
    return ".".join(version.split(".")[:2])
