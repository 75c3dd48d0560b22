"""A faster all-reduce for BatchNorm's small sums, between CPU processes on one machine. Nothing else uses it.

gloo passes each collective from thread to thread. While training keeps every core busy, each such hand-over waits
for the scheduler, so an all-reduce takes about a millisecond however small the tensor is. Synchronized BatchNorm
needs two for each layer and step. Here the calling thread itself talks to rank 0 through a Unix socket.
docs/speed.md has what that gains.
"""

import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

MAX_WORLD_SIZE = 8  # With more ranks, gloo's ring beats sending everything to one rank.
PROFILER_LABEL = "anyrank: BatchNorm's all-reduce"


@contextmanager
def socket_all_reduce(*, is_single_machine: bool) -> Iterator[Callable[[Tensor], object]]:
    """Yield a function that sums a contiguous tensor over the ranks, in place. All ranks must enter together.

    It is gloo's own all-reduce unless every rank can reach a socket in rank 0's temporary folder.
    """
    with ExitStack() as stack:
        can_connect = is_single_machine and dist.get_world_size() <= MAX_WORLD_SIZE and hasattr(socket, "AF_UNIX")
        peers = _connect(stack) if can_connect else []
        if peers:
            yield partial(_all_reduce, peers)
        else:
            # In a group of its own, it cannot meet DDP's all-reduce if the ranks take different branches.
            yield partial(dist.all_reduce, group=dist.new_group())


def _connect(stack: ExitStack) -> list[socket.socket]:
    """Return rank 0's connections to the other ranks, in their order, or another rank's connection to rank 0."""
    rank = dist.get_rank()
    endpoint = stack.enter_context(socket.socket(socket.AF_UNIX))
    with tempfile.TemporaryDirectory() as folder:
        address = [str(Path(folder, "socket"))]
        connected = torch.ones(())
        try:
            if rank == 0:
                endpoint.bind(address[0])
                endpoint.listen(dist.get_world_size())
        except OSError:
            connected.zero_()
        dist.broadcast_object_list(address)
        try:
            if rank != 0:
                endpoint.connect(address[0])
                endpoint.sendall(bytes([rank]))
        except OSError:
            connected.zero_()
        dist.all_reduce(connected, dist.ReduceOp.MIN)

    if not connected:
        return []
    if rank != 0:
        return [endpoint]
    peers = [stack.enter_context(endpoint.accept()[0]) for _ in range(dist.get_world_size() - 1)]
    return sorted(peers, key=lambda peer: peer.recv(1))


def _all_reduce(peers: list[socket.socket], tensor: Tensor) -> None:
    with record_function(PROFILER_LABEL):
        _sum_on_rank_0(peers, tensor)


def _sum_on_rank_0(peers: list[socket.socket], tensor: Tensor) -> None:
    if dist.get_rank() == 0:
        received = torch.empty_like(tensor)
        for peer in peers:
            _receive(peer, received)
            tensor += received
        for peer in peers:
            peer.sendall(_bytes_of(tensor))
    else:
        peers[0].sendall(_bytes_of(tensor))
        _receive(peers[0], tensor)


def _receive(peer: socket.socket, tensor: Tensor) -> None:
    unfilled = _bytes_of(tensor)
    while unfilled:
        count = peer.recv_into(unfilled)
        if count == 0:
            raise ConnectionResetError("Connection closed by peer")
        unfilled = unfilled[count:]


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().view(-1).view(torch.uint8).numpy().data
