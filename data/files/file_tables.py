"""Finding the table that lies beside some files, and each file's row in it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePath

from ..errors import DataError
from ..folders import entries, normalize_name
from ..formats.tables import SUFFIXES, Table, read_text

ANY_SUFFIX = re.compile(r"\.[a-zA-Z]\w{1,5}(\.gz)?$")
SUBJECT_COLUMN = re.compile(r"(patient|subject|participant|lesion)[-_ ]?(id)?", re.IGNORECASE)


def plain_stem(file: PurePath) -> str:
    """Return a file's name without a suffix such as .png or .nii.gz. A name such as 1.2.840.7 stays whole."""
    return normalize_name(ANY_SUFFIX.sub("", file.name))


def tables_in(folder: Path) -> list[Path]:
    return [file for file in entries(folder) if file.suffix.lower() in SUFFIXES and file.is_file()]


def find_table(root: Path) -> Table:
    """Return the table beside the data. `root` is the data's folder, or its only file."""
    folder = folder_of(root)
    files = tables_in(folder)
    preferred = [file for file in files if file.stem.lower() in ("participants", root.stem.lower())]
    files = preferred or files
    if len(files) != 1:
        raise DataError(f"Found {len(files)} tables of subjects (.csv or .tsv) in {folder}. Name one with --table.")
    return Table(files[0])


def folder_of(root: Path) -> Path:
    return root if root.is_dir() else root.parent


def find_row(path: PurePath, stem: str, row_of_id: Mapping[str, int]) -> int | None:
    """Return the row with the most specific of the ids that a table might use for the file at the relative `path`."""
    for name in _possible_ids(path, stem):
        row = row_of_id.get(normalize_name(name))
        if row is not None:
            return row
    return None


def _possible_ids(path: PurePath, stem: str) -> Iterator[str]:
    yield path.as_posix()
    yield path.name
    for name in (stem, *reversed(path.parts[:-1])):
        word_ends = [match.start() for match in re.finditer(r"[-_. ]|$", name)]
        for end in reversed(word_ends):
            yield name[:end]
            yield name[:end].removeprefix("sub-")


class FileIndex:
    """Finds the file that a cell names: by its name with or without the suffix, and by any folders before that."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.files = files
        self.suffixes = tuple({file.suffix.lower() for file in files if file.suffix[1:].isalpha()})
        self.by_name: dict[str, list[int]] = {}
        for index, file in enumerate(files):
            for name in {normalize_name(file.name), plain_stem(file)}:
                self.by_name.setdefault(name, []).append(index)

    def find(self, cell: str) -> list[int]:
        """Return the indices of the files that fit `cell` best. There are several if it is ambiguous."""
        *folders, name = _split_path(cell)
        found = self.by_name.get(name, [])
        for depth, folder in enumerate(reversed(folders), start=2):
            if len(found) <= 1:
                break
            found = [index for index in found if self._part(index, depth) == folder] or found
        return found

    def names_a_file(self, cell: str) -> bool:
        """Return whether `cell` is the name of one of the files, or of such a file that is missing."""
        return _split_path(cell)[-1] in self.by_name or cell.lower().endswith(self.suffixes)

    def is_mentioned_in(self, text_file: Path) -> bool:
        words = re.split(r"[\s,;]+", read_text(text_file))
        return any(self.names_a_file(word.strip('"')) for word in words if not word.isdecimal())

    def _part(self, index: int, depth: int) -> str | None:
        parts = self.files[index].parts
        return normalize_name(parts[-depth]) if depth <= len(parts) else None

    def naming_column(self, table: Table) -> int | None:
        """Return the column that names the most files, or None if none names any."""
        counts = []
        for title, *cells in zip(table.header, *table.rows, strict=True):
            named = [cell for cell in set(cells) if _split_path(cell)[-1] in self.by_name]
            # A column of row numbers fits files that are numbered. It has no title, and its cells have no suffix.
            counts.append((sum("." in cell for cell in named), len(named), bool(title)))
        best = max(range(len(counts)), key=counts.__getitem__)
        return best if counts[best][1] else None


def _split_path(cell: str) -> list[str]:
    return normalize_name(cell).replace("\\", "/").split("/")


def rows_of_files(table: Table, files: Sequence[Path], root: Path, column: str) -> list[int | None]:
    """Return each file's row: the one that names it, or else the one with an id that its name starts with.

    Rows that fit the same file must agree in `column`.
    """
    index = FileIndex(files)
    naming_column = index.naming_column(table)
    if naming_column is None:
        row_of_id = table.index([column])
        paths = [file.relative_to(root) if file.is_relative_to(root) else file for file in files]
        return [find_row(path, plain_stem(path), row_of_id) for path in paths]

    cells = table.column(column)
    rows: list[int | None] = [None] * len(files)
    for row, row_cells in enumerate(table.rows):
        for file in index.find(row_cells[naming_column]):
            first_row = rows[file]
            if first_row is not None and cells[first_row] != cells[row]:
                raise DataError(f"{table.file} has rows for {row_cells[naming_column]!r} that disagree in {column!r}.")
            rows[file] = row
    return rows
