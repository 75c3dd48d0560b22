"""`export` as ONNX. The file is compared with torch before it is written."""

import json
import logging
import warnings
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anyrank.trainers import RunError, UsageError

from .trained import Trained

TOLERANCE = 1e-4  # Relative to the largest output.


class Exported(NamedTuple):
    contents: bytes
    usage: str  # What to tell the user about the file.


def export_onnx(trained: Trained[Any], output_name: str = "logits") -> Exported:
    """An `export` for any network that takes one tensor, of any batch size."""
    for package in ("onnx", "onnxscript", "onnxruntime"):
        if not find_spec(package):
            raise UsageError(f"Exporting needs {package}: pip install 'anyrank[export]'.")

    model = _SingleOutput(trained.model).eval()
    shape = trained.facts["shape"]
    samples = torch.rand(3, *shape, generator=torch.Generator().manual_seed(0))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(
            model,
            (samples[:2],),
            input_names=["inputs"],
            output_names=[output_name],
            dynamic_shapes=[{0: "batch"}],
            dynamo=True,
            verbose=False,
        )
    metadata = trained.options.network_options() | trained.facts
    program.model.metadata_props.update({name: json.dumps(value) for name, value in metadata.items()})
    contents = program.model_proto.SerializeToString()

    gap = max(_compare_with_torch(contents, model, batch) for batch in (samples, samples[:1]))
    sides = ", ".join(map(str, shape))
    return Exported(
        contents, f"inputs (batch, {sides}) to {output_name}. onnxruntime agrees with torch within {gap:.0e}."
    )


@torch.no_grad()
def _compare_with_torch(onnx_file: bytes, model: nn.Module, batch: Tensor) -> float:
    """Return the gap between onnxruntime's outputs and torch's, or raise if it is too large."""
    import onnxruntime

    session = onnxruntime.InferenceSession(onnx_file, providers=["CPUExecutionProvider"])
    actual = torch.from_numpy(session.run(None, {"inputs": batch.numpy()})[0])
    expected = model(batch)
    gap = float((actual - expected).abs().max() / expected.abs().max().clamp(min=1))
    if not gap <= TOLERANCE:  # This also catches NaN.
        raise RunError(f"onnxruntime's outputs differ from torch's by {gap:.1e}, so nothing was written.")
    return gap


class _SingleOutput(nn.Module):
    """Of a network that returns several named outputs, only the logits are exported."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.model(inputs)
        return getattr(outputs, "logits", outputs)
