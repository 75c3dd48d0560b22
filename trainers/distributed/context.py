"""This process's rank, device and Accelerator, and the few collectives that the loop uses besides DDP's."""

import inspect
import os
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import (
    DataLoaderConfiguration,
    DistributedDataParallelKwargs,
    GradientAccumulationPlugin,
    InitProcessGroupKwargs,
    broadcast_object_list,
    gather_object,
    parse_flag_from_env,
)
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..errors import UsageError
from ..options import Options
from .launch import launched_world_size, local_world_size
from .process_state import configure_process, threads_per_process

T = TypeVar("T")

UNSUPPORTED = {
    "ACCELERATE_USE_FSDP": "FSDP",
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "a parallelism config",
}


class DistributedContext:
    """Joins the job's process group. Every method is a collective, which means that all ranks must call it."""

    def __init__(self, options: Options) -> None:
        on_cpu = not uses_gpu()
        self.precision = options.precision or _precision_of_launcher()
        self.dtype = weight_dtype(self.precision)
        _require_supported(self.precision, on_cpu)
        self.threads = threads_per_process(options.threads)
        configure_process(self.threads)

        # The watchdog explains a stall more clearly than the process group does, so it gets the shorter timeout.
        timeout = timedelta(seconds=options.timeout + 1800)
        self.accelerator = Accelerator(
            cpu=on_cpu,  # Without this, several CPU processes would each think that they were alone.
            mixed_precision=self.precision if self.precision in ("bf16", "fp16") else "no",
            dynamo_backend="inductor" if options.compile else None,
            # The sampler splits each global batch and the loss is weighted by sample, so Accelerate must not divide.
            gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=1),
            # `even_batches` would repeat samples to fill the last batch.
            dataloader_config=DataLoaderConfiguration(even_batches=False, non_blocking=not on_cpu),
            kwargs_handlers=[InitProcessGroupKwargs(backend=None, timeout=timeout)],
        )
        self.accelerator.ddp_handler = _DDPKwargs()  # `kwargs_handlers` does not accept a subclass.

        self.world_size: int = self.accelerator.num_processes
        self.rank: int = self.accelerator.process_index
        self.is_main: bool = self.accelerator.is_main_process
        self.is_single_machine = local_world_size() == self.world_size
        # With several CPU processes Accelerate's device is "cpu:0", which torch.load and safetensors reject.
        self.device: torch.device = torch.device("cpu") if on_cpu else self.accelerator.device
        if self.world_size != launched_world_size():
            raise UsageError(
                f"{launched_world_size()} processes were launched, but Accelerate joined {self.world_size}, so they "
                "would train unsynced copies. Start them with `anyrank train --processes N` or torchrun."
            )

    def all_reduce_sum(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return each tensor's sum over the ranks, in one all-reduce."""
        if self.world_size == 1 or not tensors:
            return dict(tensors)
        flat = torch.cat([tensor.to_dense().flatten() for tensor in tensors.values()])
        dist.all_reduce(flat)
        chunks = flat.split([tensor.numel() for tensor in tensors.values()])
        return {
            name: chunk.view(tensor.shape).to(tensor.dtype)
            for (name, tensor), chunk in zip(tensors.items(), chunks, strict=True)
        }

    def all_reduce_scalars(self, tensors: Mapping[str, Tensor], numbers: Mapping[str, float]) -> dict[str, float]:
        """Return the sums of both over the ranks as Python numbers, in one all-reduce and one wait for the device."""
        if self.world_size == 1:
            values = torch.stack(list(tensors.values())).tolist() if tensors else []
            return dict(zip(tensors, values, strict=True)) | dict(numbers)
        chunks = [tensor.double().view(1) for tensor in tensors.values()]
        chunks.append(torch.tensor(list(numbers.values()), dtype=torch.float64).to(self.device, non_blocking=True))
        flat = torch.cat(chunks)
        dist.all_reduce(flat)
        return dict(zip([*tensors, *numbers], flat.tolist(), strict=True))

    def all_gather_object(self, value: T) -> list[T]:
        """Return every rank's `value`, in the order of the ranks."""
        return gather_object([value])

    def broadcast_object(self, value: T) -> T:
        """Return the main rank's `value` on every rank."""
        return broadcast_object_list([value])[0]

    def barrier(self) -> None:
        self.accelerator.wait_for_everyone()

    def destroy_process_group(self) -> None:
        self.accelerator.state.destroy_process_group()


class _DDPKwargs(DistributedDataParallelKwargs):
    def to_kwargs(self) -> dict[str, Any]:
        is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters  # In torch 2.14.
        broadcast_buffers = "forward_sync_buffers" if is_renamed else "broadcast_buffers"
        return {
            # Broadcasting buffers would overwrite each rank's own state, such as a neuron's membrane, with rank 0's.
            broadcast_buffers: False,
            # This allows unused parameters. It also fixes the order of DDP's buckets, which makes resuming exact.
            "find_unused_parameters": True,
        }


def uses_gpu() -> bool:
    return not parse_flag_from_env("ACCELERATE_USE_CPU") and torch.cuda.is_available()


def weight_dtype(precision: str | None) -> torch.dtype:
    """Mixed precision keeps its weights in float32."""
    return torch.float64 if precision == "fp64" else torch.float32


def _precision_of_launcher() -> str:
    mixed_precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    return "fp32" if mixed_precision == "no" else mixed_precision


def _require_supported(precision: str, on_cpu: bool) -> None:
    for variable, name in UNSUPPORTED.items():
        if parse_flag_from_env(variable):
            raise UsageError(
                f"anyrank trains with DDP and cannot honour {name}. "
                "Choose multi-GPU in `accelerate config`, or launch with --multi_gpu."
            )
    if precision == "fp8":
        raise UsageError("anyrank cannot honour fp8. Use --precision bf16.")
    if precision == "fp16" and on_cpu:
        raise UsageError("fp16 needs a GPU: on CPU it would silently run fp32. Use --precision bf16 or fp32.")
    if not on_cpu and local_world_size() > torch.cuda.device_count():
        raise UsageError(
            f"{local_world_size()} processes cannot share this machine's {torch.cuda.device_count()} GPU(s). "
            "Start one for each GPU, or set ACCELERATE_USE_CPU=1 to train on CPU."
        )


def run_on_main_rank(function: Callable[[], T]) -> T:
    """Call `function` on rank 0 alone, and return its result on every rank. This also works after a job has ended."""
    if not dist.is_initialized():
        return function()
    result: list[Any] = [function() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(result)
    return result[0]
