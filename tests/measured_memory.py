"""An estimate from the command line, and the allocator's peak in the real job to compare it with."""

import gc
import json
from functools import partial
from pathlib import Path

import torch
from gpus import on_gpus
from jobs import ANYRANK, command, spawn
from torch.utils._pytree import tree_map_only
from toys import rank

from anyrank import cli

RECIPES = Path(__file__).with_name("memory_recipes.py")


def recipe(name):
    return ["--model", f"{RECIPES}:{name}"]


def estimate(*flags, status=0, **settings):
    output = command(*ANYRANK, "estimate-memory", *flags, "--format", "json", **settings).wait(status).output
    return json.loads(output[output.index("{\n") :])


def measure_peak(out, *flags, processes=1, limit=None):
    """Return the peak of the fullest rank over a whole job. With a `limit`, the allocator can have no more bytes."""
    words = [str(word) for word in ("train", *flags, "--wandb", "disabled", "--out", out)]
    spawn(_train_and_note_peak, words, out, limit, processes=processes, env=on_gpus(processes)).wait(seconds=550)
    return max(int(file.read_text()) for file in out.glob("peak-*"))


def _train_and_note_peak(words, out, limit):
    from simulated_gpu.kernels import Kernel
    from triton.runtime.interpreter import GridExecutor

    _speed_up_the_simulator()
    peaks = []
    Kernel._let_torch_check_devices = _without_scratch(Kernel._let_torch_check_devices, peaks)
    GridExecutor.__call__ = _letting_go_of_arguments(GridExecutor.__call__)
    if limit:
        torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info(rank())[1], rank())
    try:
        cli.main(words)
    finally:
        (out / f"peak-{rank()}").write_text(str(max([*peaks, torch.cuda.max_memory_allocated(rank())])))


def _without_scratch(check_devices, peaks):
    """The stand-in kernels compute on the host. Only this check takes a card's memory, for copies of its arguments."""

    def check_without_counting(*args):
        peaks.append(torch.cuda.max_memory_allocated(rank()))
        check_devices(*args)
        torch.cuda.reset_peak_memory_stats(rank())

    return check_without_counting


def _letting_go_of_arguments(launch):
    """Triton's interpreter leaves a kernel's arguments in a reference cycle, where a real launch would free them."""
    gc.freeze()

    def launch_and_collect(*args, **kwargs):
        launch(*args, **kwargs)
        gc.collect()

    return launch_and_collect


def _speed_up_the_simulator():
    """None of this changes a tensor on a card."""
    from simulated_gpu.cuda_only import FORMULAS

    from anyrank.models.kernels import scan
    from anyrank.trainers.invariance.randomness import noise_triton

    scan.BLOCK = noise_triton.BLOCK = 2**16  # Triton's interpreter takes its time for each block.
    for name in ("convolution", "convolution_backward", "mm", "addmm"):  # Most CPUs are slow in half precision.
        FORMULAS[name] = partial(_in_float32, getattr(torch.ops.aten, name))


def _in_float32(operator, *args, **kwargs):
    result = operator(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(args[0].dtype), result)
