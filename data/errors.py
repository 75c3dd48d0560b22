"""The error that readers raise, and helpers that format their messages."""

from collections import Counter
from collections.abc import Iterable, Sequence


class DataError(ValueError):
    """The data cannot be used as it is. The message names the files, the cause and the fix."""


def listing(lines: Sequence[object], most: int = 50) -> str:
    """Return the first `most` of `lines` as an indented list, to append to a message."""
    shown = list(lines[:most])
    if len(lines) > most:
        shown.append(f"and {len(lines) - most} more")
    return "".join(f"\n  {line}" for line in shown)


def remark_on(names: Sequence[str], what: str, most: int = 5) -> list[str]:
    """Return a list with one remark on `names`, or an empty list if there are no names."""
    if not names:
        return []
    shown = ", ".join(names[:most])
    if len(names) > most:
        shown += f" and {len(names) - most} more"
    return [f"{len(names)} {what}: {shown}."]


def format_counts(values: Iterable[str], most: int = 6) -> str:
    """Return the most common values with their counts, such as "28x28 (900), 32x32 (100)"."""
    counts = Counter(values)
    shown = [f"{value} ({count:,})" for value, count in counts.most_common(most)]
    if len(counts) > most:
        shown.append(f"and {len(counts) - most} more")
    return ", ".join(shown)


def reason_for(error: Exception) -> str:
    """Return an error's text. For an `OSError`, this leaves out the error number and the path."""
    return str(getattr(error, "strerror", None) or error)
