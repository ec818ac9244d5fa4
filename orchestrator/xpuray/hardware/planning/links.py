"""What it costs cards to exchange data: by the name of a link, or as measured. Pure."""

import math
from dataclasses import dataclass

from xpuray_worker.config import ConfigError
from xpuray_worker.protocol.messages import Link

# An assumption: a copy to the host, a socket, and a copy back. The two copies alone gave an owner of B70s 3.5 GB/s.
HANDOFF = Link(200e-6, 2e9)
# Owners of B70s saw up to 3.3 GB/s from oneCCL's paths that cannot be recorded, and 10.3 from the one that can.
_LEAST_PEER_BYTES_S = 4e9


@dataclass(frozen=True)
class Interconnect:
    all_reduce: Link
    num_ranks: int = 2  # that `all_reduce` is for
    can_record: bool = True  # whether a graph can hold an all-reduce
    # Of a prefill's all-reduces or its compute, whichever is shorter, the share that the other hides. An assumption.
    overlap: float = 0.5
    handoff: Link = HANDOFF

    def among(self, num_ranks: int) -> Link:
        """Small sums go by doubling. Large ones go round a ring, in which a rank sends 2 (n - 1) / n of the bytes."""
        if num_ranks == 1:
            return Link(0.0, math.inf)
        rounds = math.log2(num_ranks) / math.log2(self.num_ranks)
        sent = (1 - 1 / num_ranks) / (1 - 1 / self.num_ranks)
        return Link(self.all_reduce.latency_s * rounds, self.all_reduce.bytes_per_s / sent)


# Owners' figures for oneCCL on two B70s. The 42 us are from vllm-project/vllm#54766, and the rest from
# hotschmoe/b70_ai_things, P2P_GPU.md.
LINKS = {
    "p2p": Interconnect(Link(42e-6, 10e9)),
    "host": Interconnect(Link(90e-6, 1.1e9), can_record=False),
}
DEFAULT_LINK = "p2p"


def read_link(text: str, num_ranks: int) -> Interconnect:
    """From --link. Figures count as measured across `num_ranks`."""
    if named := LINKS.get(text.strip().lower()):
        return named
    try:
        latency_us, gb_s = map(float, text.split(","))
    except ValueError:
        latency_us = gb_s = math.nan
    if not (0 <= latency_us <= 1e7 and 1e-4 <= gb_s <= 1e5):
        raise ConfigError(
            f"--link cannot be {text!r}. Write p2p, host, or the microseconds and GB/s that `xpuray selftest` prints, "
            "as in --link 42,10."
        )
    link, num_ranks = Link(latency_us * 1e-6, gb_s * 1e9), max(2, num_ranks)
    return Interconnect(link, num_ranks, Interconnect(link, num_ranks).among(2).bytes_per_s >= _LEAST_PEER_BYTES_S)
