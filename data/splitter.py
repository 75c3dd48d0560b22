"""The splitter of every reader. It holds out validation samples, and keeps subjects, groups and copies together."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from .errors import DataError, listing
from .files.cache import Arrays
from .files.subject_names import Subjects, subjects_by_name
from .parts import Samples
from .splitting import Fold, Links, choose_validation, join_groups
from .subjects import (
    NO_GROUPS,
    Grouping,
    find_copies,
    group_by_column,
    group_by_dicom_tags,
    group_by_path,
    group_by_subject_column,
    is_column,
    is_stacked,
    plain_names,
)


@dataclass(frozen=True)
class Splits:
    """The three splits, and what they add to the fields of `Parts` with the same names."""

    train: Samples
    val: Samples | None
    test: Samples | None
    description: str = ""
    remarks: list[str] = field(default_factory=list)
    corrections: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Splitter:
    """The settings of a split. `group` is a column of `table`, "folder", a pattern for the files' names, or "none"."""

    val_fraction: float
    seed: int
    fold: Fold | None = None
    group: str | None = None
    table: str | Path | None = None

    def split(
        self,
        datasets: Mapping[str, Samples],
        inputs: Mapping[str, Arrays],
        root: Path | None,
        *,
        labels: np.ndarray | None = None,
        classes: Sequence[str] = (),
        subjects: np.ndarray | None = None,
        known: Sequence[Grouping] = (),
        augmented: Samples | None = None,
    ) -> Splits:
        """If `datasets` has no "val", hold out a seeded share of "train" for it. With a fold, hold out that instead.

        `inputs` has each split's decoded samples, and `root` is where their files lie, or None if they have none.
        A classifier gives its `classes` and the training samples' `labels`. A reader that has looked up their
        `subjects` gives those, and any other `known` groupings of them. `augmented` is the training split with its
        augmentations, which validation never sees.
        """
        plain = datasets["train"]
        datasets = {"train": plain, **datasets}
        size = len(plain)
        holds_out = bool(self.fold) or ("val" not in datasets and self.val_fraction > 0)
        if not holds_out and len(datasets) == 1:
            return Splits(augmented or plain, None, None)

        used = {split: dataset for split, dataset in datasets.items() if not (self.fold and split == "val")}
        names = [dataset.sample_name(index) for dataset in used.values() for index in range(len(dataset))]
        split_of_sample = [split for split, dataset in used.items() for _ in range(len(dataset))]
        copies = find_copies([(inputs[split], dataset.rows) for split, dataset in used.items()])
        groupings = self._known_groupings(names, root, has_subjects=subjects is not None)
        remarks = self._check_given_splits(groupings, copies, names, split_of_sample)
        if not holds_out:
            return Splits(augmented or plain, datasets.get("val"), datasets.get("test"), remarks=remarks)

        groupings = [grouping._replace(subjects=grouping.subjects[:size]) for grouping in groupings]
        if self.group and groupings:
            _require_all_subjects(groupings[0], names)
        groupings += known
        if root and not groupings and self.group is None and not is_stacked(names[0]):
            groupings = [_group_by_names(plain, inputs["train"], root, labels, classes)]
        groupings = [grouping for grouping in groupings if _joins_some(grouping.subjects)]
        groups = _merge(subjects, groupings, size)
        is_val = self._choose(size, groups, copies[:size], labels, groupings)

        description = _describe_fold(datasets, self.fold) + _describe_groups(groups, groupings, copies[:size])
        remarks += _remark_on_unseen_classes(labels, is_val, classes)
        corrections = []
        if (is_val != choose_validation(size, self.val_fraction, self.seed, fold=self.fold, groups=subjects)).any():
            corrections.append(
                "The validation samples are now chosen so that a subject's samples and copies stay on one side, and "
                "every class has some to train on. The run may have trained on some of them before."
            )
        train = (augmented or plain).select(np.flatnonzero(~is_val))
        val = plain.select(np.flatnonzero(is_val))
        return Splits(train, val, datasets.get("test"), description, remarks, corrections)

    def _known_groupings(self, names: list[str], root: Path | None, has_subjects: bool) -> list[Grouping]:
        """Return the subjects that `group`, a table or the files themselves give. They all count."""
        if self.group == NO_GROUPS:
            return []
        if root is None:
            if self.group:
                raise DataError("The demo set has no subjects, so it takes no --group.")
            return []
        if is_stacked(names[0]) and not self.group:
            return []
        files = [Path(name) for name in names]
        groupings = []
        if self.group is None:
            groupings += group_by_subject_column(self.table, files, root)
        elif not is_column(self.group):
            groupings.append(group_by_path(self.group, files, root))
        elif not has_subjects:
            groupings.append(group_by_column(self.group, self.table, files, root))
        if not has_subjects and not is_stacked(names[0]):
            groupings += group_by_dicom_tags(files)
        return groupings

    def _check_given_splits(
        self, groupings: list[Grouping], copies: Links, names: list[str], split_of_sample: list[str]
    ) -> list[str]:
        """The data's own splits are left as they are. They must respect `group`, and other leaks get a remark."""
        remarks = []
        for index, grouping in enumerate(groupings):
            leaks = find_leaks(grouping.subjects, split_of_sample)
            if self.group and index == 0:
                require_no_leaks(leaks)
            elif leaks:
                subject, splits = next(iter(leaks.items()))
                remarks.append(
                    f"By {grouping.source}, {len(leaks)} subject(s) are in two of the data's own splits, which "
                    f"flatters the scores. {subject} is in {' and '.join(splits)}."
                )
        leaks = find_leaks(copies, split_of_sample)
        if leaks:
            first, splits = next(iter(leaks.items()))
            remarks.append(
                f"{len(leaks)} sample(s) have copies in two of the data's own splits, which flatters the scores. "
                f"{names[first]} is in {' and '.join(splits)}."
            )
        return remarks

    def _choose(
        self, size: int, groups: np.ndarray | None, copies: Links, labels: np.ndarray | None, groupings: list[Grouping]
    ) -> np.ndarray:
        try:
            return choose_validation(
                size, self.val_fraction, self.seed, fold=self.fold, groups=groups, links=[copies], labels=labels
            )
        except DataError as error:
            if not groupings:
                raise
            raise DataError(
                f"{error} The subjects come from {_sources(groupings)}. "
                f"If the samples are in fact independent, pass --group {NO_GROUPS}."
            ) from None


def find_leaks(subjects: Sequence[Any], split_of_sample: Sequence[str]) -> dict[Any, list[str]]:
    """Return the subjects that are in several splits, with those splits."""
    splits_of: dict[Any, dict[str, None]] = defaultdict(dict)
    for subject, split in zip(subjects, split_of_sample, strict=True):
        if subject is not None:
            splits_of[subject][split] = None
    return {subject: list(splits) for subject, splits in splits_of.items() if len(splits) > 1}


def require_no_leaks(leaks: Mapping[Any, list[str]]) -> None:
    if leaks:
        lines = sorted(f"{subject}: {' and '.join(splits)}" for subject, splits in leaks.items())
        raise DataError(f"Some subjects are in two splits, which would flatter the scores:{listing(lines)}")


def _require_all_subjects(grouping: Grouping, names: list[str]) -> None:
    unknown = [name for name, subject in zip(names, grouping.subjects, strict=False) if not subject]
    if unknown:
        raise DataError(
            f"{len(unknown)} sample(s) get no subject from {grouping.source}, so theirs could end up on both sides "
            f"of the split:{listing(unknown, 10)}"
        )


def _group_by_names(
    dataset: Samples, inputs: Arrays, root: Path, labels: np.ndarray | None, classes: Sequence[str]
) -> Grouping:
    files = [Path(dataset.sample_name(index)) for index in range(len(dataset))]
    subjects = subjects_by_name(
        plain_names(files, root, classes),
        labels=[0] * len(files) if labels is None else labels.tolist(),
        pixels=lambda index: inputs[dataset.rows[index]],
    )
    example = next((f", such as {subject!r}" for subject in subjects if subject), "")
    return Grouping(subjects, f"the files' names{example}")


def _joins_some(subjects: Subjects) -> bool:
    known = [subject for subject in subjects if subject is not None]
    return len(set(known)) < len(known)


def _merge(own_groups: np.ndarray | None, groupings: list[Grouping], size: int) -> np.ndarray | None:
    """Return a group for each sample that respects all the others."""
    if not groupings:
        return own_groups
    numbers = np.arange(size) if own_groups is None else np.unique(own_groups, return_inverse=True)[1]
    return join_groups(numbers, [grouping.subjects for grouping in groupings])


def _sources(groupings: list[Grouping]) -> str:
    return " and ".join(grouping.source for grouping in groupings)


def _describe_fold(datasets: Mapping[str, Samples], fold: Fold | None) -> str:
    if not fold:
        return ""
    number, num_folds = fold
    text = f"; validating on fold {number}/{num_folds} of the training split"
    if "val" in datasets:
        text += f", so the data's own {len(datasets['val']):,} validation sample(s) are not used"
    return text


def _describe_groups(groups: np.ndarray | None, groupings: list[Grouping], copies: Links) -> str:
    text = ""
    if groupings and groups is not None:
        text += f"; split by {len(np.unique(groups)):,} subjects from {_sources(groupings)}"
    originals = [first for first in copies if first is not None]
    if len(set(originals)) < len(originals):
        text += f"; {len(originals) - len(set(originals)):,} copies stay with their originals"
    return text


def _remark_on_unseen_classes(labels: np.ndarray | None, is_val: np.ndarray, classes: Sequence[str]) -> list[str]:
    """Every sample has to be in one fold, even if it takes the whole of its class there."""
    if labels is None:
        return []
    unseen = [classes[label] for label in np.setdiff1d(labels[is_val], labels[~is_val])]
    if not unseen:
        return []
    return [f"This fold holds every sample of {len(unseen)} class(es), such as {unseen[0]!r}, so they are not learned."]
