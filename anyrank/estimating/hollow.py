"""Running torch without the work: a large result gets its shape, but neither its values nor any memory.

Fake tensors would do that too, but they fail at `.item()`, at a boolean mask and at any branch on data. So here a
small tensor always has values. They are true if all that went into them was computed, as labels and lengths are.
Otherwise they are made up, and code that goes on from them still gets results that agree with each other.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from anyrank.trainers import UsageError
from anyrank.trainers.invariance.randomness.noise import args_by_name, is_random
from anyrank.trainers.locations import SourceLocation, user_location
from anyrank.trainers.patches import replacing

from .gpu_kernels import CPU_FORMULAS, NEVER_COMPUTED
from .ledger import Ledger, frames, is_on_host, mark_as_on_host, storages_of
from .shapes import Outline, hollow_like, outline_of

aten = torch.ops.aten

# An operator always runs if its tensors and its work are this small.
SMALL_VALUES = 2**16
SMALL_FLOPS = 2**20
# A larger one runs while there is a budget. Its time is reckoned and not measured, so that the result never varies.
MAX_COMPUTED_VALUES = 2**25
VALUES_PER_SECOND = 2e8
FLOPS_PER_SECOND = {torch.float32: 4e10, torch.float64: 2e10}
SLOW_FLOPS_PER_SECOND = 2e9  # That of half precision on most CPUs.

ONLY_RELABEL = {aten._unsafe_view.default, aten.is_set_to.default, aten.is_same_size.default, aten.is_pinned.default}
READ_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
NOT_THE_RECIPE = ("torch.", "anyrank.estimating.", "anyrank.scripts.")
ANYRANK = ("anyrank.trainers.", "anyrank.checks.", "accelerate.")


class HollowTensors(TorchDispatchMode):
    """Runs or skips each operator, and tells the `ledger` of every tensor that a GPU would hold."""

    supports_higher_order_operators = True

    def __init__(self, ledger: Ledger, run_collective: Callable[..., Any], max_guesses: int) -> None:
        super().__init__()
        self.ledger = ledger
        self.run_collective = run_collective
        self.max_guesses = max_guesses  # A loop that waits for a value to converge would never end.
        self.budget_seconds = 0.0
        self.guesses = 0  # How often any code has read a value that was made up.
        self.guessed_at: list[SourceLocation | None] = []  # Where the recipe's own code has, in training.
        self.true_comparisons = 0  # How often one of anyrank's checks has compared true values.
        self._makes_host_tensors: bool | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise each operator would pass through a wrapper of torch's compiler.

    @contextmanager
    def on_host(self, is_host: bool = True) -> Iterator[None]:
        """Say where the tensors lie that are made inside this context. Otherwise they lie where their inputs do."""
        with replacing(self, "_makes_host_tensors", is_host):
            yield

    def note_reading(self, tensors: Sequence[Tensor]) -> None:
        if not any(map(is_made_up, tensors)):
            return
        self.guesses += 1
        calls = (frame for frame in frames() if frame.f_code.co_name != "__torch_function__")
        modules = (frame.f_globals.get("__name__", "") for frame in calls)
        reader = next(module for module in modules if not module.startswith(NOT_THE_RECIPE))
        if self.ledger.model.training and not reader.startswith(ANYRANK) and not all(map(is_on_host, tensors)):
            self.guessed_at.append(user_location())
            if len(self.guessed_at) > self.max_guesses:
                raise UsageError(
                    f"{self.guessed_at[-1] or 'The recipe'} keeps reading values that are too large to compute here. "
                    "Give its loop a largest number of rounds, or estimate a smaller --batch-size."
                )

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():  # A subclass has had its say before the operator has got here.
            return self._dispatch(operator, args, kwargs or {})

    def _dispatch(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator.namespace == "c10d":
            return self.run_collective(operator, args, kwargs)
        if _touches_no_values(operator):
            return operator(*args, **kwargs)
        if _is_made_of_others(operator):  # It arrives whole only in inference mode.
            with self:
                return operator.decompose(*args, **kwargs)

        inputs = tensors_among([*args, *kwargs.values()])
        is_host = self._makes_host_tensors
        if is_host is None:
            is_host = bool(inputs) and all(map(is_on_host, inputs))
        for tensor in [] if is_host else inputs:
            self.ledger.count(tensor)  # It may come from NumPy, or from the time when the recipe was built.
        result = self._run(operator, args, kwargs, inputs)
        for tensor in tensors_among([result]):
            if not is_host:
                self.ledger.count(tensor)
            elif not operator._schema.is_mutable:
                mark_as_on_host(tensor)
        return result

    def _run(self, operator: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        if operator is aten.index.Tensor:
            args = (args[0], [each for index in args[1] for each in self._positions_in(index)])
        elif not READ_VALUES.isdisjoint(operator.tags):
            self.note_reading(inputs)
        if operator is aten.equal.default and any(map(is_made_up, inputs)):
            return args[0].shape == args[1].shape
        is_unusual = any(tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested for tensor in inputs)
        if is_unusual or kwargs.get("device") == torch.device("meta"):
            return operator(*args, **kwargs)

        if is_random(operator) and _draws_from_global_generator(args_by_name(operator, args, kwargs)):
            torch.rand(())  # The calibration knows a random operator by its effect on the generator.

        written = tensors_among(_written_arguments(operator, args, kwargs))
        if written and all(tensor.numel() for tensor in written) and _returns_nothing_new(operator):
            # The weights stay as they are, so that every estimate starts from the same model.
            if not any(hasattr(tensor.untyped_storage(), "is_weight") for tensor in written):
                if self._may_compute(inputs, [], flops=0):
                    return _compute(operator, args, kwargs, inputs)
                _mark_as_made_up(written)
            count = len(operator._schema.returns)
            return tuple(written) if count > 1 else written[0] if count else None

        needs_values = operator is not aten.index.Tensor and not READ_VALUES.isdisjoint(operator.tags)
        has_values = not any(map(is_hollow, inputs))
        outline = None if written or (needs_values and has_values) else outline_of(operator, args, kwargs)
        if outline is None:
            return _compute(operator, args, kwargs, inputs)
        if operator not in NEVER_COMPUTED and self._may_compute(inputs, tensors_among([outline.result]), outline.flops):
            return _compute(operator, args, kwargs, inputs)
        return _make_up(outline, operator)

    def _positions_in(self, index: Tensor | None) -> Sequence[Tensor | None]:
        """Turn a boolean mask into indices, so that the shape of `x[mask]` needs no values of `x`."""
        if index is None or index.dtype != torch.bool or not index.dim():
            return [index]
        self.note_reading([index])
        return [index] if is_hollow(index) else index.nonzero(as_tuple=True)

    def _may_compute(self, inputs: list[Tensor], outputs: list[Tensor], flops: int) -> bool:
        if any(map(is_hollow, inputs)):
            return False
        values = max((tensor.numel() for tensor in (*inputs, *outputs)), default=0)
        if values <= SMALL_VALUES and flops <= SMALL_FLOPS:
            return True
        is_backward = torch._C._current_graph_task_id() >= 0
        if is_backward or values > MAX_COMPUTED_VALUES or any(map(is_made_up, inputs)):
            return False
        speed = FLOPS_PER_SECOND.get(inputs[0].dtype, SLOW_FLOPS_PER_SECOND) if flops else 1
        seconds = values / VALUES_PER_SECOND + flops / speed
        if seconds > self.budget_seconds:
            return False
        self.budget_seconds -= seconds
        return True


def is_made_up(tensor: Tensor) -> bool:
    return any(hasattr(storage, "is_made_up") for storage in storages_of(tensor))


def is_hollow(tensor: Tensor) -> bool:
    return any(hasattr(storage, "is_hollow") for storage in storages_of(tensor))


def keep_unchanged(weight: Tensor) -> None:
    for storage in storages_of(weight):
        storage.is_weight = True


def tensors_among(values: Sequence[Any]) -> list[Tensor]:
    """An operator's arguments and results are tensors, lists of them, and plain values."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += tensors_among(value)
    return tensors


def _compute(operator: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
    result = CPU_FORMULAS.get(operator, operator)(*args, **kwargs)
    if any(map(is_made_up, inputs)):
        _mark_as_made_up(tensors_among([result, _written_arguments(operator, args, kwargs)]))
    return result


def _mark_as_made_up(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        for storage in storages_of(tensor):
            storage.is_made_up = True


def _make_up(outline: Outline, operator: Any) -> Any:
    def make(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(make, value))
        if not isinstance(value, Tensor):
            return value
        if value.numel() > SMALL_VALUES:
            tensor = hollow_like(value)
            tensor.untyped_storage().is_hollow = True  # type: ignore[attr-defined]
        else:
            tensor = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype)
            if value.is_floating_point():
                tensor.copy_(_positive_numbers()[: value.numel()].view(value.shape))
            else:  # 0 is a valid index. `x.isfinite().all()` holds, and `x.isnan().any()` does not.
                tensor.fill_(operator.overloadpacket is aten.all)
        _mark_as_made_up([tensor])
        return tensor

    return make(outline.result)


@cache
def _positive_numbers() -> Tensor:
    """They suit a logarithm, a division and a probability alike."""
    return 0.1 + 0.8 * torch.rand(SMALL_VALUES, generator=torch.Generator().manual_seed(0))


def _draws_from_global_generator(arguments: dict[str, Any]) -> bool:
    return not arguments.get("generator") and arguments.get("dropout_p") != 0


def _written_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    if not operator._schema.is_mutable:
        return []
    named = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs
    return [named.get(argument.name) for argument in operator._schema.arguments if argument.is_write]


@cache
def _returns_nothing_new(operator: Any) -> bool:
    return all(result.alias_info for result in operator._schema.returns)


@cache
def _touches_no_values(operator: Any) -> bool:
    if not hasattr(operator, "_schema") or operator.namespace == "profiler":
        return True
    is_view = operator.is_view and not _is_made_of_others(operator)
    return is_view or torch.Tag.inplace_view in operator.tags or operator in ONLY_RELABEL


@cache
def _is_made_of_others(operator: Any) -> bool:
    has_kernel = operator.has_kernel_for_dispatch_key
    keys = torch._C.DispatchKey
    return has_kernel(keys.CompositeImplicitAutograd) and not has_kernel(keys.CPU)
