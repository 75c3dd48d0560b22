"""`anyrank run` on a script for one GPU, beside the same script ported to DDP by hand."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import one_gpu_script
import torch
import torch.distributed as dist
from timing import DEVICE, Row, Setup, compare, compare_turns, race
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from turns import AfterStep, Contender, take_turns

from anyrank.launch.process_state import keep_freed_memory
from anyrank.trainers.invariance.batchnorm import CrossRankBatchNorm

WORKS = ("cnn", "resnet", "transformer", "language_model", "spiking_net")
EXAMPLE = Path(__file__).absolute().parent.parent / "examples/one_gpu/segmentation_vae.py"

step_is_done: AfterStep


def under_run(after_step: AfterStep, name: str) -> None:
    """This is one rank of `anyrank run`, as a launcher would start it."""
    from anyrank.replicated.main import run_rank
    from anyrank.replicated.start import FOLLOWERS

    globals()["step_is_done"] = after_step
    os.environ[FOLLOWERS] = "[]"
    run_rank(Path(one_gpu_script.__file__), [name])


class TimeLoop(nn.Module):
    """DDP wants one call for each backward pass."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, events: Tensor) -> Tensor:
        return one_gpu_script.call_for_each_time_step(self.net, events)


def by_hand(after_step: AfterStep, name: str) -> None:
    """It has anyrank's allocator settings. torch's SyncBatchNorm refuses a CPU, so there it has anyrank's."""
    keep_freed_memory()
    dist.init_process_group("gloo" if DEVICE.type == "cpu" else "nccl")
    torch.manual_seed(0)
    model, data, batch_size = getattr(one_gpu_script, name)()
    model = (TimeLoop(model) if name == "spiking_net" else model).to(DEVICE)
    synchronized: Any = nullcontext()
    if DEVICE.type == "cpu":
        synchronized = CrossRankBatchNorm(dist.new_group()).installed(model)
    else:
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    wrapper = DistributedDataParallel(model, broadcast_buffers=False)
    loader = DataLoader(data, batch_size // dist.get_world_size(), sampler=DistributedSampler(data))
    with synchronized:
        one_gpu_script.train(model, wrapper, loader, after_step)


def _run_example(folder: str, *start: str) -> None:
    subprocess.run([sys.executable, *start, EXAMPLE], cwd=folder, check=True, capture_output=True)


def measure(setup: Setup) -> Iterator[Row]:
    os.environ["PYTHONHASHSEED"] = "0"
    for name in WORKS:
        contenders = {
            "anyrank": Contender("scripts.under_run", (name,), processes=2, sees_one_gpu=True),
            "DDP by hand": Contender("scripts.by_hand", (name,), processes=2, sees_one_gpu=True),
        }
        yield from compare_turns(f"`{name}`, 2 processes", take_turns(contenders, 4, setup.rounds))
    with TemporaryDirectory() as folder:
        launches = {
            "anyrank": partial(_run_example, folder, "-m", "anyrank", "run", "--processes", "1"),
            "python": partial(_run_example, folder),
        }
        yield from compare("a script of four seconds, 1 process", race(launches, setup.rounds // 3))
