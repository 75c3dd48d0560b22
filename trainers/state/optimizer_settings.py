"""What a phase's optimizers really are. A run records that, and notices when an edit of the recipe has changed it."""

import zlib
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .optimizer_state import IMPLEMENTATION_FIELDS, LR_FIELDS, unwrap_optimizer

Settings = dict[str, Any]  # It can be written as JSON.


def describe_optimizer(model: nn.Module, optimizer: Optimizer) -> Settings:
    """Call this before the optimizer or its scheduler has taken a step."""
    optimizer = unwrap_optimizer(optimizer)
    names = {parameter: name for name, parameter in model.named_parameters()}
    groups = []
    for group in optimizer.param_groups:
        hidden = (*IMPLEMENTATION_FIELDS, *LR_FIELDS)
        settings = {name: _as_json(value) for name, value in group.items() if name not in hidden and _is_plain(value)}
        members = " ".join(names[parameter] for parameter in group["params"])
        lr = float(group.get("max_lr", group.get("initial_lr", group["lr"])) or 0)
        groups.append({"lr": lr, **settings, "tensors": len(group["params"]), "names": zlib.crc32(members.encode())})
    return {"class": type(optimizer).__name__, "groups": groups}


def optimizer_changes(old: Settings, new: Settings, old_latest: list[Mapping[str, Any]]) -> dict[str, str]:
    """Return a few words on each setting that differs, by its name.

    `old_latest` has the groups as training left them, which is how an optimizer object of the same program still is.
    """
    if old["class"] != new["class"]:
        return {"class": f"the optimizer changed from {old['class']} to {new['class']}"}
    if len(old["groups"]) != len(new["groups"]):
        return {"groups": f"the optimizer changed from {len(old['groups'])} to {len(new['groups'])} parameter groups"}

    changes = {}
    for old_group, new_group, latest in zip(old["groups"], new["groups"], old_latest, strict=True):
        if old_group["names"] != new_group["names"]:
            counts = f"{old_group['tensors']} tensors, now {new_group['tensors']}"
            return {"names": f"the parameters of the optimizer changed ({counts})"}
        for name, value in new_group.items():
            if value not in (old_group.get(name, value), _as_json(latest.get(name, old_group.get(name)))):
                changes[name] = f"the optimizer's {name} changed from {old_group[name]} to {value}"
    return changes


def as_record(settings: Settings) -> Settings:
    """Return the settings for a person to read."""
    groups = [{name: value for name, value in group.items() if name != "names"} for group in settings["groups"]]
    return settings | {"groups": groups}


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float)


def _as_json(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
