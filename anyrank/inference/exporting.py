"""`export` as ONNX. The file is compared with torch before it is written."""

import io
import json
import logging
import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anyrank.trainers import RunError, UsageError

from .trained import Trained

TOLERANCE = 1e-4  # Relative to the largest output.

Case = tuple[Mapping[str, Tensor], Sequence[Tensor]]  # Inputs by name, and torch's outputs for them.


class Exported(NamedTuple):
    contents: bytes
    usage: str  # What to tell the user about the file.


def require_onnx() -> None:
    for package in ("onnx", "onnxscript", "onnxruntime"):
        if not find_spec(package):
            raise UsageError(f"Exporting needs {package}: pip install 'anyrank[export]'.")


def export_onnx(trained: Trained[Any], output_name: str = "logits") -> Exported:
    """An `export` for any network that takes one tensor, of any batch size."""
    require_onnx()
    model = _SingleOutput(trained.model).eval()
    shape = trained.facts["shape"]
    samples = torch.rand(3, *shape, generator=torch.Generator().manual_seed(0))
    metadata = trained.options.network_options() | trained.facts
    contents = to_onnx(model, {"inputs": samples[:2]}, [output_name], [{0: "batch"}], metadata)

    with torch.no_grad():
        cases = [({"inputs": batch}, [model(batch)]) for batch in (samples, samples[:1])]
    gap = compare_with_torch(contents, cases)
    sides = ", ".join(map(str, shape))
    return Exported(
        contents, f"inputs (batch, {sides}) to {output_name}. onnxruntime agrees with torch within {gap:.0e}."
    )


def to_onnx(
    model: nn.Module,
    inputs: Mapping[str, Tensor],
    output_names: Sequence[str],
    dynamic_shapes: Any,
    metadata: Mapping[str, Any],
) -> bytes:
    """Trace `model` on the `inputs`. Those that no output depends on are left out of the file."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    # When tracing fails, torch prints the whole graph so far, which would bury the cause.
    with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
        program: Any = torch.onnx.export(
            model,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=output_names,
            dynamic_shapes=dynamic_shapes,
            dynamo=True,
            verbose=False,
        )
    graph = program.model.graph
    for value in list(graph.inputs):
        if not value.uses() and not value.is_graph_output():
            graph.inputs.remove(value)
    _remove_traces_of_source(program.model)
    program.model.metadata_props.update({name: json.dumps(value) for name, value in metadata.items()})
    return program.model_proto.SerializeToString()


def _remove_traces_of_source(model: Any) -> None:
    """torch notes on each node the paths and the lines of source that made it."""
    for graph in (*model.graphs(), *model.functions.values()):
        graph.metadata_props.clear()
        for node in graph:
            node.metadata_props.clear()
            node.doc_string = None
        initializers = getattr(graph, "initializers", {}).values()
        for value in (*graph.inputs, *initializers, *(value for node in graph for value in node.outputs)):
            value.metadata_props.clear()


def compare_with_torch(onnx_file: bytes, cases: Sequence[Case]) -> float:
    """Return the largest gap between onnxruntime's outputs and torch's, or raise if it is too large."""
    import onnxruntime

    session = onnxruntime.InferenceSession(onnx_file, providers=["CPUExecutionProvider"])
    largest = 0.0
    for inputs, expected_outputs in cases:
        outputs = session.run(None, {each.name: inputs[each.name].numpy() for each in session.get_inputs()})
        for output, expected in zip(outputs, expected_outputs, strict=True):
            gap = _gap(torch.from_numpy(output), expected)
            if not gap <= TOLERANCE:  # This also catches NaN.
                raise RunError(f"onnxruntime's outputs differ from torch's by {gap:.1e}, so nothing was written.")
            largest = max(largest, gap)
    return largest


def _gap(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        return math.inf
    differs = actual != expected  # Equal infinities, such as those of masked logits, are no gap.
    if not differs.any():
        return 0.0
    size = expected.double().nan_to_num(posinf=0, neginf=0).abs().max().clamp(min=1)
    gaps = (actual.double() - expected.double())[differs].abs()
    return float(gaps.max() / size if expected.is_floating_point() else gaps.max())


class _SingleOutput(nn.Module):
    """Of a network that returns several named outputs, only the logits are exported."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.model(inputs)
        return getattr(outputs, "logits", outputs)
