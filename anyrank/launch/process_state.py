"""Every setting that a job makes for its whole process, and how a job inside a user's program undoes them."""

import atexit
import ctypes
import os
import platform
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import check_cuda_p2p_ib_support, parse_flag_from_env

from anyrank.trainers.batching.rng import fork_global_rngs
from anyrank.trainers.distributed.context import uses_gpu
from anyrank.trainers.distributed.ranks import local_world_size

from .launchers import under_launcher
from .signals import preserve_signal_handlers

# The numbers of two of glibc's settings, from malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
OMP_PAUSE_SOFT = 1  # From omp.h.


def threads_per_process(requested: int | None = None) -> int:
    """Return the number of CPU threads for this process. By default, it is an equal share of the physical cores."""
    if parse_flag_from_env("FORK_LAUNCHED"):
        return 1  # `notebook_launcher` forks, and OpenMP hangs in a fork of a process that has used it.
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    return threads_chosen_by_user(requested) or max(1, cores // local_world_size())


def threads_chosen_by_user(requested: int | None) -> int | None:
    if requested:
        return requested
    # Launchers set OMP_NUM_THREADS to 1 unasked. Any other value is the user's, and is respected.
    setting = os.environ.get("OMP_NUM_THREADS", "")
    smallest_meant = 2 if under_launcher() else 1
    if setting.isdecimal() and int(setting) >= smallest_meant:
        return int(setting)
    return None


def configure_process(threads: int) -> None:
    os.environ["OMP_NUM_THREADS"] = str(threads)
    _set_flush_denormal(True)  # Weights that decay towards zero would halve a CPU's speed.
    warnings.filterwarnings("ignore", "The value of the smallest subnormal")  # NumPy 1 notices that.
    torch.set_num_threads(threads)
    # In channels_last, a one-channel convolution's gradient has other strides than DDP expects, but the same layout.
    warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
    if uses_gpu():
        avoid_unsupported_nccl_transports()


def _set_flush_denormal(enabled: bool) -> None:
    """This is a setting of each thread. OpenMP's threads are ended, so that new ones inherit it from this one."""
    torch.set_flush_denormal(enabled)
    if not parse_flag_from_env("FORK_LAUNCHED"):  # A forked process would wait for threads that it does not have.
        with suppress(AttributeError, OSError, TypeError):
            ctypes.CDLL(None).omp_pause_resource_all(OMP_PAUSE_SOFT)


def keep_freed_memory() -> None:
    """Stop glibc from handing large blocks back to the system, which makes each step on a CPU fault them in again.

    This cannot be undone, so a job inside a user's program does not call it. A user's MALLOC_ variables are respected.
    """
    is_configured = any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_configured:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 32 * 2**20)  # This is the most that glibc allows.
        mallopt(M_TRIM_THRESHOLD, 2**30)


@contextmanager
def preserve_process_state() -> Iterator[None]:
    """Run a job inside a user's program, and undo its process-wide settings afterwards.

    The process group stays until the program exits, because a second rendezvous on the same port is a race.
    """
    with (
        preserve_signal_handlers(),
        fork_global_rngs(),
        _preserve_torch_settings(),
        _fresh_accelerate_state(),
        _teardown_wandb(),
    ):
        try:
            yield
        finally:
            atexit.unregister(_destroy_process_group)
            atexit.register(_destroy_process_group)


@contextmanager
def _preserve_torch_settings() -> Iterator[None]:
    threads = torch.get_num_threads()
    flushes_denormals = sys.float_info.min / 2 == 0
    omp_num_threads = os.environ.get("OMP_NUM_THREADS")
    try:
        with torch.enable_grad(), warnings.catch_warnings():
            yield
    finally:
        torch.set_num_threads(threads)
        _set_flush_denormal(flushes_denormals)
        if omp_num_threads is None:
            os.environ.pop("OMP_NUM_THREADS", None)
        else:
            os.environ["OMP_NUM_THREADS"] = omp_num_threads


@contextmanager
def _fresh_accelerate_state() -> Iterator[None]:
    """All Accelerators of a process share one state. Left set, it would fix the precision of the next one."""
    states = [cls._shared_state for cls in (PartialState, AcceleratorState, GradientState)]
    saved = [dict(state) for state in states]
    for state in states:
        state.clear()
    try:
        yield
    finally:
        for state, contents in zip(states, saved, strict=True):
            state.clear()
            state.update(contents)


@contextmanager
def _teardown_wandb() -> Iterator[None]:
    """End wandb's helper process and forget its settings, unless the program was already using wandb."""

    def is_set_up() -> bool:
        return getattr(sys.modules.get("wandb.sdk.wandb_setup"), "_singleton", None) is not None

    was_set_up = is_set_up()
    try:
        yield
    finally:
        if is_set_up() and not was_set_up:
            with suppress(Exception):  # A failure of wandb is never a failure of the run.
                sys.modules["wandb"].teardown()


def _destroy_process_group() -> None:
    has_failed = hasattr(sys, "last_value")  # After an uncaught exception, the other ranks may never come.
    if dist.is_initialized() and not has_failed:
        dist.destroy_process_group()


def avoid_unsupported_nccl_transports() -> None:
    """With older drivers, NCCL hangs on RTX 40 cards. Of all launchers, only `accelerate launch` sees to that."""
    if not check_cuda_p2p_ib_support():
        os.environ.setdefault("NCCL_P2P_DISABLE", "1")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
