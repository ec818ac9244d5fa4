"""The environment that each rank's process is born with. Pure.

Level Zero and CUDA read their mask once, so it must be right from exec onwards.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from xpuray.hardware.cards import MASK_VARIABLES
from xpuray.supervision.observations import RankPlacement
from xpuray_kernels.autotune.host_software import ALLOCATOR_VARIABLES

# The selector counts cards after the mask has renumbered them, so beside a rank's mask it can select nothing.
SELECTOR_VARIABLE = "ONEAPI_DEVICE_SELECTOR"

HUB_PREFIXES = ("HF_", "HUGGINGFACE_", "HUGGING_FACE_", "TRANSFORMERS_")
_PREFIXES = (
    *HUB_PREFIXES,
    *("CCL_", "ZE_", "ZES_", "UR_", "SYCL_", "FI_", "I_MPI_", "IPEX_", "NEO_"),
    *("NCCL_", "GLOO_", "PYTORCH_", "TORCH_", "TRITON_", "OMP_"),
)
_NAMES = ("GLIBC_TUNABLES", "NEOReadDebugKeys", "EnableDeferBacking", "CUDA_VISIBLE_DEVICES", SELECTOR_VARIABLE)

# Huge pages for the weights, and activations that are not given back and faulted in again at every layer.
_CPU_MALLOC = f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold={32 << 20}:glibc.malloc.trim_threshold={1 << 30}"

_EXPANDABLE = re.compile(r"expandable_segments\s*:\s*True")

_RAY_SETS_NO_MASK = {f"RAY_EXPERIMENTAL_NOSET_{name}": "1" for name in MASK_VARIABLES.values()}


@dataclass(frozen=True)
class RankEnvironment:
    variables: dict[str, str]
    removed: tuple[str, ...]  # from what the Ray node would hand down
    cpus: tuple[int, ...]  # empty leaves the rank free to run on any
    device_index: int  # of the rank's own card, among those it sees


def operator_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """The part of the operator's environment that concerns the ranks."""
    return {name: value for name, value in environ.items() if name.startswith(_PREFIXES) or name in _NAMES}


def without_expandable_segments(operator: Mapping[str, str]) -> dict[str, str]:
    """The variables that a group of Intel cards gets in place of the operator's, as oneCCL crashes on such memory."""
    asking = [name for name in ALLOCATOR_VARIABLES if _EXPANDABLE.search(operator.get(name, ""))]
    return {name: _EXPANDABLE.sub("expandable_segments:False", operator[name]) for name in asking}


def environments_for(
    placements: Sequence[RankPlacement], variables: Mapping[str, str], *, sees_group: bool, shares_cpus: bool = False
) -> tuple[RankEnvironment, ...]:
    """Beside other models, any of which may be idle, a rank may use every core, and its threads sleep as they wait."""
    variables = {"OMP_WAIT_POLICY": "PASSIVE", **variables} if shares_cpus else variables
    ranks = (rank_environment(placements, rank, variables, sees_group=sees_group) for rank in range(len(placements)))
    return tuple(replace(each, cpus=()) if shares_cpus else each for each in ranks)


def rank_environment(
    placements: Sequence[RankPlacement], rank: int, operator: Mapping[str, str], *, sees_group: bool = False
) -> RankEnvironment:
    host, card = placements[rank].host, placements[rank].card
    neighbours = [other for other, each in enumerate(placements) if each.host == host]
    # A collective library joins the ranks of one stage, and knows of no others.
    stage = [other for other, each in enumerate(placements) if each.stage == placements[rank].stage]
    peers = [other for other in stage if other in neighbours]
    # Equal shares, because every step waits for the slowest rank.
    partition, num_partitions = placements[rank].partition, placements[rank].num_partitions
    width = len(host.cores) // num_partitions
    share = width // len(neighbours)
    first = partition * width + neighbours.index(rank) * share
    cores = host.cores[first : first + share] if partition < num_partitions else ()

    variables = {"OMP_NUM_THREADS": str(max(1, min(share, host.cpu_quota // (num_partitions * len(neighbours)))))}
    if card is None:
        variables["GLIBC_TUNABLES"] = _CPU_MALLOC
    if len(neighbours) == len(placements):
        variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    variables |= operator_variables(operator) | _RAY_SETS_NO_MASK
    variables.pop(SELECTOR_VARIABLE, None)
    variables |= {
        "RANK": str(rank),
        "WORLD_SIZE": str(len(placements)),
        "LOCAL_RANK": str(peers.index(rank)),
        "LOCAL_WORLD_SIZE": str(len(peers)),
    }
    if card is None:
        return RankEnvironment(variables, (SELECTOR_VARIABLE,), tuple(cpu for core in cores for cpu in core), 0)

    # Sorted, because Level Zero's mask filters and does not reorder.
    visible = sorted({each for peer in peers if (each := placements[peer].card)}) if sees_group else [card]
    variables |= card.mask_variables(visible)
    if card.kind == "cuda":
        variables["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # the order of nvidia-smi
    removed = [SELECTOR_VARIABLE]
    if card.kind == "xpu" and len(stage) > 1:
        variables |= without_expandable_segments(operator)
        removed += [name for name in ALLOCATOR_VARIABLES if name not in variables]
    return RankEnvironment(variables, tuple(removed), (), visible.index(card))
