"""A run's copy of its recipe's source, and what has changed since.

recipe-source/net.py             the recipe's file, and those of the user's own modules that it imports
recipe-source/network.json       a description of each layer, and a checksum of each method of the user's modules
recipe-source/until-step-120/    the same, as it was before an edit that a resumed run went on with
"""

import difflib
import json
import operator
import re
import shlex
from itertools import takewhile
from pathlib import Path

from ..errors import UsageError
from ..privacy import HIDDEN
from ..recipe import Source
from .run_folder import RECIPE_SOURCE, RunFolder

NETWORK = "network.json"
EARLIER = "until-step-"
MAX_NAMED_EDITS = 5
MAX_QUOTED_LENGTH = 100


def read_source(folder: Path) -> Source | None:
    """Return None if the run has no copy, as a zoo model's has not."""
    root = folder / RECIPE_SOURCE
    if not (root / NETWORK).is_file():
        return None
    try:
        files = {file.relative_to(root).as_posix(): file for file in sorted(root.rglob("*.py"))}
        texts = {name: file.read_text("utf-8") for name, file in files.items() if not name.startswith(EARLIER)}
        return Source(texts, dict(json.loads((root / NETWORK).read_bytes())))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"The run's copy of its recipe, in {root}, is damaged: {error}") from None


def write_source(folder: RunFolder, source: Source, step: int) -> None:
    """Keep `source` as the run's current one. If the steps so far were trained with another, that is kept too."""
    earlier = read_source(folder.path)
    if earlier == source:
        return
    if earlier and step and not (folder.path / RECIPE_SOURCE / f"{EARLIER}{step}" / NETWORK).exists():
        _write_into(folder, f"{RECIPE_SOURCE}/{EARLIER}{step}", earlier)
    for name in earlier.files.keys() - source.files.keys() if earlier else ():
        (folder.path / RECIPE_SOURCE / name).unlink()
    _write_into(folder, RECIPE_SOURCE, source)


def _write_into(folder: RunFolder, place: str, source: Source) -> None:
    for name, text in source.files.items():
        folder.write(f"{place}/{name}", text)
    folder.write(f"{place}/{NETWORK}", json.dumps(source.network, indent=1) + "\n")


def describe_edits(stored: Source | None, current: Source | None) -> str:
    """Name the lines that differ, or return "" if none does."""
    if stored is None or current is None:
        return ""
    # The recipe's own file may have been renamed.
    removed = [name for name in stored.files if name not in current.files]
    added = [name for name in current.files if name not in stored.files]
    old_names = {name: name for name in stored.files} | dict(zip(added, removed, strict=False))

    edits = []
    for name, text in current.files.items():
        if name in old_names:
            edits += _edits_of(name, stored.files[old_names[name]].splitlines(), text.splitlines())
    more = f"; and {len(edits) - MAX_NAMED_EDITS} more" if len(edits) > MAX_NAMED_EDITS else ""
    return "; ".join(edits[:MAX_NAMED_EDITS]) + more


def _edits_of(name: str, old: list[str], new: list[str]) -> list[str]:
    if old == new:
        return []
    edits = []
    for kind, old_start, old_stop, new_start, new_stop in difflib.SequenceMatcher(None, old, new).get_opcodes():
        before = _without_comments(old[old_start:old_stop])
        after = _without_comments(new[new_start:new_stop])
        if kind != "equal" and not _is_same_but_for_secrets(before, after):
            common = sum(1 for _ in takewhile(bool, map(operator.eq, before, after)))
            start = max(0, common - MAX_QUOTED_LENGTH // 2)
            edits.append(f"{name}:{new_start + 1} has {_quote(after, start)} in place of {_quote(before, start)}")
    return edits


def _is_same_but_for_secrets(first: str, second: str) -> bool:
    """A job hides the secrets that it was given, and another job may not know them."""
    pairs = [(first, second), (second, first)]
    return any(re.fullmatch(r"\S+".join(map(re.escape, hidden.split(HIDDEN))), text) for hidden, text in pairs)


def _without_comments(lines: list[str]) -> str:
    return " ".join(line.strip() for line in lines if line.strip() and not line.strip().startswith("#"))


def _quote(text: str, start: int) -> str:
    stop = start + MAX_QUOTED_LENGTH
    return f"`{'...' * (start > 0)}{text[start:stop]}{'...' * (stop < len(text))}`" if text else "nothing"


def remark_on_edits(folder: Path, stored: Source | None, current: Source | None, *, is_named: bool) -> str | None:
    """For a command that uses a run's weights: return a warning that names the edits since the run, if there are any.

    Old weights mean nothing in another network. So an edit of the network is refused, unless the user has named
    the recipe for this command.
    """
    edits = describe_edits(stored, current)
    if not edits:
        return None
    assert stored
    assert current
    changed = [part for part, text in stored.network.items() if current.network.get(part, text) != text]
    copy = shlex.quote(str(folder / RECIPE_SOURCE))
    if changed and not is_named:
        raise UsageError(
            f"These weights were trained in another network, since {changed[0]} has been edited: {edits}.\n"
            f"The run's own copy of the recipe is in {copy}. Say with --model FILE.py:FUNCTION which to use, "
            "that copy or the edited file."
        )
    return f"The recipe has been edited since the run: {edits}. The run's own copy is in {copy}."
