"""Everything that `anyrank run` replaces in a script's process. With one process, it replaces nothing."""

import builtins
import ctypes
import datetime
import gc
import io
import os
import random
import signal
import tarfile
import tempfile
from collections.abc import Callable
from functools import partial, reduce
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from anyrank.scripts.patching import replace, when_imported, wrap

from . import files, loaders, outside, refusals, trackers
from .calls import calls
from .gradients import gradients
from .meetings import meetings
from .signals import signals

# Rank 0 runs each of these functions for all ranks. The handler says for which callers. A library is patched only if
# the script imports it.
ONCE: dict[Callable[..., Any], dict[str, str]] = {
    outside.ask: {
        "time": "time time_ns perf_counter perf_counter_ns monotonic monotonic_ns process_time sleep",
        "os": "getpid getppid urandom",
        "random": "_urandom",
        "uuid": "uuid1",
        "socket": "gethostname",
        "torch.cuda": "memory_allocated max_memory_allocated memory_reserved max_memory_reserved mem_get_info",
    },
    outside.ask_for_the_date: {"time": "strftime localtime gmtime ctime asctime"},
    outside.command: {"builtins": "input", "os": "system kill", "subprocess": "run call"},
    outside.request: {
        "urllib.request": "urlretrieve",
        "requests.sessions": "Session.request",
        "torch.hub": "download_url_to_file",
        "torchvision.datasets.utils": "download_url download_file_from_google_drive",
        "huggingface_hub.hf_api": "HfApi.create_repo HfApi.upload_file HfApi.upload_folder",
        "wandb": "login",
    },
    files.change: {
        "os": "mkdir makedirs rename replace remove unlink rmdir symlink link chmod utime truncate",
        "shutil": "copyfile copy copy2 copytree move rmtree make_archive unpack_archive",
        "tarfile": "TarFile.extractall",
        "zipfile": "ZipFile.extractall",
        # These write in native code.
        "torch.jit": "save ScriptModule.save RecursiveScriptModule.save",
        "safetensors.torch": "save_file",
        "cv2": "imwrite",
        "SimpleITK": "WriteImage",
    },
}


def install() -> None:
    _split_the_work()
    _show_one_gpu()
    _share_the_outside()


def _split_the_work() -> None:
    real_call = nn.Module.__call__

    def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return real_call(module, *args, **kwargs)
        return calls.call_module(real_call, module, *args, **kwargs)

    replace(nn.Module, __call__=call_module)
    wrap(torch, "compile", calls.note_compile)
    wrap(DataLoader, "__iter__", loaders.iterate)
    os.register_at_fork(after_in_child=loaders.loading.end_worker_with_rank)

    wrap(torch.autograd, "backward", gradients.backward)
    wrap(torch.autograd, "grad", gradients.grad)
    wrap(Tensor, "register_hook", gradients.register_hook)
    replace(Tensor, retain_grad=lambda tensor: gradients.retain_grad(tensor))
    for name in ("register_backward_hook", "register_full_backward_hook", "register_full_backward_pre_hook"):
        wrap(nn.Module, name, gradients.register_module_hook)


def _show_one_gpu() -> None:
    wrap(nn.DataParallel, "__init__", refusals.data_parallel_on_one_gpu)
    wrap(type(os.environ), "__setitem__", refusals.keep_visible_gpu)
    for owner in (torch.distributed, torch.distributed.distributed_c10d):
        wrap(owner, "init_process_group", partial(refusals.refuse, "starts a process group"))
    wrap(torch.multiprocessing, "spawn", partial(refusals.refuse, "spawns its own ranks"))
    when_imported("accelerate", lambda module: wrap(module.Accelerator, "__init__", refusals.refuse_own_accelerator))


def _share_the_outside() -> None:
    for handler, modules in ONCE.items():
        for module_name, names in modules.items():
            when_imported(module_name, partial(_wrap_all, handler, names.split()))
    for name in ("now", "utcnow"):
        _wrap_class_method_of_datetime(name)

    tempfile.gettempdir()  # It finds the folder by writing to it.
    wrap(builtins, "open", files.open_file)
    replace(io, open=builtins.open)
    replace(tarfile, bltn_open=builtins.open)
    wrap(os, "open", files.open_descriptor)
    wrap(tempfile, "_get_candidate_names", files.temporary_names)
    wrap(torch, "save", files.save)
    when_imported("urllib.request", lambda module: wrap(module, "urlopen", outside.open_url))

    fresh_bits = partial(outside.fresh_bits, random.SystemRandom().getrandbits)
    replace(np.random.bit_generator, randbits=fresh_bits)
    wrap(
        random.Random,
        "seed",
        lambda real, self, a=None, **kwargs: real(self, fresh_bits(128) if a is None else a, **kwargs),
    )
    replace(random, seed=random._inst.seed)  # type: ignore[attr-defined]
    for owner in (torch, torch.random):
        replace(owner, seed=lambda: torch.manual_seed(fresh_bits(63)).initial_seed())

    wrap(signal, "signal", signals.set_handler)
    wrap(signal, "getsignal", signals.get_handler)
    signal.signal(signal.SIGINT, signal.getsignal(signal.SIGINT))

    when_imported("wandb", _patch_wandb)


def _wrap_all(handler: Callable[..., Any], names: list[str], module: ModuleType) -> None:
    for name in names:
        *path, attribute = name.split(".")
        owner = reduce(getattr, path, module)
        if hasattr(owner, attribute):
            real = getattr(owner, attribute)
            wrap(owner, attribute, partial(handler, f"{module.__name__}.{name}"))
            for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                if real in abilities:
                    abilities.add(getattr(owner, attribute))


def _wrap_class_method_of_datetime(name: str) -> None:
    """Python does not let a built-in class be changed, and a subclass in its place would get into pickles."""
    (members,) = gc.get_referents(vars(datetime.datetime))
    real = members[name]

    def method(cls: type, *args: Any, **kwargs: Any) -> Any:
        return outside.ask_for_the_date(f"datetime.{name}", real.__get__(None, cls), *args, **kwargs)

    members[name] = classmethod(method)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(datetime.datetime))


def _patch_wandb(wandb: Any) -> None:
    wrap(wandb, "init", trackers.start_wandb)
    if meetings.is_leader:
        wrap(wandb.sdk.wandb_run.Run, "log", trackers.log_with_memory)
