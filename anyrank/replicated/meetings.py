"""How the ranks keep in step. They meet before everything that they do together, and say where they are.

A meeting goes over a plain connection to rank 0, and not through a process group. So ranks that come from different
lines are told so, where a collective would hang or abort.
"""

import gc
import os
import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import PurePath
from typing import Any, NamedTuple, NoReturn

import torch

from anyrank.trainers.distributed.collective_log import CollectiveLog, Entry
from anyrank.trainers.locations import SourceLocation, user_location

END = "the end of the script"
DISAGREEMENT = (
    "Something that differs between processes has decided their way. `anyrank run` shares the clock, the process id "
    "and fresh seeds, but not free memory, an object's address, or what another thread does."
)


class Failed(NamedTuple):
    """A rank whose script has raised an exception brings this to the last meeting."""

    traceback: str


class Meetings:
    def __init__(self) -> None:
        self.rank = 0
        self.world_size = 1
        self.connections: list[Connection] = []  # Rank 0 has one to each other rank, and they have one to it.
        self.collectives = CollectiveLog()  # Those since the latest meeting, and the next meeting once it is reached.
        self.abort: Callable[..., NoReturn]
        self.take_signals: Callable[[], list[int]] = list
        self.handle_signals: Callable[[list[int]], None] = lambda numbers: None

        self.failure = ""  # The exception with which this rank's piece of the present call has ended.
        self.is_alone = False  # Whether the other ranks are not running this code.
        self.is_waiting = False
        self.is_in_backward = False
        self.has_ended = False
        self._is_collecting_garbage = False
        self._thread: int | None = threading.get_ident()

    def open(self, rank: int, world_size: int, connections: list[Connection]) -> None:
        self.rank = rank
        self.world_size = world_size
        self.connections = connections
        gc.callbacks.append(self._note_collection)
        os.register_at_fork(after_in_child=self._leave_after_fork)

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def is_in_step(self) -> bool:
        """Whether all ranks are running this code, in the same order. Other threads and finalizers are not."""
        if self.is_alone or self.has_ended or self._is_collecting_garbage:
            return False
        if threading.get_ident() == self._thread:
            return True
        return self.is_in_backward and torch._C._current_graph_task_id() >= 0  # A GPU's has a thread of its own.

    @contextmanager
    def alone(self) -> Iterator[None]:
        was_alone = self.is_alone
        self.is_alone = True
        try:
            yield
        finally:
            self.is_alone = was_alone

    def meet(self, what: str, value: Any = None, *, takes_signals: bool = False) -> list[Any]:
        """Return each rank's value. With `takes_signals`, the script's signal handlers may run here."""
        values = self.arrive(what, value)
        values, signals = self.leave((values, self.take_signals() if takes_signals and self.is_leader else []))
        if signals:
            self.handle_signals(signals)
        return values

    def arrive(self, what: str, value: Any = None) -> list[Any]:
        """The first half of a meeting. Rank 0 waits for the others, and gets their values."""
        location = user_location()
        own: Any = (what, location and tuple(location))  # Plain tuples are the quickest to pickle.
        self.collectives.record(what, location)
        if not self.is_leader:
            self._send(self.connections[0], pickle.dumps((own, value, self.failure)))
            return []

        values = [value]
        for rank, connection in enumerate(self.connections, start=1):
            entry, others_value, failure = self._receive(connection)
            if isinstance(others_value, Failed):
                self.abort(f"Only rank {rank} has failed.\n{others_value.traceback.rstrip()}")
            if entry != own and not is_same_place(Entry(*entry), Entry(*own)):
                self.abort(describe_parting(Entry(*own), rank, Entry(*entry), self.failure or failure))
            values.append(others_value)
        return values

    def leave(self, answer: Any) -> Any:
        """The second half. Every rank gets rank 0's answer."""
        if self.is_leader:
            message = pickle.dumps(answer)
            for connection in self.connections:
                self._send(connection, message)
        else:
            answer = self._receive(self.connections[0])
        self.collectives.start_next_step()
        return answer

    def describe_place(self) -> str:
        return describe_entry(self.collectives.current[1][-1])

    def _send(self, connection: Connection, message: bytes) -> None:
        try:
            connection.send_bytes(message)
        except OSError:
            threading.Event().wait()  # The other rank is gone. The watch ends the job, and says why.

    def _receive(self, connection: Connection) -> Any:
        self.is_waiting = True
        try:
            return pickle.loads(connection.recv_bytes())
        except (EOFError, OSError):
            threading.Event().wait()
        finally:
            self.is_waiting = False

    def _note_collection(self, phase: str, _info: Any) -> None:
        if threading.get_ident() == self._thread:
            self._is_collecting_garbage = phase == "start"

    def _leave_after_fork(self) -> None:
        self.has_ended = True
        for connection in self.connections:
            connection.close()


def is_same_place(one: Entry, other: Entry) -> bool:
    """Machines may keep the script in different folders."""
    places = [each.location and (PurePath(each.location[0]).name, each.location[1]) for each in (one, other)]
    return one.description == other.description and places[0] == places[1]


def describe_parting(own: Entry, rank: int, entry: Entry, failure: str) -> str:
    if failure:
        return f"A split call has failed on one rank's rows, while the others waited for it.\n{failure.rstrip()}"
    lines = ["The ranks have taken different ways through the script:"]
    for number, each in ((0, own), (rank, entry)):
        lines.append(f"  rank {number} reached {describe_entry(each)}")
    return "\n".join([*lines, DISAGREEMENT])


def describe_entry(entry: Entry) -> str:
    return f"{entry.description}, at {SourceLocation(*entry.location)}" if entry.location else entry.description


meetings = Meetings()
