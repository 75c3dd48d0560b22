"""Everything that `anyrank run` replaces in a script's process. With one process, it replaces nothing."""

import builtins
import ctypes
import datetime
import gc
import io
import logging
import os
import random
import signal
import subprocess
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
from .signals import signals

# The functions by their modules, under the handler that stands in for them. Most run on rank 0 for all ranks. A library
# is patched only if the script imports it.
HANDLED: dict[Callable[..., Any], dict[str, str]] = {
    outside.ask: {
        "time": "time time_ns perf_counter perf_counter_ns monotonic monotonic_ns process_time sleep",
        "os": "getpid getppid urandom get_terminal_size",
        "shutil": "get_terminal_size",
        "sys": "stdin.isatty stdout.isatty stderr.isatty",
        "random": "_urandom",
        "timeit": "default_timer",
        "uuid": "uuid1",
        "socket": "gethostname",
        "torch.cuda": "memory_allocated max_memory_allocated memory_reserved max_memory_reserved mem_get_info",
    },
    outside.ask_for_the_date: {"time": "strftime localtime gmtime ctime asctime"},
    outside.command: {
        "builtins": "input",
        "sys": "stdin.read stdin.readline stdin.readlines",
        "os": "system kill",
        "subprocess": "run call",
        "joblib.parallel": "Parallel.__call__",
    },
    outside.handle: {"os": "popen", "sqlite3": "connect"},
    outside.request: {
        "urllib.request": "urlretrieve",
        "requests.sessions": "Session.request",
        "torch.hub": "download_url_to_file",
        "torchvision.datasets.utils": "download_url download_file_from_google_drive",
        "huggingface_hub.hf_api": "HfApi.create_repo HfApi.upload_file HfApi.upload_folder",
        "wandb": "login",
    },
    files.lock: {"filelock": "BaseFileLock.acquire"},
    files.wait: {
        "threading": "Thread.join",
        "concurrent.futures": "Future.result Executor.__exit__",
        "multiprocessing.process": "BaseProcess.join",
    },
    files.change: {
        "os": "mkdir makedirs rename replace remove unlink rmdir symlink link chmod utime truncate",
        "shutil": "copyfile copy copy2 copytree move rmtree make_archive unpack_archive",
        "tarfile": "TarFile.extractall",
        "zipfile": "ZipFile.extractall",
        "datasets.arrow_dataset": "Dataset.save_to_disk",
        "datasets.dataset_dict": "DatasetDict.save_to_disk",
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
    _write_once()
    _share_fresh_seeds()
    _share_signals()


def _split_the_work() -> None:
    real_call = nn.Module.__call__

    def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return real_call(module, *args, **kwargs)
        return calls.call_module(real_call, module, *args, **kwargs)

    replace(nn.Module, __call__=call_module)
    wrap(torch, "compile", calls.context.note_compile)
    wrap(DataLoader, "__iter__", loaders.iterate)
    os.register_at_fork(after_in_child=loaders.loading.after_fork)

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
    for handler, modules in HANDLED.items():
        for module_name, names in modules.items():
            when_imported(module_name, partial(_wrap_all, handler, names.split()))
    replace(subprocess.Popen, __new__=outside.new_handle)
    when_imported("multiprocessing.pool", lambda module: replace(module.Pool, __new__=outside.new_handle))
    when_imported("h5py", lambda module: replace(module.File, __new__=outside.new_handle))
    for name in ("now", "utcnow"):
        method: Any = classmethod(partial(_ask_datetime, vars(datetime.datetime)[name]))
        _set_in_built_in_class(datetime.datetime, name, method)

    when_imported("urllib.request", lambda module: wrap(module, "urlopen", outside.open_url))
    when_imported("wandb", lambda module: wrap(module, "init", trackers.start_wandb))


def _write_once() -> None:
    tempfile.gettempdir()  # It finds the folder by writing to it.
    wrap(builtins, "open", files.open_file)
    replace(io, open=builtins.open)
    replace(tarfile, bltn_open=builtins.open)
    wrap(os, "open", files.open_descriptor)
    wrap(tempfile, "_get_candidate_names", files.temporary_names)
    wrap(logging.Logger, "handle", outside.log)
    wrap(torch, "save", files.save)


def _share_fresh_seeds() -> None:
    """Each of these seeds a generator from the system."""
    fresh_bits = partial(outside.fresh_bits, random.SystemRandom().getrandbits)

    def seed_python(real: Callable[..., None], generator: Any, a: Any = None, version: int = 2) -> None:
        real(generator, fresh_bits(128) if a is None else a, version)

    replace(np.random.bit_generator, randbits=fresh_bits)
    wrap(random.Random, "seed", seed_python)
    replace(random, seed=random._inst.seed)
    _set_in_built_in_class(torch.Generator, "seed", lambda self: self.manual_seed(fresh_bits(63)).initial_seed())


def _share_signals() -> None:
    wrap(signal, "signal", signals.set_handler)
    wrap(signal, "getsignal", signals.get_handler)
    signal.signal(signal.SIGINT, signal.getsignal(signal.SIGINT))  # Python's own handler is shared like a script's.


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


def _set_in_built_in_class(cls: type, name: str, value: Any) -> None:
    """Python does not let such a class be changed, and a subclass in its place would get into pickles."""
    (members,) = gc.get_referents(vars(cls))
    members[name] = value
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))


def _ask_datetime(real: Any, cls: type, *args: Any, **kwargs: Any) -> Any:
    return outside.ask_for_the_date(f"datetime.{real.__name__}", real.__get__(None, cls), *args, **kwargs)
