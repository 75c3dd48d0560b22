"""This process's rank, device and Accelerator, and the few collectives that the loop uses besides DDP's."""

import inspect
import os
import pickle
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import (
    DataLoaderConfiguration,
    DistributedDataParallelKwargs,
    DynamoBackend,
    GradientAccumulationPlugin,
    InitProcessGroupKwargs,
    parse_flag_from_env,
)
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..errors import RunError, UsageError
from ..locations import SourceLocation
from ..options import Options
from . import broadcast
from .collective_log import CollectiveLog, describe_mismatch
from .gate import Gate, note_of
from .gradient_sum import GradientSum
from .named_tensors import Layout, specs_of
from .ranks import launched_world_size, local_world_size
from .world import as_the_world

T = TypeVar("T")

GRADIENT = "/gradient"  # The slash keeps it apart from the names of a recipe's terms.

SUMMED_DTYPES = (
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.int32,
    torch.int64,
    torch.complex64,
    torch.complex128,
)
UNSUPPORTED = {
    "ACCELERATE_USE_FSDP": "FSDP",
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "a parallelism config",
}


class DistributedContext:
    """Joins the job's process group. Every method is a collective, which means that all ranks must call it."""

    def __init__(self, options: Options, cores: int = 1, threads: int = 1) -> None:
        """`cores` is this process's share of the machine's, and it computes on `threads` of them."""
        on_cpu = not uses_gpu()
        self.precision = options.precision or _precision_of_launcher()
        self.dtype = weight_dtype(self.precision)
        self.autocast_dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.precision)
        _require_supported(self.precision, on_cpu)
        _require_enough_shards(options.shards)
        self.cores = cores
        self.threads = threads

        # The watchdog explains a stall more clearly than the process group does, so it gets the shorter timeout.
        self._timeout = timedelta(seconds=options.timeout + 1800)
        uses_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        self.accelerator = Accelerator(
            cpu=on_cpu,  # Without this, several CPU processes would each think that they were alone.
            mixed_precision=self.precision if self.autocast_dtype else "no",
            dynamo_backend=_dynamo_backend(options),
            # The sampler splits each global batch and the loss is weighted by sample, so Accelerate must not divide.
            gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=1),
            # `even_batches` would repeat samples to fill the last batch.
            dataloader_config=DataLoaderConfiguration(even_batches=False, non_blocking=not on_cpu),
            kwargs_handlers=[InitProcessGroupKwargs(backend=_backend(on_cpu), timeout=self._timeout)],
        )
        if not uses_tf32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
            torch.backends.cuda.matmul.allow_tf32 = False  # Accelerate has turned it on for --compile.

        self.world_size: int = self.accelerator.num_processes
        self.rank: int = self.accelerator.process_index
        self.is_main: bool = self.accelerator.is_main_process
        self.compiles = self.accelerator.state.dynamo_plugin.backend == DynamoBackend.INDUCTOR
        self.is_single_machine = local_world_size() == self.world_size
        # With several CPU processes Accelerate's device is "cpu:0", which torch.load and safetensors reject.
        self.device: torch.device = torch.device("cpu") if on_cpu else self.accelerator.device
        if self.world_size != launched_world_size():
            raise UsageError(
                f"{launched_world_size()} processes were launched, but Accelerate joined {self.world_size}, so they "
                "would train unsynced copies. Start them with `anyrank train --processes N` or torchrun."
            )

        if not on_cpu:
            torch.cuda.reset_peak_memory_stats(self.device)  # A notebook's earlier work is not this job's.

        self.group: Any = dist.group.WORLD  # anyrank's collectives name it, since `alone` changes the default.
        self.gate = Gate(self.rank, self.world_size, self.device)
        self._own_group: Any = None
        self._host_group: Any = None
        if self.world_size > 1:
            self.gate.add_group(self.group)
            self._own_group = dist.new_group([self.rank], backend="gloo", use_local_synchronization=True)
            # Between machines, gloo may not find the network that NCCL uses.
            if not on_cpu and self.is_single_machine:
                self._host_group = self.new_group("gloo")

        self.collectives = CollectiveLog(self.gate)
        self._wrappers: WeakKeyDictionary[DistributedDataParallel, GradientSum] = WeakKeyDictionary()
        self._gradient_groups: dict[str | None, Any] = {}  # By their backend. `GradientSum` says what they are for.
        self._layouts: defaultdict[str, Layout] = defaultdict(Layout)
        self._scalar_layout = Layout(dict.fromkeys(("loss", GRADIENT), (torch.Size(), torch.float64)))

    def new_group(self, backend: str | None = None) -> Any:
        """Return another process group of all ranks."""
        group = dist.new_group(backend=backend, timeout=self._timeout)
        self.gate.add_group(group)
        return group

    def alone(self) -> AbstractContextManager[None]:
        """Run a recipe's code inside this context. It was written for one GPU, so torch.distributed shows it one rank.

        Code that would sum a codebook's statistics or gather negatives over the ranks then gives what it does on one
        GPU, and is made exact like any other.
        """
        return as_the_world(self._own_group) if self.world_size > 1 else nullcontext()

    def configure_ddp(self, model: nn.Module, *, may_reuse_gradients: bool) -> None:
        """Call this before `accelerator.prepare`. `may_reuse_gradients` says that nobody keeps a `.grad` for later."""
        is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters  # In torch 2.14.
        kwargs: dict[str, Any] = {
            # Broadcasting buffers would overwrite each rank's own state, such as a neuron's membrane, with rank 0's.
            "forward_sync_buffers" if is_renamed else "broadcast_buffers": False,
            # This allows unused parameters. It also fixes the order of DDP's buckets, which makes resuming exact.
            "find_unused_parameters": True,
            # The gradients then lie in DDP's own buffers, which saves a copy of them in time and in memory.
            "gradient_as_bucket_view": may_reuse_gradients,
        }
        if self.world_size > 1:
            backend = "gloo" if has_sparse_gradients(model) else None  # NCCL refuses sparse tensors.
            if backend not in self._gradient_groups:
                self._gradient_groups[backend] = self.new_group(backend)
            kwargs["process_group"] = self._gradient_groups[backend]
        self.accelerator.ddp_handler = _DDPKwargs(kwargs, self._sum_gradients_of)

    def _sum_gradients_of(self, model: DistributedDataParallel) -> None:
        used_parameters = model.reducer._get_local_used_map().to(self.device)
        self._wrappers[model] = GradientSum(model.process_group, self.collectives, used_parameters)
        model.register_comm_hook(None, self._wrappers[model].on_bucket)

    def forget_attempt(self) -> None:
        """All ranks have dropped a step. DDP would refuse the next, since it still waits for gradients."""
        for model, gradient_sum in self._wrappers.items():
            gradient_sum.forget_attempt()
            model.reducer._reset_state()
        self.collectives.start_next_step()

    def all_reduce(self, tensor: Tensor, group: Any = None) -> None:
        """Sum a tensor over the ranks, in place."""
        group = group or self.group
        self.gate.enter(note_of("all_reduce", group, tensor))
        dist.all_reduce(tensor, group=group)

    def _read_sum(self, tensor: Tensor, group: Any = None) -> list[float]:
        self.all_reduce(tensor, group)
        values = tensor.tolist()
        self.gate.require_real_result()
        return values

    def sum_over_ranks(self, description: str, location: SourceLocation | None, tensor: Tensor) -> Tensor:
        """Return the sum of a tensor that has one shape on all ranks. This does not wait for the device."""
        if self.world_size == 1:
            return tensor
        self.collectives.record(f"the all-reduce of {description}", location)
        total = tensor.clone(memory_format=torch.contiguous_format)
        # Not every backend sums every dtype. These others are only ever summed with zeros, which works byte by byte.
        self.all_reduce(total if total.dtype in SUMMED_DTYPES else total.view(-1).view(torch.uint8))
        return total

    def all_agree(self, checksum: int | None) -> bool:
        """Whether every rank gives the same checksum of 32 bits. None agrees with nothing."""
        if self.world_size == 1:
            return checksum is not None
        parts = divmod(checksum or 0, 2**16)  # float64 holds the sums of their squares exactly.
        doubts, *sums = self._sum_on_host([checksum is None, *parts, *(part**2 for part in parts)])
        return not doubts and all(sums[number] ** 2 == self.world_size * sums[number + 2] for number in range(2))

    def _sum_on_host(self, numbers: Sequence[float]) -> list[float]:
        """On a single machine, this does not wait for the GPU."""
        tensor = torch.tensor(numbers, dtype=torch.float64, device="cpu" if self._host_group else self.device)
        return self._read_sum(tensor, self._host_group)

    def broadcast_tensors(self, tensors: Sequence[Tensor]) -> None:
        """Give the tensors the main rank's values."""
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors) if self.world_size > 1 else ():
            chosen = [tensor.detach() for tensor in tensors if tensor.dtype == dtype and 0 not in tensor.stride()]
            if chosen:
                flat = torch.cat([tensor.flatten().to(self.device) for tensor in chosen])
                dist.broadcast(flat.view(torch.uint8), group=self.group, group_src=0)
                for tensor, values in zip(chosen, flat.split([each.numel() for each in chosen]), strict=True):
                    tensor.copy_(values.view_as(tensor))

    def all_reduce_sum(self, tensors: Mapping[str, Tensor], purpose: str) -> dict[str, Tensor]:
        """Return each tensor's sum over the ranks. A name that a rank lacks counts as zero there.

        This takes one all-reduce, as long as the names and shapes are known from an earlier call with that `purpose`.
        """
        if self.world_size == 1:
            return dict(tensors)
        self.collectives.record(f"the all-reduce of the {purpose}")
        layout = self._layouts[purpose]
        while True:
            buffer = layout.pack(tensors, self.device)
            self.all_reduce(buffer)
            sums = layout.unpack(buffer, self._sum_on_host(layout.flags(tensors)) if self._host_group else None)
            self.gate.require_real_result()
            if sums is not None:
                return sums
            layout.extend(self.all_gather_object(specs_of(tensors)))

    def all_reduce_scalars(self, tensors: Mapping[str, Tensor], numbers: Mapping[str, float]) -> dict[str, float]:
        """End a step by summing both over the ranks, in one all-reduce and one wait for the device.

        All ranks must give the same `numbers`. The all-reduce also checks that they have reached the same collectives.
        """
        if self.world_size == 1:
            self.collectives.start_next_step()
            values = torch.stack([value.to(self.device) for value in tensors.values()]).tolist() if tensors else []
            return dict(zip(tensors, values, strict=True)) | dict(numbers)

        self.collectives.record("the end of the step")
        checksum = self.collectives.checksum()
        while True:
            buffer = self._scalar_layout.pack(tensors, self.device, [checksum, checksum**2, *numbers.values()])
            checksums, squared_checksums, *values = self._read_sum(buffer)
            if checksums**2 != self.world_size * squared_checksums:  # The variance is 0 only if all are equal.
                raise RunError(self._describe_different_collectives())
            totals = self._scalar_layout.unpack_scalars(values[len(numbers) :])
            if totals is not None:
                self.collectives.start_next_step()
                return totals | dict(zip(numbers, values, strict=False))
            self._scalar_layout.extend(self.all_gather_object(specs_of(tensors)))

    def _describe_different_collectives(self) -> str:
        _, log = self.collectives.current
        logs = self.all_gather_object(log)
        mismatches = [describe_mismatch(0, logs[0], rank, other_log) for rank, other_log in enumerate(logs)]
        return next(filter(None, mismatches))

    def all_gather_object(self, value: T) -> list[T]:
        """Return every rank's `value`, in the order of the ranks."""
        values = [value] * self.world_size
        if self.world_size > 1 and self.device.type != "cpu" and not self._host_group:
            return self._all_gather_through_gpu(value)
        if self.world_size > 1:
            group = self._host_group or self.group
            self.gate.enter(note_of("all_gather_object", group))
            dist.all_gather_object(values, value, group=group)
            self.gate.require_real_result()
        return values

    def _all_gather_through_gpu(self, value: T) -> list[T]:
        """torch's own function would allocate between its two collectives, where the gate could not free the others."""
        pickled = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        sizes = torch.zeros(self.world_size, dtype=torch.int64)
        sizes[self.rank] = len(pickled)
        lengths = list(map(int, self._read_sum(sizes.to(self.device))))
        own = nn.functional.pad(pickled, (0, max(lengths) - len(pickled))).to(self.device)
        gathered = [torch.empty_like(own) for _ in lengths]
        self.gate.enter(note_of("all_gather", self.group, own))
        dist.all_gather(gathered, own, group=self.group)
        texts = [each[:length].cpu().numpy().tobytes() for each, length in zip(gathered, lengths, strict=True)]
        self.gate.require_real_result()
        return list(map(pickle.loads, texts))

    def broadcast_object(self, value: T) -> T:
        """Return the main rank's `value` on every rank."""
        if not self.is_main:
            return broadcast.receive(self.device)
        if self.world_size > 1:
            broadcast.send(value, self.device)
        return value

    def barrier(self) -> None:
        self.accelerator.wait_for_everyone()

    def destroy_process_group(self) -> None:
        self.accelerator.state.destroy_process_group()


class _DDPKwargs(DistributedDataParallelKwargs):
    """Accelerate's own class passes on only the arguments that it knows, and only if they differ from its defaults."""

    def __init__(self, kwargs: dict[str, Any], on_wrapper: Callable[[DistributedDataParallel], None]) -> None:
        super().__init__()
        self.kwargs = kwargs
        self.on_wrapper = on_wrapper

    def to_kwargs(self) -> dict[str, Any]:
        return self.kwargs

    def register_comm_hook(self, model: DistributedDataParallel) -> None:
        """Accelerate calls this on each DDP wrapper that it makes."""
        self.on_wrapper(model)


def uses_gpu() -> bool:
    return not parse_flag_from_env("ACCELERATE_USE_CPU") and torch.cuda.is_available()


def weight_dtype(precision: str | None) -> torch.dtype:
    """Mixed precision keeps its weights in float32."""
    return torch.float64 if precision == "fp64" else torch.float32


def _backend(on_cpu: bool) -> str | None:
    """Left to choose for CPU processes, Accelerate would take MPI wherever torch was built with it."""
    has_process_group = "LOCAL_RANK" in os.environ or launched_world_size() > 1
    return "gloo" if on_cpu and has_process_group else None


def has_sparse_gradients(model: nn.Module) -> bool:
    """Whether the model has a layer such as nn.Embedding(sparse=True)."""
    return any(getattr(layer, "sparse", False) is True for layer in model.modules())


def _precision_of_launcher() -> str:
    mixed_precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    return "fp32" if mixed_precision == "no" else mixed_precision


def _dynamo_backend(options: Options) -> str | None:
    """With None, Accelerate's own configuration decides."""
    if options.shards:
        return "no"
    return "inductor" if options.compile else None


def _require_enough_shards(shards: int | None) -> None:
    if shards and launched_world_size() > shards:
        raise UsageError(
            f"{launched_world_size()} processes cannot share {shards} shard(s). Start at most {shards}, or start a "
            "new run with a larger --shards."
        )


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
    device = torch.device("cuda" if dist.get_backend() == "nccl" else "cpu")
    if dist.get_rank() == 0:
        result = function()
        broadcast.send(result, device)
    else:
        result = broadcast.receive(device)
    dist.barrier()  # NCCL's broadcast returns on rank 0 before it has sent anything, and the program may end next.
    return result
