"""`predict` for classifiers: a table with each input's class and the scores of all classes."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from anyrank.data.files.class_files import find_masks
from anyrank.data.formats.arrays import Stored, decode_stack, is_stack
from anyrank.data.formats.images import ValueRanges, fit, misfit, read_planes
from anyrank.trainers import UsageError, warn

from .inputs import find_images
from .request import PredictRequest
from .tables import write_csv
from .trained import Trained

StackedImage = tuple[str, int]  # The file of a stack of images, and a row in it.


def classify_images(
    trained: Trained[Any], request: PredictRequest, score: Callable[[Tensor], Tensor] | None = None
) -> str:
    """A `predict` for any network from images in [0, 1] to logits. It also takes stacks, as IDX or .npy files.

    `score(images)` may replace the softmax of the network's output.
    """
    channels, height, width = trained.facts["shape"]
    stacks = {}
    names: dict[Any, object] = {}
    for text in request.inputs:
        if is_stack(Path(text).expanduser(), trained.facts["shape"]):
            stacks[text] = _read_stack(text, channels, trained.value_ranges)
            names |= {(text, row): f"{text}[{row}]" for row in range(len(stacks[text]))}
    other_inputs = [text for text in request.inputs if text not in stacks]
    if other_inputs:
        files = find_images(other_inputs, request, channels)
        masks = find_masks(list(files))
        names |= {file: name for file, name in files.items() if file not in masks}
        if masks:
            warn(f"{len(masks)} file(s) are the masks of images, and were passed over, such as {min(masks)}.")

    def read(image: Path | StackedImage) -> np.ndarray:
        if isinstance(image, Path):
            return read_planes(image, trained.value_ranges)
        stack, row = image
        return stacks[stack][row]

    def probabilities(images: Sequence[Path | StackedImage]) -> Tensor:
        pixels = np.stack([fit(read(image), (height, width), channels) for image in images])
        inputs = trained.as_input(pixels / np.float32(255))
        return score(inputs) if score else trained.model(inputs).softmax(1)

    return write_class_scores(trained, request, names, probabilities)


def write_class_scores(
    trained: Trained[Any], request: PredictRequest, names: Mapping[Any, object], score: Callable[[Any], Tensor]
) -> str:
    """Write predictions.csv. `score` takes a few of the keys of `names`, and returns a row of scores for each."""
    file = request.out / "predictions.csv"
    request.require_new([file])
    classes = trained.facts["classes"]
    rows = []
    for name, scores in zip(names.values(), trained.run_in_batches(score, list(names)), strict=True):
        rows.append((str(name), classes[np.argmax(scores)], max(scores), *scores))
    write_csv(file, ["file", "class", "score", *(f"score_{name}" for name in classes)], rows)
    return f"Wrote {len(rows)} prediction(s) to {file}"


def _read_stack(name: str, channels: int, value_ranges: ValueRanges) -> np.ndarray:
    try:
        stack = decode_stack(Stored(Path(name).expanduser()), value_ranges[0] if value_ranges else None)
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {name}: {error}.") from None
    problem = misfit(stack.shape[1], channels)
    if problem:
        raise UsageError(f"Cannot use {name}: {problem}.")
    return stack
