"""Only rank 0 runs a DataLoader, with the script's own sampler, workers and transforms. The others get its batches."""

import ctypes
import signal
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

from torch.utils.data import DataLoader, Dataset, Sampler

from anyrank.trainers.batching.nested import tensors_in
from anyrank.trainers.locations import SourceLocation, is_user_class, user_location
from anyrank.trainers.patches import replacing
from anyrank.trainers.state.scopes import GENERATORS, find_scopes, get_generator_state, set_generator_state

from .calls import calls
from .meetings import meetings
from .once import once

PR_SET_PDEATHSIG = 1  # From Linux's prctl.h.


class Loading:
    """How long the ranks have waited for batches, by the line that takes them."""

    def __init__(self) -> None:
        self.seconds: dict[SourceLocation | None, float] = {}
        self.is_starting_workers = False

    def after_fork(self) -> None:
        """By itself, a worker takes five seconds to notice that its rank has been killed."""
        calls.meter.switch(is_wanted=False)
        if self.is_starting_workers and sys.platform == "linux":
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


loading = Loading()


def iterate(real: Callable[[DataLoader[Any]], Iterator[Any]], loader: DataLoader[Any]) -> Iterator[Any]:
    """Stands in for `DataLoader.__iter__`."""
    if not meetings.is_in_step() or calls.is_running:
        return real(loader)
    return SharedBatches(real, loader)


class SharedBatches:
    def __init__(self, real: Callable[[DataLoader[Any]], Iterator[Any]], loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._batches: Any = None  # Only rank 0 has them.
        self._generators = _generators_of(loader)
        self._share("the start of a DataLoader", partial(self._start, real))

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if meetings.has_ended:
            return next(self._batches)
        if not meetings.is_in_step():
            meetings.abort(f"{user_location()}: Another thread takes batches from an iterator of the main thread.")
        is_over, batch = self._share("the loading of a batch", self._load)
        if is_over:
            raise StopIteration
        calls.begin_step()
        first = next((tensor for tensor in tensors_in(batch) if tensor.dim()), None)
        calls.batch_size = 0 if first is None else len(first)
        return batch

    def _start(self, real: Callable[[DataLoader[Any]], Iterator[Any]]) -> None:
        loading.is_starting_workers = True
        try:
            self._batches = real(self._loader)
        finally:
            loading.is_starting_workers = False

    def _load(self) -> tuple[bool, Any]:
        started = time.perf_counter()
        try:
            with replacing(calls.meter.work, "is_paused", True):
                return False, next(self._batches)
        except StopIteration:
            return True, None
        finally:
            location = user_location()
            loading.seconds[location] = loading.seconds.get(location, 0) + time.perf_counter() - started

    def _share(self, what: str, function: Callable[[], Any]) -> Any:
        def run() -> tuple[Any, dict[str, Any]]:
            return function(), {name: get_generator_state(each) for name, each in self._generators.items()}

        result, states = once(what, run)
        if not meetings.is_leader:
            for name in states.keys() & self._generators.keys():
                set_generator_state(self._generators[name], states[name])
        return result


def _generators_of(loader: DataLoader[Any]) -> dict[str, Any]:
    """The script may draw from these too, so they must move on all ranks. Rank 0 may have some that the others lack."""
    roots = {"sampler": loader.sampler, "batches": loader.batch_sampler}
    if not loader.num_workers:
        roots |= {"dataset": loader.dataset, "collate": loader.collate_fn}  # type: ignore[dict-item]
    scopes = find_scopes(roots, lambda value: isinstance(value, Dataset | Sampler) or is_user_class(type(value)))
    values = {f"{scope.path}.{name}": value for scope in scopes for name, value in scope.read().items()}
    values["generator"] = loader.generator
    return {name: each for name, each in values.items() if isinstance(each, GENERATORS)}
