"""The environment variables without which NCCL or gloo is unsafe. Any that the user has set is kept."""

import ipaddress
import os
import socket
from collections.abc import Sequence

import psutil
import torch.distributed as dist

from moe_layer.parallel.startup.rendezvous import gather_through_store

_NCCL_DEFAULTS = {
    # Registering a captured graph's buffers faults with expandable segments, and can hang across nodes.
    "NCCL_GRAPH_REGISTER": "0",
    # Dispatch and FSDP2 use two communicators at once, which can deadlock unless NCCL keeps their launches in order.
    "NCCL_LAUNCH_ORDER_IMPLICIT": "1",
}


def set_nccl_defaults() -> None:
    """NCCL reads each variable once, when it first needs it."""
    for name, value in _NCCL_DEFAULTS.items():
        os.environ.setdefault(name, value)


def choose_gloo_interface(store: dist.Store, rank: int, size: int) -> None:
    """Makes gloo listen where the other ranks can reach it. Call it on every rank.

    By itself gloo listens on whatever the host's name resolves to, which is often a loopback address.
    """
    own = _address_towards(os.environ.get("MASTER_ADDR"))
    addresses = gather_through_store(store, "address", rank, size, own)
    if own is not None and (interface := _interface_of(_address_for_peers(own, addresses))):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _address_for_peers(own: str, addresses: Sequence[str | None]) -> str | None:
    """`addresses` are those from which each rank reaches the first node."""
    if set(addresses) == {own}:
        return "127.0.0.1"  # one node need not listen to the network
    if not _is_loopback(own):
        return own
    # This is the first node, and its own name has led it to loopback.
    return _address_towards(next((each for each in addresses if each and not _is_loopback(each)), own))


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _address_towards(host: str | None) -> str | None:
    """This host's end of the route to `host`, if there is one. Connecting a datagram socket sends nothing."""
    for family in (socket.AF_INET, socket.AF_INET6) if host else ():
        try:
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect((host, 1))
                return probe.getsockname()[0]
        except OSError:
            continue
    return None


def _interface_of(address: str | None) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(each.address == address for each in entries)), None)
