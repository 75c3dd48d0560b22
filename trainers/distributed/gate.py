"""How all ranks give up a step that one of them cannot finish, without leaving any to wait in a collective.

Nothing can call a rank back from a collective, short of destroying the process group. So the collective is finished:

1. During an attempt, each rank notes every collective at this gate, just before it starts it.
2. A rank that gives up says so in the store. Each rank's watchdog thread sees that, closes its own rank's gate, and
   puts that rank's notes into the store. At a closed gate, the next collective raises `AttemptDropped`.
3. Each rank takes the longest notes, and joins the collectives that it has missed, with zeros. That frees the others.

An attempt has to end right after a collective whose result the host reads. No rank gets past that unless all do.
"""

import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

Kind = Literal["all_reduce", "all_gather", "all_gather_object", "all_to_all"]
Note = tuple[Any, ...]  # The kind and the group's name, and then what it takes to make a tensor for that collective.


class AttemptDropped(Exception):
    """Another rank has given up this attempt."""


class Store(Protocol):
    """Either method may raise TimeoutError."""

    def get(self, key: str) -> str | None: ...

    def set(self, key: str, value: str) -> None: ...


class Gate:
    store: Store  # The watchdog sets this.

    def __init__(self, rank: int = 0, world_size: int = 1, device: torch.device | None = None) -> None:
        self.rank = rank
        self.world_size = world_size
        self.device = device
        self._groups: dict[str, Any] = {}  # By their names, which are the same on all ranks.
        self.is_in_attempt = False
        self.is_closed = False
        self._attempt = 0
        self._finished = 0  # So many of this attempt's collectives are known to be over, and have no notes any more.
        self._notes: list[Note] = []
        self._lock = threading.Lock()

    def add_group(self, group: Any) -> None:
        self._groups[group.group_name] = group

    def begin_attempt(self) -> None:
        with self._lock:
            self._attempt += 1
            self._finished = 0
            self._notes = []
            self.is_closed = False
            self.is_in_attempt = True

    def end_attempt(self) -> None:
        self.is_in_attempt = False

    def enter(self, *notes: Note) -> None:
        """Call this just before starting these collectives. Nothing that could fail may come in between."""
        if self.is_in_attempt:
            with self._lock:
                if self.is_closed:
                    raise AttemptDropped
                self._notes += notes

    def require_real_result(self) -> None:
        """Call this once the host has read the result of the latest collective, which may have been fed with zeros."""
        if not self.is_in_attempt:
            return
        with self._lock:
            if not self.is_closed:
                self._finished += len(self._notes)
                self._notes = []
                return
        if any(finished + len(notes) < self._count() for finished, notes in self._notes_of_all_ranks()):
            raise AttemptDropped

    def poll(self) -> None:
        """The watchdog's thread calls this several times a second."""
        attempt = self._attempt
        if self.world_size > 1 and self.is_in_attempt and self.store.get(f"dropped/{attempt}"):
            self._close(attempt)

    def announce_drop(self) -> None:
        """Give up the attempt. Do this before anything that may wait for the GPU, such as freeing its memory."""
        if self.world_size > 1:
            _patiently(self.store.set, f"dropped/{self._attempt}", "yes")
            _patiently(self._close, self._attempt)

    def free_other_ranks(self) -> None:
        """All ranks call this after `announce_drop`. Afterwards, they have all started the same collectives."""
        if self.world_size > 1:
            finished, notes = max(self._notes_of_all_ranks(), key=lambda each: each[0] + len(each[1]))
            for note in notes[self._count() - finished :]:
                self._join_with_zeros(*note)
        self.end_attempt()

    def _count(self) -> int:
        return self._finished + len(self._notes)

    def _close(self, attempt: int) -> None:
        with self._lock:
            if attempt != self._attempt:
                return
            self.is_closed = True
            text = json.dumps([self._finished, self._notes], default=lambda dtype: str(dtype).removeprefix("torch."))
        self.store.set(f"dropped/{attempt}/{self.rank}", text)

    def _notes_of_all_ranks(self) -> list[tuple[int, list[Note]]]:
        def notes_of(rank: int) -> Any:
            while not (text := _patiently(self.store.get, f"dropped/{self._attempt}/{rank}")):
                time.sleep(0.02)
            return json.loads(text)

        return [notes_of(rank) for rank in range(self.world_size)]

    def _join_with_zeros(self, kind: Kind, group_name: str, *description: Any) -> None:
        group = self._groups[group_name]
        if kind == "all_gather_object":
            dist.all_gather_object([None] * self.world_size, None, group=group)
        elif kind == "all_to_all":
            (counts,) = description
            sent = counts[self.rank]
            received = [row[self.rank] for row in counts]
            zeros = torch.zeros(sum(sent), dtype=torch.uint8, device=self.device)
            dist.all_to_all_single(zeros.new_empty(sum(received)), zeros, received, sent, group)
        elif kind == "all_gather":
            zeros = self._zeros(*description)
            dist.all_gather([zeros.clone() for _ in range(self.world_size)], zeros, group=group)
        else:
            dist.all_reduce(self._zeros(*description), group=group)

    def _zeros(self, shape: list[int], dtype: str, is_cpu: bool, is_sparse: bool) -> Tensor:
        zeros = torch.zeros(shape, dtype=getattr(torch, dtype), device="cpu" if is_cpu else self.device)
        return zeros.to_sparse(sparse_dim=1) if is_sparse else zeros


def note_of(kind: Kind, group: Any, tensor: Tensor | None = None) -> Note:
    if tensor is None:
        return kind, group.group_name
    return kind, group.group_name, tensor.shape, tensor.dtype, tensor.is_cpu, tensor.is_sparse


def note_of_all_to_all(group: Any, byte_counts: list[list[int]]) -> Note:
    """`byte_counts[a][b]` says how much rank a sends to rank b."""
    return "all_to_all", group.group_name, byte_counts


def _patiently(call_to_store: Callable[..., Any], *args: Any) -> Any:
    """If the store's machine has died, the watchdog ends the job meanwhile."""
    while True:
        with suppress(TimeoutError):
            return call_to_store(*args)
