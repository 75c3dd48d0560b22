"""Telling from the names of files that several of them show one subject, such as the slices of a patient's scan."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np

Subjects = list[str | None]  # Each file's subject, or None where it is not known.

PERSON = re.compile(
    r"(?:(?<![a-z])(?:patient|subject|subj|sub|participant|person|case|user)|(?<![^/])(?:p|pt|pat))[-_ ]?(\d+)(?!\d)"
    r"(?![a-f]+\d[a-f\d]{4})",  # This would be the start of a hash.
    re.IGNORECASE,
)
PIECE = re.compile(r"(?<![a-z])(?:(?:slice|frame|tile|patch|crop|aug|copy)[-_ ]?|s|sl|z)\d+(?![a-z\d])", re.IGNORECASE)
ROBOFLOW_ENDING = re.compile(r"(_[a-zA-Z]+)?\.rf\.[0-9a-f]+$")  # Its augmented copies of an image differ only in this.
WORD_WITH_DIGIT = re.compile(r"[^-_ ./()]*\d[^-_ ./()]*")
LAST_NUMBER = re.compile(r"\d+\D*$")
YEAR = re.compile(r"(?<!\d)(19|20)\d\d$")
LONG_NUMBER = re.compile(r"\d{3}$")

MAX_ID_WORDS = 4
MIN_SETS = 5  # Fewer sets of files are more likely sites or kinds than subjects.
COMPARED_PAIRS = 200
ALIKE_RATIO = 0.6


def subjects_by_name(names: Sequence[str], labels: Sequence[int], pixels: Callable[[int], np.ndarray]) -> Subjects:
    """Return the subject that each name shows, if any. `names` are paths without a suffix or the class's folder.

    A name may call its subject one, as patient07_left does. Or it starts with an id, as 0006_n0_s1 does. Where the
    names leave that open, as smith_01 and terrier_01 do, the `pixels` of a sample and the next one decide.
    """
    originals = [ROBOFLOW_ENDING.sub("", name) for name in names]
    if originals != list(names):
        rows = list({name: row for row, name in enumerate(originals)}.values())
        distinct = [originals[row] for row in rows]
        found = subjects_by_name(distinct, [labels[row] for row in rows], lambda index: pixels(rows[index]))
        subject_of = dict(zip(distinct, found, strict=True))
        return [subject_of[name] or name for name in originals]

    subjects: Subjects = [match[0].lower() if (match := PERSON.search(name)) else None for name in names]
    if not _has_sets(subjects, labels):
        subjects = [None] * len(names)

    # The others may follow a scheme of their own, as when the healthy subjects come from another source.
    others = [name if subject is None else "" for name, subject in zip(names, subjects, strict=True)]
    for starts in _possible_starts(others):
        if _has_sets(starts, labels) and _are_subjects(starts, others, pixels):
            return [subject or start for subject, start in zip(subjects, starts, strict=True)]
    return subjects


def _possible_starts(names: Sequence[str]) -> Iterator[Subjects]:
    """Yield ways to cut the names in two, the widest sets first: after a word with a digit, or before the end."""
    ends = [[match.end() for match in WORD_WITH_DIGIT.finditer(name) if match.end() < len(name)] for name in names]
    for word in range(min(MAX_ID_WORDS, max(map(len, ends), default=0))):
        yield [name[: end[word]] if word < len(end) else None for name, end in zip(names, ends, strict=True)]
    for pattern in (PIECE, LAST_NUMBER):
        matches = [pattern.search(name) for name in names]
        yield [(match.string[: match.start()] or None) if match else None for match in matches]


def _has_sets(subjects: Subjects, labels: Sequence[int]) -> bool:
    """Return whether there are several subjects, which have several files, and are not just the classes."""
    sizes = Counter((subject, label) for subject, label in zip(subjects, labels, strict=True) if subject)
    num_classes = len({label for _, label in sizes})
    num_subjects = len({subject for subject, _ in sizes})
    return num_subjects > 1 and len(sizes) > num_classes and max(sizes.values()) > 1


def _are_subjects(starts: Subjects, names: Sequence[str], pixels: Callable[[int], np.ndarray]) -> bool:
    rows_of_start = defaultdict(list)
    for row, start in enumerate(starts):
        if start:
            rows_of_start[start].append(row)
    endings = [name.removeprefix(start) for name, start in zip(names, starts, strict=True) if start]
    if 2 * len(endings) <= sum(map(bool, names)):
        return False

    has_many_sets = len(rows_of_start) >= MIN_SETS
    are_ids = all(start[-1].isalnum() for start in rows_of_start) and not all(map(YEAR.search, rows_of_start))
    if 2 * sum(bool(PIECE.search(ending)) for ending in endings) > len(endings):
        are_whole_names = all(PIECE.match(ending) for ending in endings)
        return has_many_sets or are_whole_names or all(map(LONG_NUMBER.search, rows_of_start))
    endings_repeat = 2 * len(set(endings)) <= len(endings)
    if has_many_sets and are_ids and endings_repeat:
        return True
    return has_many_sets and endings_repeat and _look_alike(list(rows_of_start.values()), pixels)


def _look_alike(sets: list[list[int]], pixels: Callable[[int], np.ndarray]) -> bool:
    """Return whether a sample is much closer to the next one in its set than to a sample of the next set."""
    within = []
    between = []
    triples = [
        (row, next_row, other[index % len(other)])
        for rows, other in pairwise([*sets, sets[0]])
        for index, (row, next_row) in enumerate(pairwise(rows))
    ]
    for triple in triples[:: 1 + len(triples) // COMPARED_PAIRS]:
        sample, neighbor, stranger = (pixels(row).astype(np.float64) for row in triple)
        if not sample.shape == neighbor.shape == stranger.shape:  # Lists of events cannot be compared in this way.
            return False
        within.append(np.std(sample - neighbor))
        between.append(np.std(sample - stranger))
    return bool(within) and bool(np.median(within) < ALIKE_RATIO * np.median(between))
