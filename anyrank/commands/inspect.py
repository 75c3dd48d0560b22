"""`anyrank inspect`: what the trainer will see of some data."""

import io
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, PngImagePlugin
from torch import Tensor

from anyrank.data import Parts
from anyrank.data.errors import listing
from anyrank.data.parts import digest
from anyrank.trainers import Options, UsageError
from anyrank.trainers.batching.rng import seeded_for_building
from anyrank.trainers.checkpoint.run_folder import write_file
from anyrank.trainers.metrics.pictures import image_grid
from anyrank.trainers.recipe import sample_name
from anyrank.zoo import ZOO
from anyrank.zoo.model import ZooModel

DRAWN_SAMPLES = 32
MIN_TILE_SIDE = 96
LABEL_WIDTH = 12
SHEET_KEY = "anyrank inspect"  # Under this key, a sheet holds a hash of its pixels.


def inspect_data(options: Options, *, overwrite: bool = False) -> int:
    """Print what the data holds, and draw some samples. Returns 1 if there are duplicates or unusable files."""
    if options.model not in ZOO:
        raise UsageError("inspect reads the zoo's data. For your own recipe, use `anyrank check`.")
    picture_file = _picture_file(options)
    may_replace = overwrite or (options.out is None and _is_earlier_sheet(picture_file))
    if picture_file.exists() and not may_replace:
        raise UsageError(f"{picture_file} exists. Choose another --out, or pass --overwrite.")
    zoo_model = ZOO[options.model].load()
    reading_options = options.model_copy(update={"skip_bad": True, **zoo_model.without_augmentation})
    with seeded_for_building(options.building_seed):
        data: Parts = zoo_model.load_data(reading_options, {})

    lines = [("data", data.description)]
    lines += [(f"{name} read", text) for name, text in data.notes.items()]
    copies: dict[str, dict[str, str]] = defaultdict(dict)  # By a hash of the contents, a sample's name in each split.
    for split, dataset in (("train", data.train), ("val", data.val), ("test", data.test)):
        if dataset:
            summary = _SplitSummary(dataset, zoo_model, has_classes=bool(data.classes))
            lines.append((split, summary.describe(data.classes)))
            for contents, name in summary.name_by_contents.items():
                copies[contents][split] = name
    lines += [("warning", remark) for remark in data.remarks]

    duplicates = [_describe_copies(names) for names in copies.values() if len(names) > 1]
    unusable = [f"{file}: {cause}" for file, cause in data.skipped.items()]
    for label, faults in (("duplicates", duplicates), ("unusable", unusable)):
        lines.append((label, f"{len(faults)}{listing(faults, len(faults))}" if faults else "none"))

    _save_sheet(image_grid(_previews(data.train, zoo_model)), picture_file)
    lines.append(("sheet", str(picture_file)))

    for label, text in lines:
        print(f"{label:{LABEL_WIDTH}} {text}")
    return int(bool(duplicates or unusable))


class _SplitSummary:
    """Reads every sample of one split, and counts what it finds."""

    def __init__(self, dataset: Any, zoo_model: ZooModel[Any, Any], *, has_classes: bool) -> None:
        self.size = len(dataset)
        self.lowest = math.inf
        self.highest = -math.inf
        self.class_counts: Counter[int] = Counter()  # These count samples, or the pixels of masks.
        self.empty_masks = 0
        self.ignore_index: int | None = getattr(dataset, "ignore_index", None)
        self.name_by_contents: dict[str, str] = {}

        read_unpadded = getattr(dataset, "plain", dataset.__getitem__)
        for index in range(len(dataset)):
            inputs, target = read_unpadded(index)
            if inputs.min() < inputs.max():  # Blank samples are no copies of one another.
                self.name_by_contents.setdefault(digest(inputs.numpy()), sample_name(dataset, index))
            values = zoo_model.input_values(inputs)
            self.lowest = min(self.lowest, values.min().item())
            self.highest = max(self.highest, values.max().item())
            if has_classes:
                self._count_classes(torch.as_tensor(target), inputs.dim() - 1)

    def _count_classes(self, target: Tensor, dims: int) -> None:
        if target.dim() == 0:
            self.class_counts[int(target)] += 1
            return
        pixel_counts = torch.bincount(target.flatten()).tolist()
        self.class_counts.update(dict(enumerate(pixel_counts)))
        is_empty = (target == 0).flatten(-dims).all(-1)  # With several raters, each one's mask counts.
        self.empty_masks += int(is_empty.sum())

    def describe(self, classes: Sequence[str]) -> str:
        text = f"{self.size:,} samples, with values from {self.lowest:.3g} to {self.highest:.3g}"
        if classes:
            shares = [f"{name}: {self._share(index)}" for index, name in enumerate(classes)]
            if self.ignore_index is not None:
                shares.append(f"ignored: {self._share(self.ignore_index)}")
            text += f"\n{'':{LABEL_WIDTH}} {', '.join(shares)}"
        if self.empty_masks:
            text += f"; {self.empty_masks} mask(s) are empty"
        return text

    def _share(self, class_index: int) -> str:
        count = self.class_counts[class_index]
        total = self.class_counts.total()
        if total == self.size:
            return f"{count:,}"
        if count == 0:
            return "none"
        return f"{count / total:.1%}" if count >= total / 1000 else "under 0.1%"


def _describe_copies(name_by_split: dict[str, str]) -> str:
    return " = ".join(f"{name} ({split})" for split, name in name_by_split.items())


def _previews(dataset: Any, zoo_model: ZooModel[Any, Any]) -> Tensor:
    indices = np.unique(np.linspace(0, len(dataset) - 1, DRAWN_SAMPLES).astype(int))
    previews = torch.stack([zoo_model.preview(dataset, index) for index in indices.tolist()])
    zoom = math.ceil(MIN_TILE_SIDE / max(previews.shape[2:]))
    return previews.repeat_interleave(zoom, dim=2).repeat_interleave(zoom, dim=3)


def _picture_file(options: Options) -> Path:
    if options.out is None:
        return Path(f"{options.model}-samples.png")
    return options.out if options.out.suffix.lower() == ".png" else options.out / "samples.png"


def _save_sheet(sheet: Image.Image, file: Path) -> None:
    notes = PngImagePlugin.PngInfo()
    notes.add_text(SHEET_KEY, digest(np.asarray(sheet)))
    png = io.BytesIO()
    sheet.save(png, "PNG", pnginfo=notes)
    write_file(file, png.getvalue())


def _is_earlier_sheet(file: Path) -> bool:
    """Return whether this command drew the picture, and nobody has drawn on it since."""
    try:
        with Image.open(file) as image:
            return SHEET_KEY in image.info and image.info[SHEET_KEY] == digest(np.asarray(image))
    except (OSError, Image.DecompressionBombError):
        return False
