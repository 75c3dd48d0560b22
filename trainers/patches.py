"""The places where training changes another library. Each change lasts only as long as its context.

Four more belong to the code that needs them. `distributed/collective_log.py` notes where a stream asks for its rank,
`batching/pretend_worker.py` answers `get_worker_info()`, `invariance/label_means.py` takes cross-entropy's mean apart,
and `invariance/randomness/interception.py` registers kernels for per-sample dropout. Elsewhere, `replacing` changes
only single objects, such as a BatchNorm layer.
"""

import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import accelerate.data_loader
import accelerate.optimizer
import accelerate.utils
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import checkpoint, data


@contextmanager
def replacing(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute of a module, a class or an object for a while."""
    is_own = name in vars(owner)
    original = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if is_own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)


class _StandInForward(functools.partial[Any]):
    """A copy or a pickle of the module gets the original `forward` in place of this one."""

    __wrapped__: Callable[..., Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.__wrapped__], 0)  # Loading this needs nothing but the standard library.


@contextmanager
def replacing_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Give one module another `forward` for a while. Its signature stays, and `copy.deepcopy` gives a plain module."""
    attributes = vars(module)  # A TorchScript module would pass `setattr` on.
    own_forward = attributes.get("forward")
    attributes["forward"] = functools.update_wrapper(_StandInForward(forward), module.forward, updated=())
    try:
        yield
    finally:
        del attributes["forward"]
        if own_forward is not None:
            attributes["forward"] = own_forward


def without_searches_for_lomo() -> AbstractContextManager[None]:
    """Accelerate searches the import path for an optional package twice in every optimizer step.

    That takes about 0.15 ms, which is a seventh of a small MLP's step on a CPU. So the answer is remembered.
    """
    return replacing(accelerate.optimizer, "is_lomo_available", functools.cache(accelerate.utils.is_lomo_available))


def without_import_of_datasets() -> AbstractContextManager[None]:
    """`prepare` would spend a second on importing Hugging Face's datasets, only to see that it was given none."""
    return replacing(accelerate.data_loader, "is_datasets_available", lambda: False)


def without_sleep_of_hugging_face_streams() -> AbstractContextManager[None]:
    """A shuffled stream of Parquet files sleeps for 5 s when it ends, in case the program exits next.

    Each part of it would do so in every pass, although the job goes on.
    """
    config = sys.modules.get("datasets.config")
    name = "SLEEP_TIME_ON_THREADS_SHUTDOWN"
    return replacing(config, name, 0) if hasattr(config, name) else nullcontext()


@contextmanager
def without_reentrant_checkpoints() -> Iterator[None]:
    """Run a model's own `checkpoint(..., use_reentrant=True)` in the non-reentrant way, which gives the same result.

    A reentrant checkpoint hides its parameters from DDP, which then fails with "marked as ready twice".
    """

    def apply(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        if not any(isinstance(arg, Tensor) and arg.requires_grad for arg in args):
            with torch.no_grad():  # The reentrant way gives no gradient at all in this case.
                return function(*args)
        with checkpoint.set_checkpoint_early_stop(False):  # It also runs the whole block again, BatchNorm included.
            return checkpoint.checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state)

    with replacing(checkpoint.CheckpointFunction, "apply", apply):
        yield


@contextmanager
def unsharded_distributed_samplers() -> Iterator[None]:
    """Make each DistributedSampler yield all samples, with or without a process group. The loop shares them out."""
    initialize = data.DistributedSampler.__init__

    def for_one_rank(
        sampler: Any, dataset: Any, num_replicas: int | None = None, rank: int | None = None, *args: Any, **kwargs: Any
    ) -> None:
        initialize(sampler, dataset, 1, 0, *args, **kwargs)

    with replacing(data.DistributedSampler, "__init__", for_one_rank):
        yield


@contextmanager
def seeded_hugging_face_streams(make_seed: Callable[[int], int]) -> Iterator[None]:
    """Without a seed, a Hugging Face stream's `shuffle` takes one from the system. The nth gets `make_seed(n)`."""
    default_rng = np.random.default_rng
    numbers = itertools.count()

    @functools.wraps(default_rng)
    def seeded_rng(seed: Any = None) -> np.random.Generator:
        if seed is None and sys._getframe(1).f_globals.get("__name__") == "datasets.iterable_dataset":
            seed = make_seed(next(numbers))
        return default_rng(seed)

    with replacing(np.random, "default_rng", seeded_rng):
        yield
