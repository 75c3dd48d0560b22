"""Where do a call's rows meet? Its operators show that even if today's values hide it.

A mean over a mask looks like a plain mean while no sample is padded, and a term whose weight is 0 shows nothing at all.
So the call runs on four rows and on two. An operator reduces the rows if its input grows with them and its output does
not. What follows from such an output may only be added up and scaled, on its way to the call's own outputs.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from ...locations import SourceLocation, user_location
from .call_probe import COUPLED, MEAN, SUM, Axes, CallProbe, Obstacle, Split

# A reduced tensor has a degree: twice the rows make it 2**degree times as large. With NEITHER, no join gives it.
OF_A_MEAN, OF_A_SUM, NEITHER = 0, 1, None
DEGREES = {"mean": OF_A_MEAN, **dict.fromkeys(("sum", "nansum", "count_nonzero", "dot", "mm", "mv", "bmm"), OF_A_SUM)}
KEEPING_THE_DEGREE = {
    *("sum", "mean", "neg", "clone", "_to_copy", "detach", "alias", "view", "_unsafe_view", "expand", "squeeze"),
    *("unsqueeze", "t", "transpose", "permute", "select", "slice", "unbind", "split"),
}
PADDING = ("_pad_packed_sequence", "pad_sequence")  # These find the longest row without an operator.
ADDING = {"add", "sub", "rsub", "stack", "cat"}


class Operation(NamedTuple):
    name: str
    arguments: list[Any]  # A `Seen` stands for each tensor.
    outputs: list["Seen"]
    reduction: int | None  # A loss's argument: 1 for a mean, and 2 for a sum.
    location: SourceLocation | None


class Seen(NamedTuple):
    number: int
    shape: torch.Size
    is_bool: bool


class Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self._numbers = WeakIdKeyDictionary()
        self._counter = itertools.count()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        if hasattr(operator, "_schema"):
            names = [argument.name for argument in operator._schema.arguments]
            named = dict(zip(names, args, strict=False)) | (kwargs or {})
            reduction = named.get("reduction", 1) if "reduction" in names else None
            arguments = [self.see(each) if isinstance(each, Tensor) else each for each in tree_leaves(args)]
            outputs = [self.see(each) for each in tree_leaves(result) if isinstance(each, Tensor)]
            name = operator.overloadpacket.__name__.removesuffix("_")
            self.operations.append(Operation(name, arguments, outputs, reduction, user_location()))
        return result

    def see(self, tensor: Tensor) -> Seen:
        number = self._numbers.setdefault(tensor, next(self._counter))
        return Seen(number, torch.Size() if tensor.is_nested else tensor.shape, tensor.dtype == torch.bool)


class ReductionProbe(CallProbe):
    """Once the two runs take different operators, as in a loop over the rows, only the values can be compared."""

    def _judge_rows(self, axes: Axes, rows: range) -> Split | Obstacle:
        verdict = super()._judge_rows(axes, rows)
        if isinstance(verdict, Obstacle):
            return verdict
        if any(getattr(function, "__name__", "") in PADDING for function in self.watch.functions):
            return Obstacle("it pads to the longest sequence of the batch", user_location())
        count = min(4, self.call.count_rows(axes) // 2 * 2)
        large, small = Recorder(), Recorder()
        try:
            outputs = self._run(axes, range(count), large).outputs
            self._run(axes, range(count // 2), small)
        except Exception:
            return verdict

        degrees: dict[int, int | None] = {}
        places: dict[int, SourceLocation | None] = {}
        for operation, twin in zip(large.operations, small.operations, strict=False):
            if operation.name != twin.name:
                return verdict
            if not _follow(operation, twin, degrees):
                return Obstacle(COUPLED, operation.location)
            places.update((each.number, operation.location) for each in operation.outputs)

        joins = list(verdict.joins)
        for position, output in enumerate(outputs[: len(joins)]):
            if isinstance(output, Tensor) and (number := large.see(output).number) in degrees:
                if degrees[number] not in (OF_A_MEAN, OF_A_SUM) or (
                    degrees[number] == 0 and not output.is_floating_point()
                ):
                    return Obstacle(COUPLED, places[number])
                joins[position] = SUM if degrees[number] == OF_A_SUM else MEAN
        return verdict._replace(joins=tuple(joins))


def _follow(operation: Operation, twin: Operation, degrees: dict[int, int | None]) -> bool:
    """Note the degrees of an operation's outputs. Returns False if a reduced tensor reaches the rows or Python."""
    name = operation.name
    if name.startswith("new_") or name.endswith("_like"):
        return True
    pairs = list(zip(operation.arguments, twin.arguments, strict=False))
    reduced = [each for each in operation.arguments if isinstance(each, Seen) and each.number in degrees]
    has_rows = any(
        isinstance(one, Seen) and isinstance(other, Seen) and one.shape != other.shape for one, other in pairs
    )
    if name == "_local_scalar_dense":  # A branch on a bool shows as another path, but a number could go anywhere.
        return all(each.is_bool for each in reduced)

    for output, smaller in zip(operation.outputs, twin.outputs, strict=False):
        if output.shape != smaller.shape:
            if reduced:
                return False
        elif has_rows:
            degree = DEGREES.get(name) if operation.reduction is None else operation.reduction - 1
            degrees[output.number] = NEITHER if reduced else degree
        elif reduced:
            degrees[output.number] = _degree_after(name, pairs, degrees)
    return True


def _degree_after(name: str, pairs: Sequence[tuple[Any, Any]], degrees: dict[int, int | None]) -> int | None:
    own = [degrees[each.number] for each, _ in pairs if isinstance(each, Seen) and each.number in degrees]
    degree = own[0]
    if degree is NEITHER or len(set(own)) > 1:
        return NEITHER
    if name in KEEPING_THE_DEGREE or name in ADDING:  # The values show a constant that is added to a sum.
        return degree
    if name not in ("mul", "div") or len(own) > 1:
        return NEITHER

    is_first = isinstance(pairs[0][0], Seen) and pairs[0][0].number in degrees
    factor, smaller = pairs[1 if is_first else 0]
    if name == "div" and not is_first:
        return NEITHER
    if isinstance(factor, Seen) or factor == smaller:
        return degree
    for growth in (1, -1):  # The factor is the number of rows, or one over that.
        if factor == smaller * 2**growth:
            return degree + (growth if name == "mul" else -growth)
    return NEITHER
