"""`anyrank predict`: masks, classes or embeddings for files that have no labels."""

from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from accelerate.utils import parse_flag_from_env
from torch import Tensor
from tqdm import tqdm

from anyrank.data.events import decode_recording, padded, survey_recordings
from anyrank.data.files.bad_files import BadFiles
from anyrank.data.files.folders import files_under
from anyrank.data.files.pairing import is_mask
from anyrank.data.formats.arrays import Stored, decode_stack, is_stack
from anyrank.data.formats.event_files import is_recording
from anyrank.data.formats.images import fit, is_image, measure_image, misfit, place, read_planes, stem_of
from anyrank.data.formats.masks import paint_mask
from anyrank.data.formats.scans import TRAILER, decode_scan, find_scans
from anyrank.data.volumes import name_subjects
from anyrank.models import predicted_classes
from anyrank.trainers import Options, UsageError, warn

from .inputs import find_inputs
from .masks import overlay, save_png, tidy
from .tables import write_csv
from .trained import Trained, open_trained


def predict(options: Options, asked: Namespace) -> str:
    """Returns a line that says what was written."""
    if options.out is None:
        raise UsageError("Say where the results should go, with --out FOLDER.")
    if options.model != "uvae" and (asked.overlays or asked.postprocess):
        raise UsageError("--overlays and --postprocess are for a uvae's masks.")
    trained = open_trained(options, "predict")
    if torch.cuda.is_available() and not parse_flag_from_env("ACCELERATE_USE_CPU"):
        trained.model.cuda()
    with torch.no_grad():
        return PREDICTORS[options.model](trained, asked, BadFiles(options.skip_bad))


def segment(trained: Trained, asked: Namespace, bad_files: BadFiles) -> str:
    model, options, facts = trained
    names = _images(asked.inputs, facts, bad_files, _is_no_result)
    stems = {file: name.with_name(stem_of(name)) for file, name in names.items()}
    counts = Counter(stems.values())  # a.png and a.jpg keep their suffixes
    stems = {file: options.out / (stem if counts[stem] == 1 else names[file]) for file, stem in stems.items()}
    kinds = ["mask", "overlay"][: 1 + asked.overlays]
    _require_free([Path(f"{stem}_{kind}.png") for stem in stems.values() for kind in kinds], asked)

    for file, stem in tqdm(stems.items(), leave=False, delay=2, disable=None, unit="image"):
        planes = read_planes(file)
        fitted = fit(planes, options.size, facts["shape"][0], options.equalize, options.margin)
        logits = model(_given(trained, fitted[None] / np.float32(255))).logits
        rows, columns = place(planes.shape[1:], options.size, options.margin)
        logits = F.interpolate(logits[..., rows, columns], planes.shape[1:], mode="bilinear", antialias=True)
        labels = predicted_classes(logits)[0].byte().cpu().numpy()
        labels = tidy(labels, asked.postprocess) if asked.postprocess else labels
        save_png(paint_mask(labels, facts["classes"]), Path(f"{stem}_mask.png"))
        if asked.overlays:
            save_png(overlay(planes, labels), Path(f"{stem}_overlay.png"))
    return f"Wrote {len(stems)} mask(s){' and overlay(s)' * asked.overlays} to {options.out}"


def classify_images(trained: Trained, asked: Namespace, bad_files: BadFiles) -> str:
    channels, *size = shape = trained.facts["shape"]
    stacks = {name: _read_stack(name, channels) for name in asked.inputs if is_stack(Path(name).expanduser(), shape)}
    names: dict[Any, Any] = {(name, row): f"{name}[{row}]" for name in stacks for row in range(len(stacks[name]))}
    if others := [name for name in asked.inputs if name not in stacks]:
        names |= _images(others, trained.facts, bad_files)

    def scores(images: Sequence[Path | tuple[str, int]]) -> Tensor:
        planes = (read_planes(each) if isinstance(each, Path) else stacks[each[0]][each[1]] for each in images)
        pixels = np.stack([fit(each, tuple(size), channels) for each in planes])
        return trained.model(_given(trained, pixels / np.float32(255))).softmax(1)

    return _write_classes(trained, asked, names, scores)


def classify_recordings(trained: Trained, asked: Namespace, bad_files: BadFiles) -> str:
    steps, size = trained.options.time_steps, trained.facts["shape"][2:]
    sensor = trained.options.sensor or tuple(trained.facts["sensor"])
    names = find_inputs(asked.inputs, lambda root: files_under(root, is_recording))
    survey_recordings(list(names), sensor, bad_files)

    def scores(files: Sequence[Path]) -> Tensor:
        lists = [decode_recording(file, steps=steps, sensor=sensor, size=size).reshape(5, -1) for file in files]
        return trained.model(_given(trained, padded(lists)), steps).mean(0)

    return _write_classes(trained, asked, _usable(names, bad_files), scores)


def embed(trained: Trained, asked: Namespace, bad_files: BadFiles) -> str:
    options, subjects = trained.options, dict[Any, str]()

    def under(root: Path) -> list[Path]:
        found = find_scans(root, options.pattern)
        subjects.update(zip(found, name_subjects(found, root, options.group, options.table), strict=True))
        return [scan.file for scan in found]

    names = find_inputs(asked.inputs, under)
    for file in names.keys() - {scan.file for scan in subjects}:
        under(file)
    _require_free([table := options.out / "embeddings.csv"], asked)
    listed = sorted(subjects, key=lambda scan: (names[scan.file], scan.row))
    voxels, kept = bad_files.decode(listed, decode_scan, size=options.size)
    _settle(bad_files, len(kept))

    def features(rows: Sequence[int]) -> Tensor:
        stack = voxels.stacked()[list(rows), : -len(TRAILER)]
        return trained.model(_given(trained, stack.reshape(-1, 1, *options.size)))

    values = list(_in_batches(features, range(len(kept)), options))
    about = [(subjects[listed[index]], str(listed[index]._replace(file=names[listed[index].file]))) for index in kept]
    header = ["subject", "file", *(f"e{number}" for number in range(len(values[0])))]
    write_csv(table, header, [(*first, *row) for first, row in zip(about, values, strict=True)])
    return f"Wrote {len(values)} embedding(s) to {table}"


PREDICTORS = {"uvae": segment, "snn": classify_recordings, "hebbian": classify_images, "barlow": embed}


def _images(
    given: Sequence[str], facts: dict[str, Any], bad_files: BadFiles, wanted: Callable[[Path, Path], bool] | None = None
) -> dict[Path, Path]:
    def under(root: Path) -> Iterator[Path]:
        return files_under(root, lambda file: is_image(file) and (not wanted or wanted(file, root)))

    names = find_inputs(given, under)
    for file, (channels, *_) in bad_files.survey(list(names), measure_image).items():
        if fault := misfit(int(channels), facts["shape"][0]):
            bad_files.add(file, fault)
    return _usable(names, bad_files)


def _is_no_result(file: Path, root: Path) -> bool:
    return not is_mask(file, root) and not file.name.endswith("_overlay.png")


def _read_stack(name: str, channels: int) -> np.ndarray:
    try:
        stack = decode_stack(Stored(Path(name).expanduser()))
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {name}: {error}.") from None
    if fault := misfit(stack.shape[1], channels):
        raise UsageError(f"Cannot use {name}: {fault}.")
    return stack


def _usable(names: dict[Path, Path], bad_files: BadFiles) -> dict[Path, Path]:
    usable = {file: name for file, name in names.items() if str(file) not in bad_files.causes}
    _settle(bad_files, len(usable))
    return usable


def _settle(bad_files: BadFiles, left: int) -> None:
    bad_files.settle(left)
    for file, cause in bad_files.causes.items():
        warn(f"Skipped {file}: {cause}")


def _write_classes(trained: Trained, asked: Namespace, names: dict[Path, Path], scores: Callable[[Any], Tensor]) -> str:
    _require_free([table := trained.options.out / "predictions.csv"], asked)
    classes, rows = trained.facts["classes"], _in_batches(scores, list(names), trained.options)
    lines = [
        (str(name), classes[np.argmax(row)], max(row), *row) for name, row in zip(names.values(), rows, strict=True)
    ]
    write_csv(table, ["file", "class", "score", *(f"score_{name}" for name in classes)], lines)
    return f"Wrote {len(lines)} prediction(s) to {table}"


def _in_batches(work: Callable[[Any], Tensor], items: Sequence[Any], options: Options) -> Iterator[list[float]]:
    size = max(1, options.batch_size // options.accumulate)
    for start in tqdm(range(0, len(items), size), leave=False, delay=2, disable=None, unit="batch"):
        yield from work(items[start : start + size]).tolist()


def _given(trained: Trained, array: np.ndarray) -> Tensor:
    weight, tensor = next(trained.model.parameters()), torch.from_numpy(array)
    return tensor.to(weight.device, weight.dtype if tensor.is_floating_point() else None)


def _require_free(files: Collection[Path], asked: Namespace) -> None:
    if not asked.overwrite and (taken := [file for file in files if file.exists()]):
        raise UsageError(f"{len(taken)} file(s) exist, such as {taken[0]}. Choose another --out, or pass --overwrite.")
