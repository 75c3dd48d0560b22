"""`torch.save` writes down each tensor's pretend GPU, and `torch.load` puts the tensor back there.

A tensor that is sent to another process keeps its GPU too.
"""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import reduce_tensor

from anyrank.checks.pretend.devices import Placement, placement_of, real_devices, set_placement
from anyrank.scripts.patching import replace, wrap
from anyrank.trainers.locations import user_location

from .gpus import gpus
from .recorder import recorder


def install() -> None:
    wrap(torch.serialization, "location_tag", _location_tag)
    wrap(torch, "load", _load)
    replace(torch.serialization, load=torch.load)
    for tensor_class in (Tensor, nn.Parameter):
        ForkingPickler.register(tensor_class, _send_tensor)


def _send_tensor(tensor: Tensor) -> tuple[Any, ...]:
    with real_devices():
        return _receive_tensor, (*reduce_tensor(tensor), placement_of(tensor))


def _receive_tensor(rebuild: Any, args: tuple[Any, ...], placement: Placement | None) -> Tensor:
    with real_devices():
        tensor = rebuild(*args)
    set_placement(tensor, placement or Placement())
    return tensor


def _location_tag(real: Any, storage: Any) -> str:
    placement = getattr(storage, "pretend_placement", Placement())
    return f"cuda:{placement.gpu}" if placement.on_gpu else real(storage)


def _load(real: Any, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    gpus.loaded_onto.clear()
    loaded = real(f, map_location, *args, **kwargs)
    if map_location is None:
        is_rank = recorder.record.rank is not None
        own_gpu = gpus.selected or recorder.record.rank
        foreign_gpus = [gpu for gpu in gpus.loaded_onto if not is_rank or gpu != own_gpu]
        if foreign_gpus and len(gpus.visible) > 1:
            recorder.findings.report("no-map-location", user_location(), gpu=foreign_gpus[0])
    return loaded
