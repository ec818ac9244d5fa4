"""The store through which the ranks of a group find each other."""

import ipaddress
import os
import socket
from datetime import timedelta

import psutil
from torch._C._distributed_c10d import FileStore, Store, TCPStore

from xpuray_worker.config import ConfigError
from xpuray_worker.protocol.channel import listen
from xpuray_worker.protocol.messages import Wiring

# A last resort. Ranks may finish loading minutes apart, and a hang is for the supervisor to judge.
DEADLINE = timedelta(minutes=30)


def host_store(wiring: Wiring) -> tuple[Store, str]:
    """Rank 0's side of the rendezvous, and its address."""
    if wiring.folder is not None:
        path = os.path.join(wiring.folder, f"store-{os.getpid()}")
        return FileStore(path, wiring.world_size), f"file:{path}"
    host = wiring.host or "127.0.0.1"
    listener = socket.create_server((host, 0))  # left to itself, the store would listen on every interface
    port = listener.getsockname()[1]
    store = TCPStore(
        host, port, wiring.world_size, True, DEADLINE, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return store, f"tcp:{host}:{port}"


def listen_for_ranks(wiring: Wiring, name: str) -> tuple[socket.socket, str]:
    """A socket that the other ranks can reach, and its address."""
    if wiring.folder is None:
        return listen(f"tcp:{wiring.host or '127.0.0.1'}:0")
    return listen(f"unix:{wiring.folder}/{name}-{os.getpid()}")


def join_store(address: str, world_size: int) -> Store:
    scheme, _, place = address.partition(":")
    if scheme == "file":
        return FileStore(place, world_size)
    host, _, port = place.rpartition(":")
    return TCPStore(host, int(port), world_size, False, DEADLINE)


def default_to_own_interface(host: str | None, *variables: str) -> None:
    """Those that the operator has not set get the name of the interface with the node's address."""
    for variable in variables:
        if variable not in os.environ:
            os.environ[variable] = _interface_of(host, variable)


def _interface_of(host: str | None, variable: str) -> str:
    if host is None:
        return "lo"
    own = {str(entry[4][0]) for entry in socket.getaddrinfo(host, None)}
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address in own for entry in addresses):
            return name
    if all(ipaddress.ip_address(address).is_loopback for address in own):
        return "lo"
    raise ConfigError(
        f"No network interface here has the Ray node's address, {host}. "
        f"Give `ray start` another --node-ip-address, or set {variable}."
    )
