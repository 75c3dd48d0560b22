"""Joining the ranks with Accelerate, and then hiding them from the script."""

import os
import secrets
import socket
import sys
from datetime import timedelta
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor

from anyrank.trainers.distributed.context import SUMMED_DTYPES
from anyrank.trainers.locations import SourceLocation

from .drift import drift
from .meetings import meetings

# A script that finds these takes itself for one rank of many.
LAUNCHERS_VARIABLES = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_ADDR", "MASTER_PORT"),
    *("TORCHELASTIC_", "ACCELERATE_", "ANYRANK_LAUNCHER", "ANYRANK_FOLLOWERS"),
)
MAX_BYTES_IN_A_MEETING = 2**18
TIMEOUT = timedelta(minutes=30)


class Ranks:
    """The collectives on tensors. This serves split calls as `DistributedContext` does in a recipe."""

    def __init__(self) -> None:
        self.rank = 0
        self.world_size = 1
        self.collectives = meetings.collectives
        self.device = torch.device("cpu")
        self.fresh_seed = 0
        self.shapes_in_call: tuple[torch.Size, ...] = ()
        self.enclosed: dict[int, Any] = {}  # The small results of this rank's piece, by their positions.
        self.enclosed_by_rank: tuple[dict[int, Any], ...] = ()
        self.watch_connections: list[Connection] = []
        self._world: Any = None
        self._groups: dict[str, Any] = {}

    def join(self) -> None:
        has_gpu = torch.cuda.is_available()
        is_one_machine = os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]
        os.environ["LOCAL_RANK"] = "0"  # Each rank sees only its own GPU.
        excepthook = sys.excepthook
        state = PartialState(cpu=not has_gpu, backend="nccl" if has_gpu else "gloo", timeout=TIMEOUT)
        sys.excepthook = excepthook  # torch's own would put the rank before each line of a traceback.
        self.rank = state.process_index
        self.world_size = state.num_processes
        self.device = torch.device("cuda", 0) if has_gpu else torch.device("cpu")
        self._world = dist.group.WORLD
        self._groups[self.device.type] = self._world

        connections, self.watch_connections = self._connect("127.0.0.1" if is_one_machine else "")
        meetings.open(self.rank, self.world_size, connections)
        self.fresh_seed = meetings.meet("the start", secrets.randbits(63))[0]

        PartialState._reset_state()
        dist.group.WORLD = None
        for name in list(os.environ):
            if name.startswith(LAUNCHERS_VARIABLES):
                del os.environ[name]

    def leave(self) -> None:
        dist.group.WORLD = self._world
        self._groups.clear()
        self._world = None
        dist.destroy_process_group()

    def _connect(self, interface: str) -> list[list[Connection]]:
        """Return two connections between rank 0 and each other rank: one for the meetings, and one for the watch."""
        if self.rank:
            invitation: list[Any] = [None]
            dist.broadcast_object_list(invitation)
            port, secret = invitation[0]
            own = [Client((interface or os.environ["MASTER_ADDR"], port), authkey=secret) for _ in range(2)]
            for purpose, connection in enumerate(own):
                connection.send((purpose, self.rank))
            return [[_without_delay(connection)] for connection in own]

        secret = secrets.token_bytes()
        with Listener((interface, 0), backlog=2 * self.world_size, authkey=secret) as listener:
            dist.broadcast_object_list([(listener.address[1], secret)])
            accepted = [listener.accept() for _ in range(2 * (self.world_size - 1))]
        found = {connection.recv(): _without_delay(connection) for connection in accepted}
        return [[found[purpose, rank] for rank in range(1, self.world_size)] for purpose in range(2)]

    def group(self, device: torch.device) -> Any:
        """All ranks must ask for a new group together. A script may compute on the CPU although it has GPUs."""
        if device.type not in self._groups:
            dist.group.WORLD = self._world
            try:
                with meetings.alone():
                    backend = "nccl" if device.type == "cuda" else "gloo"
                    self._groups[device.type] = dist.new_group(backend=backend, timeout=TIMEOUT)
            finally:
                dist.group.WORLD = None
        return self._groups[device.type]

    def sum_over_ranks(self, description: str, location: SourceLocation | None, tensor: Tensor) -> Tensor:
        if tensor.is_cpu and tensor.nbytes <= MAX_BYTES_IN_A_MEETING:
            return _sum_in_a_meeting(f"the all-reduce of {description}", tensor)
        self.collectives.record(f"the all-reduce of {description}", location)
        total = tensor.clone(memory_format=torch.contiguous_format)
        summed = total if total.dtype in SUMMED_DTYPES else total.view(-1).view(torch.uint8)
        dist.all_reduce(summed, group=self.group(total.device))
        return total

    def broadcast(self, tensor: Tensor, source: int) -> Any:
        """Start it, and return something to wait on. Not every backend knows every dtype."""
        as_bytes = tensor.view(-1).view(torch.uint8)
        return dist.broadcast(as_bytes, group=self.group(tensor.device), group_src=source, async_op=True)

    def all_agree(self, checksum: int | None) -> bool:
        """This is the only meeting of most split calls, so it also compares the shapes of their arguments.

        The checksum covers the generators. If they differ, the probe that follows finds out whether they did before.
        """
        own = ((checksum, self.collectives.checksum()), self.enclosed)
        answers = drift.meet("the end of a split call", self.shapes_in_call, own, with_generators=False)
        checksums, self.enclosed_by_rank = zip(*answers, strict=True)
        return checksum is not None and len(set(checksums)) == 1

    def all_gather_object(self, value: Any) -> list[Any]:
        return meetings.meet("the end of a probe", value)


def _sum_in_a_meeting(what: str, tensor: Tensor) -> Tensor:
    """gloo hands a tensor to threads of its own, which takes a millisecond or more while all cores are busy."""
    with torch._C.DisableTorchFunction():
        total = tensor.detach().clone(memory_format=torch.contiguous_format)
        if not total.numel():
            return total
        memory = total.view(-1).view(torch.uint8).numpy().data
        _, *others = meetings.arrive(what, None if meetings.is_leader else bytearray(memory)) or [None]
        for other in others:
            if len(other) != len(memory):
                meetings.abort(f"The ranks have different shapes in {meetings.describe_place()}.")
            total += torch.frombuffer(other, dtype=total.dtype).view_as(total)
        memory[:] = meetings.leave(bytes(memory) if meetings.is_leader else None)
        return total


def _without_delay(connection: Connection) -> Connection:
    with socket.socket(fileno=os.dup(connection.fileno())) as duplicate:
        duplicate.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


ranks = Ranks()
