"""Warnings about a run's scores. A classifier that has learned nothing would otherwise end like any other run."""

import math
import random
from collections import Counter
from collections.abc import Mapping, Sized
from typing import Any

from anyrank.trainers.batching.rng import fork_global_rngs, seed_global_rngs
from anyrank.trainers.batching.stream import Stream
from anyrank.trainers.hooks import Hook, Outcome
from anyrank.trainers.progress import Scores
from anyrank.trainers.recipe import Recipe, SizedDataset
from anyrank.trainers.trainer import Trainer

ACCURACY_NAMES = ("accuracy", "acc")
LABEL_NAMES = ("label", "labels", "target", "targets", "y", "class")
MIN_SAMPLES = 50  # With fewer validation samples, even a useful classifier can hardly be told from guessing.
MAX_LABELS_READ = 500
STANDARD_ERRORS = 2.33  # Guessing exceeds its mean by more than this in one run out of a hundred.


class ScoreChecks(Hook):
    def on_period_end(self, trainer: Trainer, val: Scores, *, is_best: bool) -> None:
        name = trainer.recipe.monitor
        if name in val and math.isnan(val[name]):
            trainer.warn(
                "nan-score",
                f"The monitored score {name!r} is NaN, so such an epoch is never chosen as the best, and early "
                "stopping cannot work. A mean over no samples is NaN: return counts from `metrics`, and divide in "
                "`summarize`.",
            )

    def on_end(self, trainer: Trainer, outcome: Outcome) -> None:
        is_judged = outcome.status == "done" and trainer.distributed.is_main
        warning = chance_warning(trainer.recipe, outcome.val) if is_judged else None
        if warning:
            trainer.warn("chance", warning)


def chance_warning(recipe: Recipe, scores: Mapping[str, float]) -> str | None:
    """Return a warning if the accuracy among the final validation `scores` is no better than guessing."""
    try:
        return _compare_with_chance(recipe, scores)
    except Exception:  # A user's dataset can raise anything, and mere advice must not fail a finished run.
        return None


def _compare_with_chance(recipe: Recipe, scores: Mapping[str, float]) -> str | None:
    names = [name for name in scores if name.lower() in ACCURACY_NAMES]
    if not names or recipe.val is None or isinstance(recipe.val, Stream) or len(recipe.val) < MIN_SAMPLES:
        return None
    accuracy = float(scores[names[0]])
    if accuracy > 1:  # It is given in percent.
        accuracy /= 100

    chance = _chance_from_classes(recipe.facts.get("classes")) or _chance_from_labels(recipe.val)
    if chance is None:
        return None
    standard_error = math.sqrt(chance * (1 - chance) / len(recipe.val))
    best_guess = chance + STANDARD_ERRORS * standard_error
    if best_guess >= 1:  # Nearly all samples have one class, so not even a perfect score would stand out.
        return None
    if math.isnan(accuracy) or accuracy > best_guess:
        return None
    return (
        f"The validation accuracy of {accuracy:.3f} is no better than chance, which is {chance:.3f}. Try a lower or "
        "a higher --lr, more --epochs or another --seed, and check that the labels belong to their samples."
    )


def _chance_from_classes(classes: object) -> float | None:
    """`classes` is a list of their names, or their number."""
    count = len(classes) if isinstance(classes, Sized) else classes
    if isinstance(count, int) and count > 1:
        return 1 / count
    return None


def _chance_from_labels(dataset: SizedDataset) -> float | None:
    """Return the share of the most common label, which is the accuracy of always answering with that label."""
    # Evenly spaced samples could all have one label, if the labels repeat in a cycle.
    indices = random.Random(0).sample(range(len(dataset)), min(len(dataset), MAX_LABELS_READ))
    counts: Counter[int] = Counter()
    with fork_global_rngs():  # The dataset's transforms may draw random numbers.
        seed_global_rngs(0)
        for index in indices:
            label = _label_of(dataset[index])
            if label is None:
                return None
            counts[label] += 1
    return max(counts.values()) / len(indices)


def _label_of(sample: Any) -> int | None:
    """Return the first single whole number that follows a sample's input, or that has the name of a label."""
    if isinstance(sample, Mapping):
        candidates = [sample[name] for name in LABEL_NAMES if name in sample]
    elif isinstance(sample, tuple | list):
        candidates = list(sample[1:])
    else:
        candidates = [getattr(sample, name) for name in LABEL_NAMES if hasattr(sample, name)]

    for candidate in candidates:
        is_single_element = hasattr(candidate, "shape") and math.prod(candidate.shape) == 1
        value = candidate.item() if is_single_element else candidate
        if isinstance(value, int | float) and float(value).is_integer():
            return int(value)
    return None
