"""Compiling and exporting are left out, since compiled code would run out of the pretend GPUs' sight."""

import copy
from functools import partial
from typing import Any

import torch
from torch import nn

from anyrank.checks.pretend.devices import asking_frame, placement_of, tensors_in
from anyrank.scripts.patching import replace, when_imported, wrap
from anyrank.trainers.locations import is_user_frame

from .gpus import gpus
from .recorder import recorder


def install() -> None:
    torch.jit._state.disable()
    replace(torch, compile=_compile)
    replace(nn.Module, compile=partial(_skip, "torch.compile"))
    replace(torch.jit, script=_script, trace=_script)
    wrap(torch.jit.ScriptModule, "__call__", _call_loaded_script)
    when_imported("torch.onnx", lambda onnx: replace(onnx, export=partial(_skip, "torch.onnx.export")))
    when_imported(
        "torch.utils.tensorboard.writer",
        lambda writer: replace(writer.SummaryWriter, add_graph=partial(_skip, "add_graph")),
    )


def _skip(name: str, /, *args: Any, **kwargs: Any) -> None:
    if is_user_frame(asking_frame()):
        recorder.record.skipped_compilers.add(name)


def _compile(model: Any = None, **options: Any) -> Any:
    """A module still gets the wrapper, since scripts rely on its `_orig_mod`."""
    _skip("torch.compile")
    if isinstance(model, nn.Module):
        return torch._dynamo.disable(model)
    return _compile if model is None else model


def _script(model: Any, *args: Any, **kwargs: Any) -> Any:
    """A scripted module can save itself."""
    _skip("TorchScript")
    if not isinstance(model, nn.Module):
        return model
    scripted = copy.copy(model)
    vars(scripted)["save"] = partial(_save_weights, model)
    return scripted


def _save_weights(model: nn.Module, file: Any, **options: Any) -> None:
    torch.save(model.state_dict(), file)


def _call_loaded_script(real: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A module from `torch.jit.load` runs in C++. Its outputs are taken to be where its first input is."""
    outputs = real(module, *args, **kwargs)
    placements = filter(None, map(placement_of, tensors_in((args, kwargs))))
    placement = next(placements, None)
    for output in tensors_in(outputs):
        if placement and placement_of(output) is None:
            gpus.mark(output, placement)
    return outputs
