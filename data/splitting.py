"""Choosing the training samples that are held out for validation: a seeded share of them, or one fold.

A resumed run needs the same choice, so these functions must never change their results. They use RandomState, which
gives the same numbers in every NumPy version.
"""

import heapq
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from .errors import DataError

Fold = tuple[int, int]  # The fold's number, which counts from 1, and the number of folds.
# For each sample, a value that it shares with those that must stay with it, or None if it has no such samples.
Links = Sequence[Hashable | None]

FOLD_SEED = 0  # This is not the run's seed, so that a fold means the same samples in every run.


def choose_validation(
    num_samples: int,
    val_fraction: float,
    seed: int,
    *,
    fold: Fold | None = None,
    groups: np.ndarray | None = None,
    links: Sequence[Links] = (),
    labels: np.ndarray | None = None,
    group_word: str = "subject",
) -> np.ndarray:
    """Return a boolean mask of the samples that are held out: a `fold`, or else `val_fraction` of the `groups`.

    Samples with the same entry in `groups` stay together, and without them each sample is a group. `links` tie groups
    to one another, as copies of an image do. With class `labels`, a fraction never takes all samples of a class.
    """
    if not fold and not val_fraction:
        return np.zeros(num_samples, bool)
    unit = "sample" if groups is None else group_word
    group_of_sample = _number(np.arange(num_samples) if groups is None else groups)
    cluster_of_sample = join_groups(group_of_sample, links)
    if fold:
        return _choose_fold(group_of_sample, cluster_of_sample, fold, unit)
    return _choose_fraction(group_of_sample, cluster_of_sample, val_fraction, seed, labels, unit)


def join_groups(group_of_sample: np.ndarray, links: Sequence[Links]) -> np.ndarray:
    """Return the number of each sample's cluster: its group and all that are linked to it, even through others."""
    parent: dict[int, int] = {}

    def find_root(group: int) -> int:
        path = []
        while group in parent:
            path.append(group)
            group = parent[group]
        parent.update(dict.fromkeys(path, group))
        return group

    groups = group_of_sample.tolist()
    for values in links:
        first_group_of: dict[Hashable, int] = {}
        for group, value in zip(groups, values, strict=True):
            if value is not None:
                low, high = sorted([find_root(group), find_root(first_group_of.setdefault(value, group))])
                if low != high:
                    parent[high] = low
    return _number(np.array([find_root(group) for group in groups])) if parent else group_of_sample


def _number(values: np.ndarray) -> np.ndarray:
    """Return the index of each value among the sorted, distinct ones."""
    return np.unique(values, return_inverse=True)[1]


def _choose_fraction(
    group_of_sample: np.ndarray,
    cluster_of_sample: np.ndarray,
    val_fraction: float,
    seed: int,
    labels: np.ndarray | None,
    unit: str,
) -> np.ndarray:
    """Go through the groups in a seeded order, and hold out the cluster of each until there are enough."""
    num_groups = int(group_of_sample.max(initial=-1)) + 1
    num_wanted = max(1, round(num_groups * val_fraction))
    cluster_of_group = np.empty(num_groups, np.int64)
    cluster_of_group[group_of_sample] = cluster_of_sample
    groups_in_cluster = np.bincount(cluster_of_group)
    order = cluster_of_group[np.random.RandomState(seed).permutation(num_groups)]
    # A cluster that is larger than the whole share is the last resort.
    order = order[np.argsort(np.maximum(groups_in_cluster[order], num_wanted), kind="stable")]

    if labels is None:
        labels = np.zeros_like(group_of_sample)
    left_in_class = np.bincount(labels).tolist()
    labels_by_cluster = labels[np.argsort(cluster_of_sample, kind="stable")].tolist()
    starts = [0, *np.cumsum(np.bincount(cluster_of_sample)).tolist()]

    chosen: list[int] = []
    num_chosen = 0
    for cluster in dict.fromkeys(order.tolist()):
        if num_chosen >= num_wanted or (chosen and groups_in_cluster[cluster] > num_wanted):
            break
        counts = Counter(labels_by_cluster[starts[cluster] : starts[cluster + 1]])
        if all(count < left_in_class[label] for label, count in counts.items()):
            chosen.append(cluster)
            num_chosen += groups_in_cluster[cluster]
            for label, count in counts.items():
                left_in_class[label] -= count

    if not chosen or num_wanted >= num_groups:
        reason = ", since each class needs some to train on" if len(left_in_class) > 1 else ""
        raise DataError(
            f"{_describe_clusters(cluster_of_sample, group_of_sample, unit)} are too few to hold some out "
            f"for validation{reason}. Add data, or lower --val-fraction."
        )
    return np.isin(cluster_of_sample, chosen)


def _choose_fold(group_of_sample: np.ndarray, cluster_of_sample: np.ndarray, fold: Fold, unit: str) -> np.ndarray:
    """Every sample is in exactly one of the folds."""
    number, num_folds = fold
    if num_folds < 2 or not 1 <= number <= num_folds:
        raise DataError(f"There is no fold {number}/{num_folds}. Folds count from 1, and there are at least 2.")
    sizes = np.bincount(cluster_of_sample)
    if len(sizes) < num_folds:
        raise DataError(
            f"{_describe_clusters(cluster_of_sample, group_of_sample, unit)} are too few for "
            f"--fold {number}/{num_folds}, since each fold needs at least one. Add data, or use fewer folds."
        )
    return _assign_folds(sizes, num_folds)[cluster_of_sample] == number - 1


def _describe_clusters(cluster_of_sample: np.ndarray, group_of_sample: np.ndarray, unit: str) -> str:
    num_clusters = len(np.unique(cluster_of_sample))
    if num_clusters < len(np.unique(group_of_sample)):
        return f"{num_clusters} training {unit}(s), when copies count as one,"
    return f"{num_clusters} training {unit}(s)"


def _assign_folds(sizes: np.ndarray, num_folds: int) -> np.ndarray:
    """Return the index of each group's fold.

    As in scikit-learn's GroupKFold, the largest groups go first, each to the fold that has the fewest samples so far.
    """
    # Groups of equal size are shuffled, since files are often sorted by class or by hospital.
    shuffled = np.random.RandomState(FOLD_SEED).permutation(len(sizes))
    largest_first = shuffled[np.argsort(-sizes[shuffled], kind="stable")]

    fold_of_group = np.empty(len(sizes), np.int64)
    folds = [(0, index) for index in range(num_folds)]  # This is a heap of each fold's size and index.
    for group in largest_first.tolist():
        size, index = folds[0]
        fold_of_group[group] = index
        heapq.heapreplace(folds, (size + int(sizes[group]), index))
    return fold_of_group
