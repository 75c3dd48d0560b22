"""A TensorDataset is indexed a whole batch at a time, which must give what its own indexing gives."""

import pytest
import torch
from torch.utils.data import TensorDataset

from anyrank.trainers.batching.batch import MicroBatchDataset
from anyrank.trainers.batching.sampler import GlobalBatchSampler


@pytest.mark.parametrize("indices", [[3, 0, 3], [-1, 2, -5]])
def test_a_batch_is_a_tuple_of_the_rows_in_their_memory_format(indices):
    images = torch.randn(5, 2, 3, 3).to(memory_format=torch.channels_last)
    dataset = TensorDataset(images, torch.arange(5))
    spec = next(iter(GlobalBatchSampler(5, 3, seed=0, training=True)))._replace(indices=indices)
    batch = MicroBatchDataset(dataset, torch.float32).fetch(spec, torch.device("cpu")).data
    assert type(batch) is tuple
    torch.testing.assert_close(batch, dataset[indices], check_stride=True)
