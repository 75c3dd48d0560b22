"""Which samples belong together: those of one subject or `--group`, and copies."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .errors import DataError
from .files.cache import Arrays, decode_readable
from .files.file_tables import SUBJECT_COLUMN, find_table, folder_of, plain_stem, rows_of_files, tables_in
from .files.subject_names import Subjects
from .folders import SPLIT_OF_NAME, normalize_name
from .formats.dicom import is_dicom, read_identity
from .formats.tables import Table
from .parts import digest

NO_GROUPS = "none"
BY_FOLDER = "folder"


class Grouping(NamedTuple):
    subjects: Subjects
    source: str  # Where they come from, such as "DICOM's PatientID".


def is_column(group: str | None) -> bool:
    """Return whether `--group` names a column, and is not one of its two words or a pattern."""
    if group is None or group in (NO_GROUPS, BY_FOLDER):
        return False
    return not ("(" in group and re.search(r"[\\\[.^*+]", group))


def is_stacked(name: str) -> bool:
    """Return whether a sample's name is that of a row in a file, such as images.npy[3]."""
    return name.endswith("]")


def group_by_path(group: str, files: Sequence[Path], root: Path) -> Grouping:
    """`group` is `BY_FOLDER`, or a regular expression whose first parentheses are the subject."""
    paths = [_relative(file, root) for file in files]
    if group == BY_FOLDER:
        return Grouping([path.parent.as_posix() for path in paths], "their folders")
    try:
        pattern = re.compile(group)
    except re.error as error:
        raise DataError(f"--group {group} is no valid regular expression: {error}.") from None
    subjects: Subjects = []
    for path in paths:
        match = pattern.search(normalize_name(path.name)) or pattern.search(normalize_name(path.as_posix()))
        subjects.append(match[min(1, pattern.groups)] if match else None)
    return Grouping(subjects, f"--group {group}")


def group_by_column(column: str, table_file: str | Path | None, files: Sequence[Path], root: Path) -> Grouping:
    if not table_file and not tables_in(folder_of(root)):
        raise DataError(
            f"--group {column} names a column, but {folder_of(root)} has no .csv or .tsv. Name one with --table. "
            r"--group also takes `folder`, or a pattern for the files' names such as '^(\w+?)_'."
        )
    table = Table(Path(table_file).expanduser()) if table_file else find_table(root)
    return Grouping(_look_up(table, column, files, root), f"the column {column} of {table.file.name}")


def group_by_subject_column(table_file: str | Path | None, files: Sequence[Path], root: Path) -> list[Grouping]:
    """Return the subjects from a column such as patient_id, if a table beside the data lists the files."""
    candidates = [Path(table_file).expanduser()] if table_file else tables_in(folder_of(root))
    groupings = []
    for file in candidates:
        with suppress(DataError):  # Nobody has asked for this table, so it may be about something else.
            table = Table(file)
            for column in filter(SUBJECT_COLUMN.fullmatch, table.header):
                subjects = _look_up(table, column, files, root)
                if tells_apart(subjects):
                    groupings.append(Grouping(subjects, f"the column {column} of {file.name}"))
    return groupings


def _look_up(table: Table, column: str, files: Sequence[Path], root: Path) -> Subjects:
    cells = table.column(column)
    if is_stacked(files[0].name):  # The samples of a stack take the rows in order, those for training first.
        sizes = Counter(str(file).rpartition("[")[0] for file in files).values()
        if len(cells) not in accumulate(sizes):
            raise DataError(f"{files[0].parent} stacks {len(files)} samples, but {table.file} has {len(cells)} rows.")
        return cells + [None] * (len(files) - len(cells))
    return [None if row is None else cells[row] for row in rows_of_files(table, files, folder_of(root), column)]


def group_by_dicom_tags(files: Sequence[Path]) -> list[Grouping]:
    """Return the patients of DICOM files. Anonymizing may give all of them one id, and then their studies count."""
    rows = [row for row, file in enumerate(files) if is_dicom(file)]
    if not rows:
        return []
    identities, failures = decode_readable([files[row] for row in rows], read_identity)
    readable = [row for index, row in enumerate(rows) if index not in failures]
    patients: Subjects = [None] * len(files)
    studies: Subjects = [None] * len(files)
    for index, row in enumerate(readable):
        study, _, patient = identities[index].tobytes().decode().partition("\n")
        patients[row] = patient or None
        studies[row] = study or None
    if tells_apart(patients):
        return [Grouping(patients, "DICOM's PatientID")]
    if tells_apart(studies) and len(set(studies) - {None}) < len(readable):
        return [Grouping(studies, "DICOM's StudyInstanceUID")]
    return []


def tells_apart(subjects: Subjects) -> bool:
    return len(set(subjects) - {None}) > 1


def plain_names(files: Sequence[Path], root: Path, class_names: Sequence[str]) -> list[str]:
    """Return the files' paths within `root`, without a suffix and without the folders of splits and classes."""
    passed_over = {*SPLIT_OF_NAME, *(name.lower() for name in class_names)}
    folders = {}
    for folder in {file.parent for file in files}:
        parts = [normalize_name(part) for part in _relative(folder, root).parts]
        folders[folder] = [part for part in parts if part.lower() not in passed_over]
    shared = set.intersection(*map(set, folders.values()))
    starts = {folder: "".join(f"{part}/" for part in parts if part not in shared) for folder, parts in folders.items()}
    return [starts[file.parent] + plain_stem(file) for file in files]


def _relative(path: Path, root: Path) -> Path:
    return path.relative_to(root) if path.is_relative_to(root) else Path(path.name)


def find_copies(samples: Sequence[tuple[Arrays, np.ndarray]]) -> list[int | None]:
    """Return for each sample the index of its first copy, or None. Each split's samples are some rows of an `Arrays`.

    Blank samples are no copies. Otherwise the empty slices of all patients would tie those to one another.
    """
    checksums = np.concatenate([arrays.checksums()[rows] for arrays, rows in samples])
    split_of_sample = np.repeat(np.arange(len(samples)), [len(rows) for _, rows in samples])
    all_rows = np.concatenate([rows for _, rows in samples])
    _, inverse, counts = np.unique(checksums, return_inverse=True, return_counts=True)

    indices_by_contents = defaultdict(list)
    for index in np.flatnonzero(counts[inverse] > 1).tolist():
        arrays, _ = samples[split_of_sample[index]]
        values = arrays[all_rows[index]]
        if values.min() < values.max():
            indices_by_contents[digest(values)].append(index)

    copies: list[int | None] = [None] * len(checksums)
    for indices in indices_by_contents.values():
        if len(indices) > 1:
            for index in indices:
                copies[index] = indices[0]
    return copies
