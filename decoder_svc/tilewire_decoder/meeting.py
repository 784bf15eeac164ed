"""How a replica's ranks find one another, and the network that they then use."""

import asyncio
import logging
import os
import socket
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from tilewire.errors import StartupError
from tilewire.progress import START_SECONDS
from tilewire.serving.tls import is_loopback
from tilewire.serving.worker import ModelThread
from tilewire.settings import DecoderSettings, RankPlace
from tilewire_decoder.group import Group

logger = logging.getLogger(__name__)

_INTERFACE = "GLOO_SOCKET_IFNAME"


async def join(
    device: torch.device, settings: DecoderSettings, place: RankPlace, thread: ModelThread
) -> Group:
    size, seconds = settings.tensor_parallel_size, settings.step_timeout
    if size == 1:
        return Group(device)
    store = await thread.run(meet, place.meeting, place.rank, size)
    try:
        # gloo would wait as long as for a load. All are here, so connecting takes moments or fails.
        return await asyncio.wait_for(thread.run(Group, device, place.rank, size, store), seconds)
    except (TimeoutError, RuntimeError) as error:
        cause = str(error).partition("\n")[0] or f"no answer within {seconds:g} s"
        raise StartupError(
            f"the ranks met, but could not connect through {_interface()} ({cause}); check that "
            f"all still run, open all ports between their machines, or set {_INTERFACE}"
        ) from error


def meet(url: str, rank: int, size: int) -> dist.Store:
    """Returns when all ranks have come. `url` is a file's, or env:// for MASTER_ADDR."""
    host = os.environ["MASTER_ADDR"] if url == "env://" else "127.0.0.1"
    timeout = timedelta(seconds=START_SECONDS)
    try:
        store: dist.Store = next(dist.rendezvous(url, rank, size, timeout=timeout))[0]
        store.set_timeout(timeout)
        _register(store, rank, size, _address_towards(host))
        addresses = [store.get(f"address/{each}").decode() for each in range(size)]
        # Machine 0 may know its own name as 127.0.1.1, so it goes by the others' addresses.
        afar = [each for each in addresses if not is_loopback(each)]
        own = addresses[rank] if addresses[rank] in afar or not afar else _address_towards(afar[0])
    except (OSError, dist.DistError) as error:
        cause = str(error).partition("\n")[0]
        raise StartupError(
            f"the ranks could not meet at {host} ({cause}); "
            "check that machine 0 still runs, and --master-addr and --master-port"
        ) from error
    _use_interface_of(own)
    if afar:
        logger.info("all ranks have met, and connect through %s", _interface())
    return dist.PrefixStore("group", store)


def _register(store: dist.Store, rank: int, size: int, address: str) -> None:
    """With either mistake, the ranks would wait for one that never comes."""
    if (agreed := int(store.compare_set("size", "", str(size)))) != size:
        raise StartupError(
            f"--tensor-parallel-size is {size} here, but {agreed} on another machine; "
            "start them all again with the same"
        )
    if (holder := store.compare_set(f"address/{rank}", "", address).decode()) != address:
        raise StartupError(
            f"the machines at {holder} and {address} both run rank {rank}; "
            "start them all again, each with a --node-rank of its own and the same --nnodes"
        )


def _address_towards(host: str) -> str:
    family, kind, *_, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # sends nothing, but picks a route
        return str(probe.getsockname()[0])


def _use_interface_of(address: str) -> None:
    """Left alone, gloo goes by the host's name, which on Debian and Ubuntu leads to loopback."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault(_INTERFACE, name)


def _interface() -> str:
    """With its first address, which is the one that gloo takes."""
    name = os.environ.get(_INTERFACE, "the host's name")
    entries = psutil.net_if_addrs().get(name.partition(",")[0], ())
    addresses = (e.address for e in entries if e.family in (socket.AF_INET, socket.AF_INET6))
    return f"{name} at {next(addresses, 'no address')}"
