"""Reading every image and mask of a segmentation dataset once: which pairs can be used, and what their values mean."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from .errors import DataError
from .files.bad_files import BadFiles
from .files.segmentation_files import Pairs, SegmentationFiles
from .formats.class_tables import ClassTable
from .formats.images import ImageSource, Size, describe_images, files_of, measure_image, misfit, most_channels
from .formats.mask_encoding import MaskEncoding, Summaries, choose_mask_encoding
from .formats.masks import MaskSource, MaskSummary, format_value, summarize_mask


@dataclass(frozen=True)
class Survey:
    """What was found out by reading every file once."""

    channels: int
    encoding: MaskEncoding
    measures: Mapping[ImageSource, list[float]] = field(default_factory=dict)  # See `measure_image`.
    masks_with_objects: Mapping[MaskSource, Size] = field(default_factory=dict)  # Each with its own size.
    has_empty_masks: bool = False
    has_channel_files: bool = False
    notes: dict[str, str] = field(default_factory=dict)


def survey_pairs(
    found: SegmentationFiles,
    channels: int | None,
    classes: int | MaskEncoding | None,
    ignored: frozenset[int] | None,
    bad_files: BadFiles,
) -> Survey:
    """Read every file once, and remove the pairs that cannot be used from `found`."""
    all_pairs = join_splits(found)
    measures = bad_files.survey(list(all_pairs), measure_image)
    all_masks = [mask for masks in all_pairs.values() for mask in masks]
    numbers = bad_files.survey(all_masks, summarize_mask)
    summaries = {mask: MaskSummary.from_numbers(row) for mask, row in numbers.items()}
    channels = channels or most_channels(measures.values())

    most_files = max(map(_count_files, all_pairs), default=1)
    for image, masks in all_pairs.items():
        if _count_files(image) < most_files:
            bad_files.add(image, f"it has {_count_files(image)} of the {most_files} files for its channels")
        if image in measures and all(mask in summaries for mask in masks):
            problem = _pair_problem(measures[image], {mask: summaries[mask] for mask in masks}, channels)
            if problem:
                bad_files.add(image, problem)
    drop_bad_pairs(found, bad_files)

    encoding = settle_encoding(found, summaries, classes, ignored, bad_files)

    images = join_splits(found)
    used_masks = [mask for masks in images.values() for mask in masks]
    with_objects = {mask: summaries[mask].size for mask in used_masks if encoding.has_objects(summaries[mask].pixels)}
    return Survey(
        channels,
        encoding,
        measures={image: measures[image] for image in images},
        masks_with_objects=with_objects,
        has_empty_masks=any(mask not in with_objects for mask in used_masks),
        has_channel_files=most_files > 1,
        notes={"files": f"the masks are {found.source}", **describe_images([measures[image] for image in images])},
    )


def settle_encoding(
    found: SegmentationFiles,
    summaries: Summaries,
    classes: int | MaskEncoding | None,
    ignored: frozenset[int] | None,
    bad_files: BadFiles,
) -> MaskEncoding:
    """Decide what the masks' values mean, and remove the pairs that do not fit that from `found`."""
    summaries = {mask: summaries[mask] for masks in join_splits(found).values() for mask in masks}
    if isinstance(classes, MaskEncoding) and classes.values:
        encoding = _adapt_encoding(classes, found.table, summaries, ignored)
    else:
        num_classes = 2 if isinstance(classes, MaskEncoding) else classes
        encoding = choose_mask_encoding(summaries, found.table, num_classes, ignored)
    if encoding.values:
        for image, masks in join_splits(found).items():
            problem = encoding.misfit({value for mask in masks for value in summaries[mask].pixels})
            if problem:
                bad_files.add(image, problem)
        drop_bad_pairs(found, bad_files)
    absent = (ignored or frozenset()) - encoding.ignored
    if absent:
        found.remarks.append(f"--ignore-index {format_value(min(absent))} has no effect, since no mask has that value.")
    _drop_ignored_pairs(found, {mask for mask in summaries if summaries[mask].pixels.keys() <= encoding.ignored})
    return encoding


def join_splits(found: SegmentationFiles) -> Pairs:
    return {image: masks for pairs in found.pairs.values() for image, masks in pairs.items()}


def drop_bad_pairs(found: SegmentationFiles, bad_files: BadFiles) -> None:
    """Raise an error that names all bad files, unless they may be skipped."""
    for split, pairs in found.pairs.items():
        found.pairs[split] = {
            image: masks
            for image, masks in pairs.items()
            if not any(str(source) in bad_files.causes for source in (image, *masks))
        }
    bad_files.settle(*(len(pairs) for pairs in found.pairs.values()))


def _drop_ignored_pairs(found: SegmentationFiles, ignored_masks: set[MaskSource]) -> None:
    """Cityscapes's test masks are all void. Such an image would get a perfect score, whatever is predicted."""
    for split, pairs in list(found.pairs.items()):
        kept = {image: masks for image, masks in pairs.items() if not ignored_masks.issuperset(masks)}
        if len(kept) < len(pairs):
            found.remarks.append(f"Left out {len(pairs) - len(kept)} {split} image(s) whose every pixel is ignored.")
        found.pairs[split] = kept
        if not kept:
            del found.pairs[split]
    if "train" not in found.pairs:
        raise DataError("Every pixel of the training masks is ignored. Check --ignore-index.")


def _count_files(image: ImageSource) -> int:
    return len(files_of(image))


def _pair_problem(image_measure: list[float], masks: Mapping[MaskSource, MaskSummary], channels: int) -> str | None:
    """Return why an image cannot be used with its masks, or None if it can."""
    image_channels, height, width, *_ = image_measure
    for mask, summary in masks.items():
        if summary.size != (height, width):
            return f"it is {height:.0f}x{width:.0f}, but {mask} is {summary.size[0]}x{summary.size[1]}"
    return misfit(int(image_channels), channels)


def _adapt_encoding(
    trained: MaskEncoding,
    table: ClassTable,
    summaries: Mapping[MaskSource, MaskSummary],
    ignored: frozenset[int] | None,
) -> MaskEncoding:
    """Return the encoding that gives other data the class indices of a `trained` model."""
    present = {value for summary in summaries.values() for value in summary.pixels}
    has_same_names = set(table.names.values()) == set(trained.names) and present & table.names.keys()
    if trained.names and (table.numbers_are_arbitrary or has_same_names):
        value_of = {name: value for value, name in table.names.items()}
        unknown = [name for name, value in value_of.items() if name not in trained.names and value in present]
        if unknown:
            raise DataError(f"The polygons have the label {unknown[0]!r}, but the model knows {trained}.")
        # A class that this data lacks gets a negative value, which no pixel has.
        values = [value_of.get(name, -index) for index, name in enumerate(trained.names)]
        trained = replace(trained, values=tuple(values))
    if ignored is None:
        ignored = (trained.ignored | table.ignored) - set(trained.values)
    return replace(trained, ignored=ignored & present)
