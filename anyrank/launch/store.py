"""The key-value store of the process group's rendezvous, through which the ranks' watchdogs talk."""

import itertools
import os
import queue
import threading
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch.distributed as dist

REPLY_SECONDS = 1.0

_job_numbers = itertools.count()  # A program may run several jobs in one process group. None may read another's keys.


class StoreUnreachable(TimeoutError):
    """The store has not replied in time. It runs on rank 0's machine, which may be stopped or cut off."""


class Store:
    """Every call returns within a second. torch's own calls can block for ever, so they run in a thread."""

    def __init__(self, world_size: int) -> None:
        self._store = _connect() if world_size > 1 else _LocalStore()
        self._requests: queue.SimpleQueue[tuple[Future[Any], str, tuple[Any, ...]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def get(self, key: str) -> str | None:
        return self._call("get", key).decode() if self._call("check", [key]) else None

    def set(self, key: str, value: str) -> None:
        self._call("set", key, value)

    def add(self, key: str, amount: int) -> int:
        return self._call("add", key, amount)

    def close(self) -> None:
        self._requests.put(None)
        self._thread.join(REPLY_SECONDS)

    def _call(self, method: str, *args: Any) -> Any:
        reply: Future[Any] = Future()
        self._requests.put((reply, method, args))
        try:
            return reply.result(REPLY_SECONDS)
        except TimeoutError:
            reply.cancel()
            raise StoreUnreachable from None

    def _serve(self) -> None:
        for reply, method, args in iter(self._requests.get, None):
            if reply.set_running_or_notify_cancel():
                try:
                    reply.set_result(getattr(self._store, method)(*args))
                except dist.DistError as error:
                    reply.set_exception(error)


class _LocalStore:
    """The store of a job with one rank. torch has a HashStore for this, but not on Windows."""

    def __init__(self) -> None:
        self._values: dict[str, str] = {}

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def get(self, key: str) -> bytes:
        return self._values[key].encode(errors="backslashreplace")

    def set(self, key: str, value: str) -> None:
        self._values[key] = value

    def add(self, key: str, amount: int) -> int:
        total = int(self._values.get(key, 0)) + amount
        self._values[key] = str(total)
        return total


def _connect() -> dist.Store:
    address = os.environ["MASTER_ADDR"]
    port = int(os.environ["MASTER_PORT"])
    # The watchdog decides when silence has lasted too long, so torch's own timeout is never reached.
    store = dist.TCPStore(address, port, is_master=False, timeout=timedelta(days=7))
    return dist.PrefixStore(f"anyrank/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_job_numbers)}", store)
