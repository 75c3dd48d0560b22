"""Validating without the random transforms of training, on samples that were split off from the training set."""

from contextlib import suppress
from copy import copy
from typing import Any, NamedTuple

import torch
from torch.utils.data import Subset

from anyrank.trainers.batching.batch import MicroBatchDataset
from anyrank.trainers.batching.dataset_state import preserve_own_generators
from anyrank.trainers.batching.nested import tensors_in
from anyrank.trainers.batching.sampler import MicroBatchSpec, evenly_spaced
from anyrank.trainers.recipe import Collate
from anyrank.trainers.state.fingerprint import fingerprint

COMPARED_SAMPLES = 8
TRANSFORM_ATTRIBUTES = ("transform", "transforms")  # These are the names in torchvision, timm and MONAI.

AUGMENTED = (
    "The validation samples are split off from `train`, and its dataset or collate function changes them at random, "
    "so the scores are those of augmented samples. Give the recipe the same samples without that as `unaugmented=`, "
    "or move the random transforms into `augment`."
)
LIKE_TEST = (
    "The validation samples are split off from `train`, which changes them at random. So they get the transform and "
    "the collate function of `test` instead. To choose others, give the recipe `unaugmented=`."
)


class Loading(NamedTuple):
    dataset: Any
    collate: Collate | None

    def is_random(self) -> bool:
        """Whether two seeds give different batches."""
        indices = evenly_spaced(len(self.dataset), COMPARED_SAMPLES)
        with suppress(Exception), preserve_own_generators(self.dataset):  # The run itself will meet any error again.
            samples = MicroBatchDataset(self.dataset, torch.float32, self.collate)
            batches = [samples.__getitems__(MicroBatchSpec.from_indices(indices, seed)).data for seed in (0, 1)]
            return fingerprint(tensors_in(batches[0])) != fingerprint(tensors_in(batches[1]))
        return False


def loaded_like_test(val: Subset[Any], test: Loading) -> Loading | None:
    """Return the same samples with the transform and the collate function of a test set of their class."""
    if type(test.dataset) is not type(val.dataset):
        return None
    dataset = copy(val.dataset)
    for name in TRANSFORM_ATTRIBUTES:
        if name in getattr(test.dataset, "__dict__", {}):
            setattr(dataset, name, getattr(test.dataset, name))
    loading = Loading(Subset(dataset, val.indices), test.collate)
    return None if loading.is_random() else loading
