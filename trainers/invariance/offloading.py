"""Keeping what the backward pass will need in the machine's memory."""

from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks


def offloading_activations() -> saved_tensors_hooks:
    """Weights stay where they are. A copy would save nothing, and would miss a later change through `.data`."""
    on_cpu = save_on_cpu()

    def pack(tensor: Tensor) -> Any:
        is_weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
        return tensor if is_weight else on_cpu.pack_hook(tensor)

    def unpack(packed: Any) -> Tensor:
        return packed if isinstance(packed, Tensor) else on_cpu.unpack_hook(packed)

    return saved_tensors_hooks(pack, unpack)
