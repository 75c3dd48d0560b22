"""Volumes, the subjects they belong to, and what a table says of those."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import demo
from .errors import DataError, listing, tally
from .files.bad_files import BadFiles
from .files.cache import Arrays
from .files.folders import entries, part_folders
from .files.sources import locate
from .formats.scans import BIDS_SUBJECT, SUFFIX, TRAILER, Scan, Shape, decode_scan, find_scans, fit
from .formats.tables import SUFFIXES, Table, Target
from .parts import Parts, Samples, digest, split

MOST_NAMED = 5


class Volumes(Samples):
    """Pairs of a standardised volume (1, x, y, z) and its targets, which are NaN where unknown."""

    def __init__(self, voxels: Arrays, size: Shape, values: np.ndarray, names: Sequence[str]) -> None:
        super().__init__(names, digest(voxels.contents, values))
        self.voxels, self.size, self.values = voxels, size, values

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        row = self.rows[index]
        return torch.tensor(self.voxels[row][: np.prod(self.size)]).view(1, *self.size), torch.tensor(self.values[row])


@dataclass(frozen=True)
class VolumeParts(Parts):
    """`remarks` tell of what was mended or is missing."""

    targets: Sequence[Target] = ()
    remarks: Sequence[str] = ()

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
    val_fraction: float = 0.2,
    seed: int = 0,
    skip_bad: bool = False,
) -> VolumeParts:
    """Read a folder or a stacked `.npy`, or without `data` the demo set. No subject ends up in two parts.

    `targets` and `group` are columns of `table`, which is looked for beside the data. `pattern` chooses files.
    """
    if data is None:
        return _demo(size, targets, val_fraction, seed)
    root = locate(data, {}, lone={".npy"})
    folders = part_folders(root) if root.is_dir() else {"train": root}
    by_part = {part: find_scans(folder, pattern) for part, folder in folders.items()}
    listed = [scan for found in by_part.values() for scan in found]
    sheet = _find_table(root, table, needed=bool(targets or group))
    columns = [sheet.target(name) for name in targets] if sheet else []

    voxels, kept = (bad_files := BadFiles(skip_bad)).decode(listed, decode_scan, size=size)
    parts = np.repeat(list(by_part), [len(found) for found in by_part.values()])[kept]
    bad_files.settle(*(int(sum(parts == part)) for part in by_part))
    joined, remarks = _join(listed, root, sheet, [*targets, *filter(None, [group])])
    scans, rows = [listed[index] for index in kept], [joined[index] for index in kept]
    subjects = _subjects(scans, root, sheet, rows, group)
    _require_apart(subjects, parts)

    values = np.array([[np.nan if row is None else each[row] for _, each in columns] for row in rows], np.float32)
    for (target, _), unknown in zip(columns, np.isnan(values).sum(0), strict=True):
        remarks += [f"{unknown} scan(s) have no {target.name}, and are left out of its probe."] * bool(unknown)
    everything = Volumes(voxels, size, values, [str(scan) for scan in scans])
    found = {part: everything.select(np.flatnonzero(parts == part)) for part in by_part}
    chosen = split(found, val_fraction, seed, groups=subjects[parts == "train"])

    trailers = voxels.stacked()[:, -len(TRAILER) :]
    notes = {
        "sizes": tally("x".join(f"{side:.0f}" for side in row[:3]) for row in trailers),
        "values": f"{trailers[:, 3].min():g} to {trailers[:, 4].max():g}",
    }
    description = f"{data}: {len(scans)} volumes of {len(set(subjects))} subjects, at {'x'.join(map(str, size))}"
    asked, remarks = [target for target, _ in columns], remarks + _mended(scans, trailers)
    return VolumeParts(*chosen, (1, *size), (), description, notes, bad_files.causes, asked, remarks)


def name_subjects(scans: list[Scan], root: Path, group: str | None, named: str | None = None) -> list[str]:
    """Each scan's subject as in training, by the `named` table or the one beside the scans, if either fits."""
    for choice in dict.fromkeys([named, None]):
        with suppress(DataError):
            table = _find_table(root, choice, needed=True)
            return _subjects(scans, root, table, _join(scans, root, table, [])[0], group).tolist()
    return _subjects(scans, root, None, [None] * len(scans), None).tolist()


def _demo(size: Shape, names: Sequence[str], val_fraction: float, seed: int) -> VolumeParts:
    volumes, columns = demo.brains()
    if unknown := set(names) - set(columns):
        raise DataError(f"The demo set has no column {min(unknown)!r}. It has {', '.join(columns)}.")
    values = np.array([columns[name] for name in names], np.float32).reshape(len(names), len(volumes)).T
    voxels = Arrays.of([fit(volume, size).ravel() for volume in volumes])
    found = {"train": Volumes(voxels, size, values, [f"demo[{row}]" for row in range(len(volumes))])}
    targets = [Target(name, ("F", "M") if name == "sex" else ()) for name in names]
    description = f"demo set of generated brain phantoms, at {'x'.join(map(str, size))}"
    return VolumeParts(*split(found, val_fraction, seed), (1, *size), (), description, targets=targets)


def _find_table(root: Path, named: str | Path | None, needed: bool) -> Table | None:
    if named:
        return Table(Path(named).expanduser())
    if not needed:
        return None
    folder = root if root.is_dir() else root.parent
    files = [file for file in entries(folder) if file.suffix.lower() in SUFFIXES]
    files = [file for file in files if file.stem.lower() in ("participants", root.stem.lower())] or files
    if len(files) != 1:
        raise DataError(f"Found {len(files)} tables of subjects (.csv or .tsv) in {folder}. Name one with --table.")
    return Table(files[0])


def _join(scans: list[Scan], root: Path, table: Table | None, columns: list[str]) -> tuple[list[int | None], list[str]]:
    """Each scan's row in the table, and remarks on what has no partner. Only a stack is joined by its order."""
    if not table:
        return [None] * len(scans), []
    if any(scan.row is not None for scan in scans):
        if len(scans) != len(table.rows):
            raise DataError(f"{root} stacks {len(scans)} volumes, but {table.file} has {len(table.rows)} rows.")
        return list(range(len(scans))), []
    index = table.index(columns)
    rows = [next((index[name] for name in _names_of(scan, root) if name in index), None) for scan in scans]
    if all(row is None for row in rows):
        raise DataError(
            f"No scan's name or folder starts with an id from {table.file}: compare {scans[0].file.name!r} with "
            f"{table.ids[0]!r}. The ids belong in a column called participant_id or subject, or in the first."
        )
    strays = [scan.file.name for scan, row in zip(scans, rows, strict=True) if row is None]
    absent = [table.ids[row] for row in sorted(set(index.values()) - set(rows))]
    return rows, [*_remark(strays, f"scan(s) have no row in {table.file}"), *_remark(absent, "row(s) have no scan")]


def _names_of(scan: Scan, root: Path) -> Iterator[str]:
    """What a table might call a scan, the most specific first."""
    path = scan.file.relative_to(root if root.is_dir() else root.parent)
    yield from (path.as_posix(), path.name)
    for name in (scan.stem, *reversed(path.parts[:-1])):
        for cut in reversed(list(re.finditer(r"[-_. ]|$", name))):
            yield from (name[: cut.start()], name[: cut.start()].removeprefix("sub-"))


def _subjects(
    scans: list[Scan], root: Path, table: Table | None, rows: list[int | None], group: str | None
) -> np.ndarray:
    """The `group` column, else BIDS's sub-NAME, else the table's id. Without any, a scan is its own subject."""
    groups = table.column(group) if table and group else None
    subjects = []
    for scan, row in zip(scans, rows, strict=True):
        path = str(scan).removeprefix(str(root if root.is_dir() else root.parent))
        bids = BIDS_SUBJECT.search(path) if scan.row is None else None
        alone = SUFFIX.sub("", path).lstrip("/\\")
        listed = table.ids[row] if table and row is not None else None
        subjects.append((groups[row] if groups and row is not None else None) or (bids and bids[0]) or listed or alone)
    return np.array(subjects)


def _require_apart(subjects: np.ndarray, parts: np.ndarray) -> None:
    homes: dict[str, str] = {}
    leaks = {
        f"{subject}: {homes[subject]} and {part}"
        for subject, part in zip(subjects, parts, strict=True)
        if homes.setdefault(subject, part) != part
    }
    if leaks:
        raise DataError(f"Some subjects are in two parts, which would flatter the scores:{listing(sorted(leaks))}")


def _mended(scans: list[Scan], trailers: np.ndarray) -> list[str]:
    holed = [f"{scan} ({row[5]:.0f})" for scan, row in zip(scans, trailers, strict=True) if row[5]]
    constant = [str(scan) for scan, row in zip(scans, trailers, strict=True) if row[3] == row[4]]
    return [
        *_remark(holed, "scan(s) have NaN or infinite voxels, which were set to the scan's lowest value"),
        *_remark(constant, "scan(s) are constant, and were set to zero"),
    ]


def _remark(names: list[str], what: str) -> list[str]:
    more = f" and {len(names) - MOST_NAMED} more" * (len(names) > MOST_NAMED)
    return [f"{len(names)} {what}: {', '.join(names[:MOST_NAMED])}{more}."] if names else []
