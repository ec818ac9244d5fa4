"""All the ranks of a pipeline as one group, for the decisions of start-up. Everything goes through rank 0."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from xpuray_worker.distributed.interface import Collective, CollectiveError
from xpuray_worker.distributed.rendezvous import DEADLINE
from xpuray_worker.protocol.channel import Channel
from xpuray_worker.protocol.messages import Wiring
from xpuray_worker.protocol.progress import ProgressPage


class Gathered(Struct, frozen=True, tag=True):
    parts: dict[int, bytes]  # by rank


class Star(Collective):
    """`peers` are the followers on rank 0, and the leader on any other. They carry nothing else meanwhile."""

    name = "sockets"
    graph_obstacle = "a graph cannot record sockets"

    def __init__(self, wiring: Wiring, peers: Sequence[Channel[Any]], progress: ProgressPage) -> None:
        self.rank = wiring.rank
        self.world_size = wiring.world_size
        self.progress = progress
        self._peers = peers

    def exchange(self, data: bytes) -> list[bytes]:
        """Every rank's, in order."""
        own = {self.rank: data}
        with self.progress.held_up():
            if self.rank:
                self._peers[0].send(Gathered(own))
            parts = own | {rank: part for peer in self._peers for rank, part in _next_parts(peer).items()}
            for peer in () if self.rank else self._peers:
                peer.send(Gathered(parts))
        return [parts[rank] for rank in range(self.world_size)]

    def all_gather(self, tensor: Tensor) -> Tensor:
        own = tensor.cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
        joined = np.frombuffer(bytearray().join(self.exchange(own.numpy().tobytes())), np.uint8)
        return torch.from_numpy(joined).view(tensor.dtype).view(self.world_size, *tensor.shape).to(tensor.device)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return self.all_gather(tensor).sum(0, dtype=tensor.dtype)

    def close(self) -> None:
        """The channels go on to carry the plans."""


def _next_parts(peer: Channel[Any]) -> dict[int, bytes]:
    match peer.receive(DEADLINE.total_seconds()):
        case [Gathered(parts)]:
            return parts
    raise CollectiveError("a rank did not take part in a decision of start-up")
