"""Self-supervised learning on two views of 3D volumes, with a linear probe beside its two baselines."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anyrank.data import DataError, load_volumes, random_view, view_noise
from anyrank.data.formats.scans import TRAILER, Scan, decode_scan, find_scans
from anyrank.data.volumes import VolumeParts, name_subjects, unlisted_remarks
from anyrank.inference.exporting import export_onnx
from anyrank.inference.inputs import find_inputs
from anyrank.inference.request import PredictRequest
from anyrank.inference.tables import write_csv
from anyrank.inference.trained import Trained
from anyrank.models import TwinNet, barlow_terms, cross_correlation, linear_probe, spread, y_aware_loss
from anyrank.trainers import CoupledLoss, Probe, Recipe, Terms, UsageError, rand, warn

from .common import Batch, Facts, StateDict, as_rgb, data_fields, reader_kwargs
from .model import ZooModel
from .options import BarlowOptions

COLLAPSED_SPREAD = 1e-3
COLLAPSED_RANK = 1.2
STEPS_BEFORE_COLLAPSE_WARNING = 50


def load_data(options: BarlowOptions, _facts: Facts) -> VolumeParts:
    return load_volumes(
        options.data,
        size=options.size,
        targets=options.target,
        pattern=options.pattern,
        itk=options.itk,
        **reader_kwargs(options),
    )


def network(options: BarlowOptions, facts: Facts) -> TwinNet:
    return TwinNet(facts["shape"][0], width=options.width, projection=options.projection)


def recipe(options: BarlowOptions, data: VolumeParts) -> Recipe:
    if options.loss == "y-aware" and (not data.targets or len(data.targets[0].classes) > 2):
        raise UsageError("--loss y-aware needs a quantity, such as age, as the first --target.")
    model = network(options, data.facts)

    def two_views(volumes: Tensor, keys: Tensor) -> list[Tensor]:
        views = []
        for stream in (0, 1):
            noise = rand(keys, view_noise(volumes.shape[1:]), stream=stream)
            views.append(random_view(volumes, noise, options.transforms, strength=options.strength))
        return views

    def embed(model: TwinNet, batch: Batch, keys: Tensor) -> tuple[Tensor, ...]:
        """This makes the views too, because validation needs them and does not run `augment`."""
        volumes, targets = batch
        first_view, second_view = two_views(volumes, keys)
        return model.project(first_view), model.project(second_view), targets

    def combine(_model: TwinNet, embeddings: tuple[Tensor, ...]) -> Terms:
        first, second, targets = embeddings
        invariance, redundancy = barlow_terms(first, second)
        if options.loss == "barlow":
            loss = invariance + options.redundancy * redundancy
        else:
            # All brains share most of their projection. Left in, it makes every cosine 1, and training stalls there.
            center = (first + second).mean(0) / 2
            loss = y_aware_loss(first - center, second - center, targets[:, 0], options.sigma, options.temperature)
        share, rank = spread(first)
        return {"loss": loss, "invariance": invariance, "redundancy": redundancy, "spread": share, "rank": rank}

    def draw(model: TwinNet, batch: Batch) -> Terms:
        volumes, _ = batch
        views = two_views(volumes, keys=torch.arange(len(volumes), device=volumes.device))
        side_by_side = torch.stack(views, dim=1).flatten(0, 1)
        correlation = cross_correlation(*map(model.project, views))
        return {
            "Two views of each volume": _middle_slice(side_by_side),
            "Their correlation": correlation[None, None] / 2 + 0.5,
        }

    return Recipe(
        model=model,
        loss=CoupledLoss(embed=embed, combine=combine),
        probe=probe_beside_baselines(model, data.facts["targets"], options.probe_every) if data.targets else None,
        diagnose=partial(warn_of_collapse, lowest_rank=COLLAPSED_RANK if options.loss == "barlow" else 0),
        pictures=draw,
        monitor="loss" if options.patience else None,  # The probe's subjects should not also choose the weights.
        **data_fields(data),
    )


def probe_beside_baselines(model: TwinNet, targets: Mapping[str, list[str]], every: int) -> Probe:
    """`targets` has the classes of each column to predict. A quantity has none."""
    untrained = copy.deepcopy(model.encoder)  # It follows from the seed, so a resumed run has the same one.

    def embed(model: TwinNet, batch: Batch) -> Terms:
        volumes, values = batch
        untrained.to(volumes.device, volumes.dtype)
        return {"trained": model(volumes), "untrained": untrained(volumes), "targets": values}

    def score(train: Terms, held_out: Terms) -> Terms:
        scores = {}
        for column, (name, classes) in enumerate(targets.items()):
            train_rows = train["targets"][:, column].isfinite()
            test_rows = held_out["targets"][:, column].isfinite()
            y_train = train["targets"][train_rows, column]
            y_test = held_out["targets"][test_rows, column]
            if len(y_train) < 2 or len(y_test) == 0:
                continue

            predictions = {}
            for encoder, suffix in (("trained", ""), ("untrained", "_untrained")):
                x_train = train[encoder][train_rows]
                x_test = held_out[encoder][test_rows]
                predictions[suffix] = linear_probe(x_train, y_train, x_test, len(classes))
            predictions["_constant"] = y_train.mode().values if classes else y_train.median()

            for suffix, predicted in predictions.items():
                if classes:
                    scores[f"{name}_accuracy{suffix}"] = (predicted == y_test).double().mean()
                else:
                    scores[f"{name}_mae{suffix}"] = (predicted - y_test).abs().mean()
        return scores

    return Probe(embed=embed, score=score, every=every)


def warn_of_collapse(row: Mapping[str, Any], lowest_rank: float = COLLAPSED_RANK) -> str | None:
    """For y-aware, a line is no collapse: that loss asks for embeddings in the order of one quantity."""
    has_collapsed = row.get("train/spread", 1) < COLLAPSED_SPREAD or row.get("train/rank", 2) < lowest_rank
    if has_collapsed and row["step"] >= STEPS_BEFORE_COLLAPSE_WARNING:
        return (
            "The embeddings have collapsed to a point or a line (see train/spread and train/rank), so the encoder "
            "learns little. Lower --lr or --strength, or raise --projection or --redundancy."
        )
    return None


def _middle_slice(volumes: Tensor) -> Tensor:
    """Return the middle axial slice of standardized volumes (..., x, y, z), upright and roughly in [0, 1]."""
    middle = volumes[..., volumes.shape[-1] // 2]
    return middle.rot90(1, (-2, -1)) / 4 + 0.4


def preview(dataset: Any, index: int) -> Tensor:
    volume, _ = dataset[index]
    return as_rgb(_middle_slice(volume))


def predict(trained: Trained[BarlowOptions], request: PredictRequest) -> str:
    """Write embeddings.csv, with the encoder's features for each scan."""
    size = trained.options.size
    names, subjects = _find_scans(trained.options, request)
    file = request.out / "embeddings.csv"
    request.require_new([file])

    scans = sorted(subjects, key=lambda scan: (names[scan.file], scan.row))
    decoded, readable = request.bad_files.decode(scans, decode_scan, size=size)
    request.report_bad_files(len(readable))

    def encode(rows: Sequence[int]) -> Tensor:
        voxels = decoded.stacked()[list(rows), : -len(TRAILER)]
        return trained.model(trained.as_input(voxels.reshape(-1, 1, *size)))

    embeddings = trained.run_in_batches(encode, range(len(readable)))
    rows = []
    for index, embedding in zip(readable, embeddings, strict=True):
        scan = scans[index]
        rows.append((subjects[scan], str(scan._replace(file=names[scan.file])), *embedding))
    write_csv(file, ["subject", "file", *(f"e{number}" for number in range(len(embeddings[0])))], rows)
    return f"Wrote {len(rows)} embedding(s) to {file}"


def _find_scans(options: BarlowOptions, request: PredictRequest) -> tuple[dict[Path, Path], dict[Scan, str]]:
    """Return the name of each input file, and the subject of each scan in them."""
    subjects: dict[Scan, str] = {}

    def list_scans(root: Path) -> list[Path]:
        scans = find_scans(root, options.pattern, itk=options.itk)
        subjects.update(zip(scans, _name_subjects(scans, root, options, request), strict=True))
        return [scan.file for scan in scans]

    names = find_inputs(request.inputs, list_scans)
    for file in names.keys() - {scan.file for scan in subjects}:  # These were given one by one, not in a folder.
        list_scans(file)
    return names, subjects


def _name_subjects(scans: list[Scan], root: Path, options: BarlowOptions, request: PredictRequest) -> list[str]:
    """A table that was named for these scans must fit them. The table of the run's training data need not."""
    if not options.table:
        return name_subjects(scans, root, options.group)
    try:
        subjects = name_subjects(scans, root, options.group, options.table)
    except DataError:
        if "table" in request.given_flags:
            raise
        warn(f"The run's table {options.table} does not fit the scans in {root}, so it does not name their subjects.")
        return name_subjects(scans, root, options.group)
    for remark in unlisted_remarks(scans, root, options.table):
        warn(remark)
    return subjects


def options_from_weights(weights: StateDict) -> dict[str, Any]:
    return {"width": len(weights["encoder.0.0.weight"]), "projection": len(weights["projector.3.weight"])}


def facts_from_weights(options: BarlowOptions, _weights: StateDict) -> Facts:
    return {"shape": [1, *options.size]}


MODEL = ZooModel(
    options=BarlowOptions,
    load_data=load_data,
    network=network,
    recipe=recipe,
    predict=predict,
    export=partial(export_onnx, output_name="embeddings"),
    preview=preview,
    options_from_weights=options_from_weights,
    facts_from_weights=facts_from_weights,
)
