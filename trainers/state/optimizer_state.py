"""What a checkpoint keeps of an optimizer. A hand-written one may hold more than torch's `state` and `param_groups`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from ..errors import another_run
from .encoding import can_encode
from .python_state import cannot_save, restore_value

LR_FIELDS = ("lr", "initial_lr", "max_lr", "min_lr")  # These follow from the step, and are not saved.
IMPLEMENTATION_FIELDS = ("foreach", "fused", "capturable", "differentiable")  # These may depend on the device.
STANDARD_ATTRIBUTES = ("state", "param_groups", "defaults", "grad_scale", "found_inf")
STANDARD_PREFIXES = ("_optimizer_", "_opt_called", "_zero_grad", "_warned", "_step_supports", "_accelerate")
UPDATE = "_optimizer_update"  # The attribute under which an optimizer has its `Update`.
PARAMETER = "/parameter"  # A reference to one of the optimizer's parameters is stored as (PARAMETER, its index).


def unwrap_optimizer(optimizer: Optimizer) -> Optimizer:
    return optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer


def is_from_torch(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def has_torchs_step(optimizer: Optimizer) -> bool:
    """Whether a step runs none of the user's code, not even a hook."""
    hooks = [*optimizer._optimizer_step_pre_hooks.values(), *optimizer._optimizer_step_post_hooks.values()]
    return is_from_torch(optimizer) and all(getattr(hook, "__module__", "").startswith("anyrank.") for hook in hooks)


def optimizer_state(optimizer: Optimizer, warn: Callable[[str], None]) -> dict[str, Any]:
    optimizer = unwrap_optimizer(optimizer)
    positions = {id(parameter): (PARAMETER, index) for index, parameter in enumerate(parameters_of(optimizer))}

    def savable(values: Mapping[str, Any]) -> dict[str, Any]:
        kept = {}
        for name, value in values.items():
            stored = _replace(value, lambda item: positions.get(id(item), item))
            if can_encode(stored):
                kept[name] = stored
            elif not callable(value):
                warn(cannot_save(f"{type(optimizer).__name__}.{name}", value))
        return kept

    state_dict = dict(optimizer.state_dict())
    state = state_dict.pop("state", {})
    state_dict.pop("param_groups", None)
    attributes = extra_attributes(optimizer)
    wrapped = {name: value for name, value in attributes.items() if isinstance(value, Optimizer)}
    return {
        "optimizer": state,
        "groups": [_group_settings(group) for group in optimizer.param_groups],
        "optimizer_fields": savable(state_dict),
        "optimizer_attributes": savable({name: attributes[name] for name in attributes if name not in wrapped}),
        "wrapped_optimizers": {name: optimizer_state(inner, warn) for name, inner in wrapped.items()},
    }


def load_optimizer_state(optimizer: Optimizer, stored: Mapping[str, Any]) -> None:
    optimizer = unwrap_optimizer(optimizer)
    parameters = parameters_of(optimizer)
    device = parameters[0].device
    _require_fitting(optimizer, stored)

    def with_parameters(value: Any) -> Any:
        value = tree_map_only(Tensor, lambda tensor: tensor.to(device), value)
        return _replace(value, lambda item: parameters[item[1]] if _is_reference(item) else item)

    for group, stored_group in zip(optimizer.param_groups, stored["groups"], strict=False):
        group.update(stored_group)
    state_dict = optimizer.state_dict() | with_parameters(stored["optimizer_fields"])
    if "state" in state_dict:
        state_dict["state"] = _own_share(optimizer, stored["optimizer"])
    optimizer.load_state_dict(state_dict)
    for name, value in with_parameters(stored["optimizer_attributes"]).items():
        setattr(optimizer, name, restore_value(getattr(optimizer, name, None), value, device))

    # Loading gives an optimizer new `param_groups`. One that wraps another must go on sharing them, or a schedule
    # would no longer reach the inner one.
    for name, inner_state in stored["wrapped_optimizers"].items():
        inner = getattr(optimizer, name)
        load_optimizer_state(inner, inner_state)
        if list(map(id, parameters_of(inner))) == list(map(id, parameters)):
            inner.param_groups = optimizer.param_groups
    _match_memory_formats(optimizer)


def _own_share(optimizer: Optimizer, state: Mapping[int, Any]) -> Mapping[int, Any]:
    """With --zero-redundancy, the other ranks' state must not reach this GPU, which may have no room for it."""
    divided = getattr(getattr(optimizer, UPDATE, None), "divided", None)
    if not divided:
        return state
    parameters = parameters_of(optimizer)
    return {index: values for index, values in state.items() if parameters[index] in divided.own}


def _require_fitting(optimizer: Optimizer, stored: Mapping[str, Any]) -> None:
    """torch would fail with a traceback, or only in the next step."""
    groups = stored["groups"] or optimizer.param_groups
    count = len(parameters_of(optimizer))
    fits = len(groups) == len(optimizer.param_groups)
    fits &= all(index < count for index in stored["optimizer"] if isinstance(index, int))
    if is_from_torch(optimizer):  # `eps` tells Adam and its kin from SGD.
        fits &= all(("eps" in group) == ("eps" in optimizer.defaults) for group in groups)
    if not fits:
        raise another_run(["the optimizer or its parameters changed"])


def parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _group_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """Some optimizers count their steps in `param_groups`, and some schedulers change the momentum there."""
    settings = {name: value for name, value in group.items() if name not in ("params", *LR_FIELDS)}
    return {name: value for name, value in settings.items() if value is not None and can_encode(value)}


def extra_attributes(optimizer: Optimizer) -> dict[str, Any]:
    if is_from_torch(optimizer):
        return {}
    attributes = {name: value for name, value in vars(optimizer).items() if name not in STANDARD_ATTRIBUTES}
    return {name: value for name, value in attributes.items() if not name.startswith(STANDARD_PREFIXES)}


def _is_reference(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], str) and value[0] == PARAMETER


def _replace(value: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to everything in a nesting of lists, tuples and dicts, including the keys of the dicts."""
    replaced = function(value)
    if replaced is not value:
        return replaced
    if isinstance(value, dict):
        return {_replace(key, function): _replace(item, function) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_replace(item, function) for item in value)
    return value


def _match_memory_formats(optimizer: Optimizer) -> None:
    """A fused optimizer assumes that a parameter and its state have one memory format, such as channels_last."""
    for parameter, state in optimizer.state.items():
        if not isinstance(parameter, Tensor):
            continue
        for name, value in state.items():
            is_like_parameter = isinstance(value, Tensor) and not value.is_sparse and value.shape == parameter.shape
            if is_like_parameter and value.dim() and not _has_layout_of(parameter, value):
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _has_layout_of(parameter: Tensor, value: Tensor) -> bool:
    return value.device == parameter.device and value.stride() == parameter.stride()
