"""Volumes, the subjects that they belong to, and the targets that a table lists for those subjects."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import demo
from .errors import DataError, format_counts, remark_on
from .files.bad_files import BadFiles
from .files.cache import Arrays
from .files.file_tables import find_row, find_table, folder_of
from .files.sources import locate
from .folders import split_folders, unify_spellings
from .formats.scans import (
    BIDS_SUBJECT,
    NOT_FINITE_REMARK,
    SUFFIX,
    TOO_SHORT_REMARK,
    TRAILER,
    Scan,
    Shape,
    decode_scan,
    find_scans,
    fit,
    format_sides,
)
from .formats.tables import Table, Target
from .parts import Parts, Samples, digest
from .splitter import Splitter, find_leaks, require_no_leaks
from .splitting import Fold
from .subjects import NO_GROUPS, Grouping, group_by_path, is_column, tells_apart


class Volumes(Samples):
    """Pairs of a standardized volume (1, x, y, z) and its targets, which are NaN where unknown."""

    def __init__(self, voxels: Arrays, size: Shape, values: np.ndarray, names: Sequence[str]) -> None:
        super().__init__(names, digest(voxels.contents, values))
        self.voxels = voxels
        self.size = size
        self.values = values

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        row = self.rows[index]
        voxels = self.voxels[row][: np.prod(self.size)]  # This drops the `TRAILER` that follows the voxels.
        return torch.tensor(voxels).view(1, *self.size), torch.tensor(self.values[row])


@dataclass(frozen=True)
class VolumeParts(Parts):
    targets: Sequence[Target] = ()

    @property
    def facts(self) -> dict[str, Any]:
        return {"shape": list(self.shape), "targets": {target.name: list(target.classes) for target in self.targets}}


def load_volumes(
    data: str | Path | None,
    *,
    size: Shape = (64, 64, 64),
    targets: Sequence[str] = (),
    table: str | Path | None = None,
    group: str | None = None,
    pattern: str | None = None,
    itk: bool = True,
    val_fraction: float = 0.2,
    fold: Fold | None = None,
    seed: int = 0,
    skip_bad: bool = False,
) -> VolumeParts:
    """Read a folder or a stacked `.npy`, or without `data` the demo set. No subject ends up in two splits.

    `targets` are columns of `table`, which defaults to the table beside the data, and `Splitter` explains `group`.
    `pattern` selects files. With `itk`, NRRD, MHA and DICOM series are read too.
    """
    splitter = Splitter(val_fraction, seed, fold, group, table)
    if data is None:
        return _from_demo(size, targets, splitter)
    root = locate(data, {}, lone={".npy"})
    folders = split_folders(root) if root.is_dir() else {"train": root}
    all_scans, split_of_scan, too_short = _find_all_scans(folders, pattern, itk)
    used_columns = [*targets, group] if group and is_column(group) else list(targets)
    subject_table = _find_table(root, table, needed=bool(used_columns))
    columns = [subject_table.target(name) for name in targets] if subject_table else []

    # Decode the scans, and keep those that are readable.
    bad_files = BadFiles(skip_bad)
    voxels, readable = bad_files.decode(all_scans, decode_scan, size=size)
    scans = [all_scans[index] for index in readable]
    split_of_scan = split_of_scan[readable]
    split_sizes = [int(np.sum(split_of_scan == split)) for split in folders]
    bad_files.settle(*split_sizes)

    # Look up each scan's subject and targets.
    all_rows, remarks = _match_rows(all_scans, root, subject_table, used_columns)
    remarks += remark_on(list(map(str, too_short)), TOO_SHORT_REMARK)
    rows = [all_rows[index] for index in readable]
    subjects = _subjects(scans, root, subject_table, rows, group)
    require_no_leaks(find_leaks(subjects.tolist(), split_of_scan.tolist()))
    values, target_remarks = _target_values(columns, rows)

    volumes = Volumes(voxels, size, values, [str(scan) for scan in scans])
    datasets = {split: volumes.select(np.flatnonzero(split_of_scan == split)) for split in folders}
    is_train = split_of_scan == "train"
    patients = [scan.patient or None for scan in compress(scans, is_train)]
    known = [Grouping(patients, "DICOM's PatientID")] if tells_apart(patients) and group != NO_GROUPS else []
    splits = splitter.split(datasets, dict.fromkeys(folders, voxels), root, subjects=subjects[is_train], known=known)

    trailers = voxels.stacked()[:, -len(TRAILER) :]
    description = f"{data}: {len(scans)} volumes of {len(set(subjects))} subjects, at {format_sides(size)}"
    return VolumeParts(
        splits.train,
        splits.val,
        splits.test,
        shape=(1, *size),
        classes=(),
        description=description + splits.description,
        notes=_describe_scans(trailers),
        skipped=bad_files.causes,
        targets=[target for target, _ in columns],
        remarks=remarks + target_remarks + _repair_remarks(scans, trailers) + _format_remarks(scans) + splits.remarks,
        corrections=splits.corrections,
    )


def name_subjects(scans: list[Scan], root: Path, group: str | None, table_file: str | None = None) -> list[str]:
    """Return each scan's subject as in training. A `table_file` must fit the scans.

    Without one, the table beside the scans is used if there is one that fits.
    """
    try:
        table = _find_table(root, table_file, needed=True)
        rows, _ = _match_rows(scans, root, table, columns=[])
        return _subjects(scans, root, table, rows, group).tolist()
    except DataError:
        if table_file:
            raise
    return _subjects(scans, root, table=None, rows=[None] * len(scans), group=group).tolist()


def unlisted_remarks(scans: list[Scan], root: Path, table_file: str) -> list[str]:
    """Return a remark on the scans that the table does not list, or an empty list if it lists them all."""
    table = _find_table(root, table_file, needed=True)
    rows, _ = _match_rows(scans, root, table, columns=[])
    names = [scan.file.name for scan, row in zip(scans, rows, strict=True) if row is None]
    return remark_on(names, f"scan(s) have no row in {table_file}")


def _from_demo(size: Shape, target_names: Sequence[str], splitter: Splitter) -> VolumeParts:
    volumes, columns = demo.brains()
    unknown = set(target_names) - set(columns)
    if unknown:
        raise DataError(f"The demo set has no column {min(unknown)!r}. It has {', '.join(columns)}.")
    values = np.array([columns[name] for name in target_names], np.float32)
    values = values.reshape(len(target_names), len(volumes)).T  # The reshape is for the case of no targets.
    voxels = Arrays.of([fit(volume, size).ravel() for volume in volumes])
    names = [f"demo[{row}]" for row in range(len(volumes))]
    datasets = {"train": Volumes(voxels, size, values, names)}
    splits = splitter.split(datasets, {"train": voxels}, root=None)

    classes_of_column = {"age": (), "sex": ("F", "M")}
    targets = [Target(name, classes_of_column[name]) for name in target_names]
    description = f"demo set of generated brain phantoms, at {format_sides(size)}{splits.description}"
    return VolumeParts(splits.train, splits.val, splits.test, (1, *size), (), description, targets=targets)


def _find_all_scans(
    folders: dict[str, Path], pattern: str | None, itk: bool
) -> tuple[list[Scan], np.ndarray, list[Path]]:
    """Return the scans of all splits, the name of each scan's split, and the DICOM series that are too short."""
    too_short: list[Path] = []
    scans = []
    split_of_scan = []
    for split, folder in folders.items():
        for scan in find_scans(folder, pattern, itk=itk, too_short=too_short):
            scans.append(scan)
            split_of_scan.append(split)
    return scans, np.array(split_of_scan), too_short


def _find_table(root: Path, table_file: str | Path | None, needed: bool) -> Table | None:
    """Return the table in `table_file` or, if one is `needed`, the table beside the data."""
    if table_file:
        return Table(Path(table_file).expanduser())
    return find_table(root) if needed else None


def _match_rows(
    scans: list[Scan], root: Path, table: Table | None, columns: list[str]
) -> tuple[list[int | None], list[str]]:
    """Return each scan's row in the table, and remarks on the scans and rows that have no match.

    The volumes of a stacked array are matched by their order, and all other scans by their names.
    """
    if not table:
        return [None] * len(scans), []
    if any(scan.row is not None for scan in scans):
        if len(scans) != len(table.rows):
            raise DataError(f"{root} stacks {len(scans)} volumes, but {table.file} has {len(table.rows)} rows.")
        return list(range(len(scans))), []

    row_of_id = table.index(columns)
    rows = [find_row(scan.file.relative_to(folder_of(root)), scan.stem, row_of_id) for scan in scans]
    if all(row is None for row in rows):
        raise DataError(
            f"No scan's name or folder starts with an id from {table.file}: compare {scans[0].file.name!r} with "
            f"{table.ids[0]!r}. The ids belong in a column called participant_id or subject, or in the first."
        )
    scans_without_row = [scan.file.name for scan, row in zip(scans, rows, strict=True) if row is None]
    unused_rows = set(row_of_id.values()) - set(rows)
    ids_without_scan = [table.ids[row] for row in sorted(unused_rows)]
    remarks = remark_on(scans_without_row, f"scan(s) have no row in {table.file}")
    remarks += remark_on(ids_without_scan, "row(s) have no scan")
    return rows, remarks


def _subjects(
    scans: list[Scan], root: Path, table: Table | None, rows: list[int | None], group: str | None
) -> np.ndarray:
    """Return each scan's subject: its `group`, else BIDS's sub-NAME, its id in the table, its patient or its path."""
    has_patients = len({scan.patient for scan in scans} - {""}) > 1  # Anonymizing may give all of them one id.
    groups: Sequence[str | None] = [None] * len(scans)
    if group == NO_GROUPS:
        groups = [str(scan).removeprefix(str(folder_of(root))).lstrip("/\\") for scan in scans]
    elif group and not is_column(group):
        groups = group_by_path(group, [scan.file for scan in scans], root).subjects
    elif group and table:
        cells = table.column(group)
        groups = [None if row is None else cells[row] for row in rows]
    subjects: list[str] = []
    for scan, row, group_name in zip(scans, rows, groups, strict=True):
        path = str(scan).removeprefix(str(folder_of(root)))
        bids_match = BIDS_SUBJECT.search(path)
        if group_name:
            subjects.append(group_name)
        elif bids_match and scan.row is None:
            subjects.append(bids_match[0])
        elif table and row is not None and table.ids[row]:
            subjects.append(table.ids[row])
        elif has_patients and scan.patient:
            subjects.append(scan.patient)
        else:
            subjects.append(SUFFIX.sub("", path).lstrip("/\\"))
    return np.array(unify_spellings(subjects))


def _target_values(columns: list[tuple[Target, np.ndarray]], rows: list[int | None]) -> tuple[np.ndarray, list[str]]:
    """Return the targets (scans, columns), which are NaN where unknown, and remarks on those that are unknown."""
    values = np.full((len(rows), len(columns)), np.nan, np.float32)
    for index, row in enumerate(rows):
        if row is not None:
            values[index] = [column[row] for _, column in columns]

    remarks = []
    for (target, _), num_unknown in zip(columns, np.isnan(values).sum(0), strict=True):
        if num_unknown:
            remarks.append(f"{num_unknown} scan(s) have no {target.name}, and are left out of its probe.")
    return values, remarks


def _describe_scans(trailers: np.ndarray) -> dict[str, str]:
    """Return notes on the scans' original sizes and values, from each scan's `TRAILER`."""
    sizes = [f"{x:.0f}x{y:.0f}x{z:.0f}" for x, y, z, *_ in trailers]
    lowest = trailers[:, TRAILER.index("lowest")].min()
    highest = trailers[:, TRAILER.index("highest")].max()
    return {"sizes": format_counts(sizes), "values": f"{lowest:g} to {highest:g}"}


def _repair_remarks(scans: list[Scan], trailers: np.ndarray) -> list[str]:
    """Return remarks on the scans that `decode_scan` had to repair."""
    not_finite = []
    constant = []
    for scan, trailer in zip(scans, trailers, strict=True):
        *_, lowest, highest, num_not_finite = trailer
        if num_not_finite:
            not_finite.append(f"{scan} ({num_not_finite:.0f})")
        if lowest == highest:
            constant.append(str(scan))
    remarks = remark_on(not_finite, NOT_FINITE_REMARK)
    remarks += remark_on(constant, "scan(s) are constant, and were set to zero")
    return remarks


def _format_remarks(scans: list[Scan]) -> list[str]:
    """A folder often holds each scan twice: as it came from the scanner, and converted."""
    names = [scan.file.name for scan in scans if scan.needs_itk]
    if len(names) == len(scans):
        return []
    what = "scan(s) are in NRRD, MHA or DICOM, and the rest are not. If they are copies, leave them out with --no-itk"
    return remark_on(names, what)
