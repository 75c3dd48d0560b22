"""`anyrank export`: a file that works without anyrank."""

from itertools import islice
from pathlib import Path

import torch

from anyrank.custom.exporting import export_predict
from anyrank.inference.exporting import Exported, require_onnx
from anyrank.job import evaluation_job
from anyrank.predicting import require_predict
from anyrank.recipes import build_recipe
from anyrank.trainers import Options, UsageError
from anyrank.trainers.checkpoint.run_folder import write_file
from anyrank.trainers.checkpoint.weights import read_weights
from anyrank.zoo import ZOO

from .loading import choose_split, load_trained

EXAMPLE_BATCHES = 8
EXAMPLE_BATCH_SIZE = 5


def export_model(options: Options, *, overwrite: bool, file_format: str | None = None) -> str:
    """Write the file, and return what to tell the user. Without a `file_format`, the suffix of --out may choose one."""
    zoo_model = ZOO[options.model].load() if options.model in ZOO else None
    other_exports = zoo_model.other_exports if zoo_model else {}
    usual_format = zoo_model.export_format if zoo_model else "onnx"
    if file_format not in (None, usual_format, *other_exports):
        formats = " or ".join([usual_format, *other_exports])
        raise UsageError(f"{options.title} cannot be exported as {file_format}. Choose --format {formats}.")
    if file_format is None and options.out:
        file_format = options.out.suffix.lower().removeprefix(".")

    default_name = zoo_model.export_file_name if zoo_model else "model.onnx"
    if file_format in other_exports:
        default_name = f"model.{file_format}"
    file = _output_file(options, default_name)
    if file.exists() and not overwrite:
        raise UsageError(f"{file} exists. Choose another --out, or pass --overwrite.")

    if zoo_model:
        trained = load_trained(options)
        trained.model.float()
        export = other_exports.get(file_format or "", zoo_model.export)
        exported = export(trained)
    else:
        exported = _export_custom(options)
    write_file(file, exported.contents)
    return f"Wrote {file}\n{exported.usage}"


def _export_custom(options: Options) -> Exported:
    """The recipe's own data gives the examples with which `predict` is traced and checked."""
    require_onnx()
    changes = {"precision": "fp32", "batch_size": EXAMPLE_BATCH_SIZE, "accumulate": 1, "workers": 0}
    options = options.model_copy(update=changes | {"shards": None, "calibrate": False, "rehearse": False})
    weights = read_weights(options.init or "")
    with evaluation_job(build_recipe, options, weights, same_data=False) as (evaluator, _):
        recipe = evaluator.recipe
        predict = require_predict(recipe)
        batches = evaluator.loaders.get(getattr(recipe, choose_split(recipe, None))).batches()
        examples = [batch[0].to(torch.device("cpu")) for batch in islice(batches, EXAMPLE_BATCHES)]
    return export_predict(recipe.model.cpu().float(), predict, examples, recipe.facts)


def _output_file(options: Options, default_name: str) -> Path:
    if options.out:
        return options.out / default_name if options.out.is_dir() else options.out
    source = Path(options.init or "")
    if source.is_dir():
        return source / default_name
    return source.with_name(f"{source.stem}-{default_name}")
