"""DistributedDataParallel and SyncBatchNorm, with the same collectives at the same moments as the real ones.

The real wrapper runs its all-reduce in C++, where it would hang or raise at the first fault. This one averages the
gradients in Python, after the ranks have agreed on it in `collectives.py`.
"""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.join import Join
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_map_only

from anyrank.checks.pretend.devices import gpu_of, parse_device, placement_of, real_devices
from anyrank.scripts.patching import replace, returning
from anyrank.trainers.locations import SourceLocation, attribute_location, user_location

from .collectives import JOIN, collectives
from .gpus import gpus
from .recorder import recorder
from .second_gpu import location_outside_model, mark_unregistered_tensors
from .training import training
from .wrappers import bypasses, get_attribute_of_wrapper


class Reducer:
    """Averages the gradients of one wrapped model."""

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self.location = user_location()
        self.is_expecting = False  # Whether a forward through the wrapper waits for its backward.
        self.arrived: set[str] = set()  # The parameters that have got a gradient in this backward.
        self.bypassed_at: SourceLocation | None = None
        self.exchanges_at_bypass = 0
        self.parameters = {
            name: parameter
            for name, parameter in wrapper.module.named_parameters()
            if parameter.requires_grad and name not in wrapper.parameters_to_ignore
        }
        if not self.parameters:
            raise RuntimeError("DistributedDataParallel is not needed when a module has no parameter to train")
        for name, parameter in self.parameters.items():
            parameter.register_post_accumulate_grad_hook(partial(_note_arrival, self.arrived, name))

    def after_backward(self, wrapper: DistributedDataParallel) -> None:
        bypass = bypasses.locations.pop(wrapper, None)
        if self.arrived and self.is_expecting:
            self.is_expecting = False
            self.bypassed_at = None
            self._check_unused(wrapper)
            first = next(iter(self.parameters.values()))
            call = collectives.describe("DDP's all-reduce of the gradients", first, is_routine=True)
            if collectives.meet(call, wrapper.process_group):
                self._average_gradients(wrapper.process_group)
        elif self.arrived and bypass:
            self.bypassed_at = bypass
            self.exchanges_at_bypass = training.exchanges
        self.arrived.clear()

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        """A script that averages the gradients itself may well go around the wrapper."""
        if self.bypassed_at and training.exchanges == self.exchanges_at_bypass:
            stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
            if any(id(parameter) in stepped for parameter in self.parameters.values()):
                recorder.findings.report("bypasses-ddp", self.bypassed_at)

    def _check_unused(self, wrapper: DistributedDataParallel) -> None:
        unused = [name for name in self.parameters if name not in self.arrived]
        if unused and not (wrapper.find_unused_parameters or wrapper.static_graph):
            names = ", ".join(unused[:4]) + (f" and {len(unused) - 4} more" if len(unused) > 4 else "")
            made_at = _where_made(wrapper.module, unused[0])
            recorder.findings.report("unused-parameters", made_at, self.location, names=names)

    def _average_gradients(self, group: Any) -> None:
        parameters = list(self.parameters.values())
        with real_devices():
            is_used = torch.tensor([parameter.grad is not None for parameter in parameters], dtype=torch.int32)
        collectives.run_unchecked(dist.all_reduce, is_used, group=group)
        used = [parameter for parameter, count in zip(parameters, is_used.tolist(), strict=True) if count]
        collectives.run_unchecked(_average_gradients, used, group)


def _note_arrival(arrived: set[str], name: str, parameter: Tensor) -> None:
    arrived.add(name)


def _average_gradients(parameters: list[nn.Parameter], group: Any) -> None:
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        gradient = parameter.grad if parameter.grad.is_sparse else parameter.grad.contiguous()
        dist.all_reduce(gradient, group=group)
        parameter.grad.copy_(gradient / dist.get_world_size(group))


def _where_made(model: nn.Module, parameter_name: str) -> SourceLocation | None:
    """Return the innermost line of the user's constructors that makes a parameter, or the layer that holds it."""
    location = None
    owner: Any = model
    for name in parameter_name.split("."):
        location = attribute_location(owner, name, in_constructor=True) or location
        owner = getattr(owner, name)
    return location


_reducers: WeakKeyDictionary[DistributedDataParallel, Reducer] = WeakKeyDictionary()


def install() -> None:
    replace(
        DistributedDataParallel,
        __init__=_construct,
        forward=_forward,
        __getattr__=get_attribute_of_wrapper,
        __getstate__=lambda wrapper: vars(wrapper) | {"process_group": None},
        __setstate__=nn.Module.__setstate__,
        _set_static_graph=lambda wrapper: replace(wrapper, static_graph=True),
        register_comm_hook=returning(None),
        _get_ddp_logging_data=returning({}),
    )
    replace(nn.SyncBatchNorm, forward=_sync_batch_norm)
    replace(Join, __init__=_construct_join, __enter__=returning(None), __exit__=_exit_join)
    gpus.backward_hooks.append(_after_backward)
    register_optimizer_step_pre_hook(_before_step)


def _construct(
    wrapper: Any,
    module: nn.Module,
    device_ids: list[Any] | None = None,
    output_device: Any = None,
    dim: int = 0,
    broadcast_buffers: bool | None = None,
    init_sync: bool = True,
    process_group: Any = None,
    bucket_cap_mb: Any = None,
    find_unused_parameters: bool = False,
    *args: Any,
    static_graph: bool = False,
    forward_sync_buffers: bool | None = None,
    **kwargs: Any,
) -> None:
    if device_ids is not None and len(device_ids) > 1:
        raise ValueError("device_ids can only be None or contain a single element.")
    if process_group is None and not dist.is_initialized():
        dist.get_world_size()  # This raises torch's own error.
    nn.Module.__init__(wrapper)
    wrapper.module = module
    wrapper.process_group = process_group or dist.group.WORLD
    wrapper.device_ids = [_gpu_number(device_ids[0])] if device_ids else None
    wrapper.output_device = _gpu_number(output_device or device_ids[0]) if device_ids else None
    wrapper.broadcast_buffers = False not in (broadcast_buffers, forward_sync_buffers)
    wrapper.find_unused_parameters = find_unused_parameters
    wrapper.static_graph = static_graph
    wrapper.parameters_to_ignore = set(getattr(module, "_ddp_params_and_buffers_to_ignore", []))
    wrapper.require_backward_grad_sync = True
    wrapper.require_forward_param_sync = True
    _reducers[wrapper] = Reducer(wrapper)

    recorder.record.tools.add("DistributedDataParallel")
    bypasses.watch(wrapper, module)
    mark_unregistered_tensors(module)
    first = next(module.parameters())
    call = collectives.describe("DDP's broadcast of the weights", first, is_routine=True)
    if collectives.meet(call, wrapper.process_group) and init_sync:
        _broadcast(wrapper, dict(module.named_parameters()) | dict(module.named_buffers()))
    _check_gpu_of_model(wrapper, first)
    wrapper.device = first.device


def _gpu_number(device: Any) -> int:
    index = parse_device(device).index
    return gpus.current if index is None else index


def _check_gpu_of_model(wrapper: DistributedDataParallel, parameter: Tensor) -> None:
    if wrapper.device_ids and gpu_of(parameter) != wrapper.device_ids[0]:
        placement = placement_of(parameter)
        location = placement.origin if placement and placement.on_gpu else user_location()
        if not any(finding.location == location for finding in recorder.findings.errors()):
            recorder.findings.report(
                "model-on-wrong-gpu",
                location,
                wrapper="DistributedDataParallel",
                device=parameter.device,
                expected_gpu=wrapper.device_ids[0],
            )
        wrapper.module.to(wrapper.device_ids[0])  # Otherwise every layer would be reported.
        recorder.record.own_gpu = gpus.machine_index(wrapper.device_ids[0])


def _broadcast(wrapper: DistributedDataParallel, tensors: dict[str, Tensor]) -> None:
    """Give every rank the first rank's values. A buffer that has the shape of a batch may not fit."""
    shared = {name: tensor for name, tensor in tensors.items() if name not in wrapper.parameters_to_ignore}
    with real_devices():
        values = [{name: tensor.detach().clone() for name, tensor in shared.items()}]
    collectives.run_unchecked(dist.broadcast_object_list, values, group=wrapper.process_group, group_src=0)
    with real_devices():
        shapes = [{name: tuple(tensor.shape) for name, tensor in each.items()} for each in (values[0], shared)]
        if shapes[0] != shapes[1]:
            name = next(name for name in shapes[0] | shapes[1] if shapes[0].get(name) != shapes[1].get(name))
            described = [f"{name} of shape {each[name]}" if name in each else f"no {name}" for each in shapes]
            recorder.findings.report(
                "unequal-shapes", user_location(), name="DDP's broadcast", shapes=" and ".join(described)
            )
            return
        for name, tensor in shared.items():
            if not torch.equal(tensor, values[0][name]):
                tensor.data.copy_(values[0][name])


def _forward(wrapper: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
    is_synced = torch.is_grad_enabled() and wrapper.require_backward_grad_sync
    training.wrapper_calls += torch.is_grad_enabled()
    buffers = dict(wrapper.module.named_buffers())
    is_alone = False
    if wrapper.broadcast_buffers and wrapper.require_forward_param_sync and buffers:
        call = collectives.describe("DDP's broadcast of the buffers", is_routine=torch.is_grad_enabled())
        is_alone = not collectives.meet(call, wrapper.process_group)
        if not is_alone:
            _broadcast(wrapper, buffers)

    if wrapper.device_ids:
        gpu = wrapper.device_ids[0]
        args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(gpu), (args, kwargs))
    with bypasses.inside_wrapper():
        output = wrapper.module(*args, **kwargs)

    wrapper.require_forward_param_sync = is_synced or is_alone  # A call that the others went past leaves no trace.
    if is_synced and wrapper in _reducers:
        _reducers[wrapper].is_expecting = True
    return output


def _after_backward() -> None:
    for wrapper, reducer in list(_reducers.items()):
        reducer.after_backward(wrapper)


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    for reducer in _reducers.values():
        reducer.before_step(optimizer)


def _sync_batch_norm(layer: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    """The ranks meet as they would, but each uses its own statistics."""
    if layer.training and dist.is_initialized():
        recorder.record.tools.add("SyncBatchNorm")
        call = collectives.describe("SyncBatchNorm's all-gather", is_routine=True)
        collectives.meet(call._replace(location=location_outside_model()), layer.process_group)
        if input.numel() == input.shape[1]:  # Alone, a single value has no variance.
            return _BatchNorm.forward(layer, torch.cat([input, input]))[:1]
    return _BatchNorm.forward(layer, input)


def _construct_join(join: Any, joinables: Any, enable: bool = True, *args: Any, **kwargs: Any) -> None:
    join._enable = enable


def _exit_join(join: Any, exception_type: type | None, *args: Any) -> None:
    """A rank that has run out of batches waits here, and the others skip their collectives."""
    if join._enable and exception_type is None:
        recorder.record.tools.add("Join")
        collectives.meet(collectives.describe(JOIN)._replace(location=None))
