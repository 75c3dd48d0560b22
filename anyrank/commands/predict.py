"""`anyrank predict`: inference on files that have no labels."""

from collections.abc import Collection, Sequence

import torch

from anyrank.data.files.bad_files import BadFiles
from anyrank.inference.request import PredictRequest
from anyrank.trainers import Options, UsageError
from anyrank.trainers.distributed.context import uses_gpu
from anyrank.zoo import ZOO

from .loading import load_trained
from .predict_custom import write_custom_predictions


def write_predictions(
    options: Options,
    *,
    inputs: Sequence[str],
    part: str | None,
    overwrite: bool,
    overlays: bool,
    postprocess: int,
    given_flags: Collection[str],
) -> str | None:
    """Write the results into `options.out`. On the main rank, return a line that says what was written."""
    if options.out is None:
        raise UsageError("Say where the results should go, with --out FOLDER.")
    request = PredictRequest(
        inputs, options.out, BadFiles(options.skip_bad), overwrite, overlays, postprocess, given_flags
    )
    if options.model not in ZOO:
        return write_custom_predictions(options, request, part)

    if part or not inputs:
        raise UsageError(f"{options.model} predicts from files, so name an INPUT. --part is for your own recipes.")
    zoo_model = ZOO[options.model].load()
    if zoo_model.predict is None:
        raise UsageError(f"{options.model} has no `predict`. Use anyrank.load(RUN).model.")
    if (overlays or postprocess) and not zoo_model.predicts_masks:
        raise UsageError(f"--overlays and --postprocess are for masks, which {options.model} does not predict.")

    trained = load_trained(options)
    if uses_gpu():
        trained.model.cuda()
    with torch.no_grad():
        return zoo_model.predict(trained, request)
