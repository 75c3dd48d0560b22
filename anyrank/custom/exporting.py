"""A recipe's `predict` as ONNX. The file's inputs are those tensors of a batch that `predict` uses."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from anyrank.inference.exporting import Case, Exported, compare_with_torch, to_onnx
from anyrank.trainers import RunError, UsageError
from anyrank.trainers.batching.batch import MicroBatch
from anyrank.trainers.batching.nested import map_tensors, tensors_in
from anyrank.trainers.recipe import RecipeFunction

from .predictions import checked_rows, named_columns


@torch.no_grad()
def export_predict(
    model: nn.Module, predict: RecipeFunction, examples: Sequence[MicroBatch], facts: Mapping[str, Any]
) -> Exported:
    """The first of the `examples` is traced. All of them are then compared between torch and onnxruntime."""
    model.eval()
    first = examples[0]
    batch_size = len(first.keys)
    if batch_size == 1:
        raise UsageError("Exporting needs two samples to trace a batch of any size, and the data has only one.")
    used, output_names = _inspect(model, predict, first)
    module = _PredictModule(model, predict, first, used).eval()

    cases: list[Case] = []
    for example in examples:
        tensors = _named_tensors(example)
        inputs = {name: tensors[name] for name in used}
        cases.append((inputs, list(named_columns(predict(model, example.data, keys=example.keys)).values())))
    traced_inputs, _ = cases[0]
    axes = {name: _dynamic_axes(name, [case[name] for case, _ in cases], batch_size) for name in used}
    if all(axes[name].get(0) == "batch" for name in used):
        single = {name: tensor[:1] for name, tensor in traced_inputs.items()}
        cases.append((single, module(*single.values())))

    try:
        contents = to_onnx(module, traced_inputs, output_names, (tuple(axes.values()),), facts)
        gap = compare_with_torch(contents, cases)
    except RunError as error:
        raise RunError(f"{error} Does `predict` draw random numbers, or use what is not a tensor?") from None
    except Exception as error:  # torch and onnxruntime raise many types of error.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise RunError(
            f"`predict` cannot be exported as ONNX, so nothing was written: {cause}\n"
            "It must work on any batch size, and must not branch on a tensor's values, draw noise or use NumPy."
        ) from None
    return Exported(contents, f"{_describe(contents)}. onnxruntime agrees with torch within {gap:.0e}.")


class _PredictModule(nn.Module):
    """Puts its inputs in their places in an example batch, and calls `predict` with that."""

    def __init__(self, model: nn.Module, predict: RecipeFunction, example: MicroBatch, names: Sequence[str]) -> None:
        super().__init__()
        self.model = model
        all_names = list(_named_tensors(example))

        # This is a closure, since torch would take an attribute's tensors for the module's own.
        def call(inputs: Sequence[Tensor]) -> Any:
            given = dict(zip(names, inputs, strict=True))
            remaining_names = iter(all_names)
            data, keys = map_tensors(lambda old: given.get(next(remaining_names), old), (example.data, example.keys))
            return predict(model, data, keys=keys)

        self.call = call

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(named_columns(self.call(inputs)).values())


class _RecordArguments(TorchFunctionMode):
    """Notes the id of each tensor that is given to one of torch's functions."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ids.update(map(id, tensors_in((args, kwargs))))
        return function(*args, **(kwargs or {}))


def _inspect(model: nn.Module, predict: RecipeFunction, example: MicroBatch) -> tuple[list[str], list[str]]:
    """Run `predict` once. Return the names of the tensors that it uses, and names for those that it returns."""
    example = example._replace(data=map_tensors(Tensor.clone, example.data))  # A batch may hold one tensor twice.
    tensors = _named_tensors(example)
    with _RecordArguments() as recorded:
        result = predict(model, example.data, keys=example.keys)
    checked_rows(result, len(example.keys))

    outputs = named_columns(result)
    for name, output in outputs.items():
        if not isinstance(output, Tensor):
            raise UsageError(
                f"ONNX holds only tensors, but `predict` gives {name!r} as a {type(output).__name__}. "
                "Export a `predict` that returns tensors."
            )
    used_ids = recorded.ids | set(map(id, outputs.values()))
    used = [name for name, tensor in tensors.items() if id(tensor) in used_ids]
    if not used:
        raise UsageError("`predict` uses none of the batch's tensors, so an ONNX file would have no inputs.")
    return used, [f"{name}_output" if name in used else name for name in outputs]


def _named_tensors(example: MicroBatch) -> dict[str, Tensor]:
    """Return the batch's tensors and then the keys, in the order in which `map_tensors` visits them."""
    names = _tensor_names(example.data, "")
    names.append("sample_keys" if "keys" in names else "keys")
    return dict(zip(names, tensors_in((example.data, example.keys)), strict=True))


def _tensor_names(data: Any, name: str) -> list[str]:
    if isinstance(data, Tensor):
        return [name or "inputs"]
    if isinstance(data, Mapping):
        parts = {f"{name}.{key}" if name else str(key): value for key, value in data.items()}
    else:
        items = data if isinstance(data, list | tuple) else tensors_in(data)
        parts = {f"{name or 'input'}_{position}": value for position, value in enumerate(items)}
    return [each for part_name, part in parts.items() for each in _tensor_names(part, part_name)]


def _dynamic_axes(name: str, tensors: Sequence[Tensor], batch_size: int) -> dict[int, str]:
    """Name the batch axis, and each axis whose size differs between the examples, such as a padded length."""
    axes = {}
    for axis, size in enumerate(tensors[0].shape):
        if axis == 0 and size == batch_size:
            axes[axis] = "batch"
        elif any(tensor.shape[axis] != size for tensor in tensors):
            axes[axis] = f"{name}_axis_{axis}".replace(".", "_")
    return axes


def _describe(contents: bytes) -> str:
    import onnx

    graph = onnx.load_from_string(contents).graph
    inputs = []
    for value in graph.input:
        sides = [axis.dim_param or str(axis.dim_value) for axis in value.type.tensor_type.shape.dim]
        inputs.append(f"{value.name} ({', '.join(sides)})")
    return f"{', '.join(inputs)} to {', '.join(value.name for value in graph.output)}"
