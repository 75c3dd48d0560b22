"""Choosing the training samples that are held out for validation: a seeded share of them, or one fold.

Samples with the same entry in `groups` stay together. A resumed run needs the same choice, so these functions must
never change their results. They use RandomState, which gives the same numbers in every NumPy version.
"""

import heapq

import numpy as np

from .errors import DataError

Fold = tuple[int, int]  # The fold's number, which counts from 1, and the number of folds.

FOLD_SEED = 0  # This is not the run's seed, so that a fold means the same samples in every run.


def choose_fraction(
    num_samples: int, val_fraction: float, seed: int, groups: np.ndarray | None, group_word: str = "subject"
) -> np.ndarray:
    """Return a boolean mask of the samples that are held out: `val_fraction` of the groups, chosen by `seed`."""
    unit = "sample" if groups is None else group_word
    group_of_sample, sizes = _number_groups(num_samples, groups)
    num_groups = len(sizes)
    num_val_groups = max(1, round(num_groups * val_fraction))
    if num_val_groups >= num_groups:
        raise DataError(
            f"{num_groups} training {unit}(s) are too few to hold some out "
            "for validation. Add data, or lower --val-fraction."
        )
    order = np.random.RandomState(seed).permutation(num_groups)
    return np.isin(group_of_sample, order[:num_val_groups])


def choose_fold(num_samples: int, fold: Fold, groups: np.ndarray | None, group_word: str = "subject") -> np.ndarray:
    """Return a boolean mask of the samples in `fold`. Every sample is in exactly one of the folds."""
    number, num_folds = fold
    if num_folds < 2 or not 1 <= number <= num_folds:
        raise DataError(f"There is no fold {number}/{num_folds}. Folds count from 1, and there are at least 2.")
    unit = "sample" if groups is None else group_word
    group_of_sample, sizes = _number_groups(num_samples, groups)
    if len(sizes) < num_folds:
        raise DataError(
            f"{len(sizes)} training {unit}(s) are too few for --fold {number}/{num_folds}, since each fold needs "
            "at least one. Add data, or use fewer folds."
        )
    fold_of_group = _assign_folds(sizes, num_folds)
    return fold_of_group[group_of_sample] == number - 1


def _number_groups(num_samples: int, groups: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each sample's group, and the size of each group. Without groups, each sample is one."""
    if groups is None:
        groups = np.arange(num_samples)
    _, group_of_sample, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    return group_of_sample, sizes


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
