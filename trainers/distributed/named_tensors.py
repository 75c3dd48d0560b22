"""Packing named tensors into one buffer for an all-reduce, when the ranks may not all have the same names."""

from collections.abc import Mapping, Sequence
from functools import reduce

import torch
from torch import Tensor

from ..errors import RunError

Specs = dict[str, tuple[torch.Size, torch.dtype]]


class Layout:
    """Where each name lies in the buffer. It is the same on every rank, and grows when some rank has a new name.

    After the tensors comes a flag for each name that this rank has, and a last flag if this rank's tensors do not fit.
    """

    def __init__(self, specs: Specs | None = None) -> None:
        self.specs: Specs = specs or {}

    def pack(self, tensors: Mapping[str, Tensor], device: torch.device, numbers: Sequence[float] = ()) -> Tensor:
        """Return the buffer. It begins with `numbers`, and has zeros for a name that this rank lacks."""
        flags = self.flags(tensors)
        fits = not flags[-1]
        dtype = reduce(torch.promote_types, (dtype for _, dtype in self.specs.values()), torch.int64)

        chunks = [torch.tensor(numbers, dtype=dtype)]
        for name, (shape, _) in self.specs.items():
            if fits and name in tensors:
                chunks.append(tensors[name].to_dense().flatten())
            else:
                chunks.append(torch.zeros(shape.numel(), dtype=dtype, device=device))
        chunks.append(torch.tensor(flags, dtype=dtype))
        return torch.cat([chunk.to(device, dtype, non_blocking=True) for chunk in chunks])

    def flags(self, tensors: Mapping[str, Tensor]) -> list[bool]:
        fits = all(self._fits(name, tensor) for name, tensor in tensors.items())
        return [*(name in tensors for name in self.specs), not fits]

    def unpack(self, buffer: Tensor, summed_flags: Sequence[float] | None = None) -> dict[str, Tensor] | None:
        """Return the sums that an all-reduce has left in `buffer`, or None if some rank's tensors did not fit.

        Without `summed_flags`, this reads them from the buffer, and so waits for the device.
        """
        sizes = [shape.numel() for shape, _ in self.specs.values()]
        *chunks, flags = buffer.split([*sizes, len(self.specs) + 1])
        *is_present, has_misfit = summed_flags or flags.tolist()
        if has_misfit:
            return None
        sums = {}
        for (name, (shape, dtype)), chunk, present in zip(self.specs.items(), chunks, is_present, strict=True):
            if present:
                sums[name] = chunk.view(shape).to(dtype)
        return sums

    def unpack_scalars(self, values: Sequence[float]) -> dict[str, float] | None:
        """Like `unpack`, for a buffer of scalars that has already been read from the device."""
        totals = values[: len(self.specs)]
        *is_present, has_misfit = values[len(self.specs) :]
        if has_misfit:
            return None
        return {name: total for name, total, present in zip(self.specs, totals, is_present, strict=True) if present}

    def extend(self, specs_by_rank: Sequence[Specs]) -> None:
        merged: Specs = {}
        for rank, specs in enumerate(specs_by_rank):
            for name, (shape, dtype) in specs.items():
                known_shape, known_dtype = merged.get(name, (shape, dtype))
                if shape != known_shape:
                    raise RunError(
                        f"{name!r} has the shape {list(shape)} on rank {rank}, but {list(known_shape)} on another, so "
                        "it cannot be summed. Give it a shape that does not depend on the samples, for example with "
                        "`minlength` or `num_classes`, or by padding to a fixed length."
                    )
                merged[name] = (shape, torch.promote_types(dtype, known_dtype))
        self.specs |= merged

    def _fits(self, name: str, tensor: Tensor) -> bool:
        if name not in self.specs:
            return False
        shape, dtype = self.specs[name]
        return tensor.shape == shape and torch.promote_types(tensor.dtype, dtype) == dtype


def specs_of(tensors: Mapping[str, Tensor]) -> Specs:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
