"""What anyrank takes from a recipe's DataLoader: its dataset, its order, its batches and its workers."""

from dataclasses import replace
from typing import Any

from torch.utils import data

from anyrank.trainers import Options, UsageError
from anyrank.trainers.batching.user_sampler import UserSampler
from anyrank.trainers.recipe import Batching

from .getitems import BatchesAsSamples, makes_batches, with_single_samples

# These visit every sample once in an epoch, so the loop's own order, shuffled or not, takes their place.
PLAIN_SAMPLERS = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)


def dataset_of_loader(name: str, loader: data.DataLoader[Any], seed: int) -> Any:
    if loader.batch_sampler is None:
        raise UsageError(
            f"The DataLoader of `{name}` has batch_size=None, so its dataset makes the batches, and they could not "
            "be shared out among the ranks. Let the dataset give single samples, and join them in `collate_fn`."
        )
    dataset = BatchesAsSamples(loader.dataset) if makes_batches(loader) else with_single_samples(loader.dataset)
    sampler = _user_sampler(loader, seed)
    if sampler is None and type(loader.sampler) is data.SubsetRandomSampler:
        return data.Subset(dataset, [int(index) for index in loader.sampler.indices])
    if sampler is None or name == "train":
        return dataset
    return data.Subset(dataset, sampler.order(0).indices.tolist())  # Every validation scores the same samples.


def batching_of(loader: data.DataLoader[Any], options: Options) -> Batching:
    sampler = _user_sampler(loader, options.seed)
    batching = Batching(sampler=sampler, workers=loader.num_workers or None, worker_init_fn=loader.worker_init_fn)
    if sampler and sampler.yields_batches:
        return batching

    batches: Any = loader.batch_sampler
    keeps_order = type(batches.sampler) is data.SequentialSampler or not getattr(batches.sampler, "shuffle", True)
    shuffle = bool(sampler) or not keeps_order
    return replace(batching, batch_size=batches.batch_size, drop_last=batches.drop_last, shuffle=shuffle)


def _user_sampler(loader: data.DataLoader[Any], seed: int) -> UserSampler | None:
    """Return the sampler to follow, or None if the loop's own order can take its place."""
    if isinstance(loader.dataset, data.IterableDataset):
        return None
    batch_sampler: Any = loader.batch_sampler
    if type(batch_sampler) is not data.BatchSampler:
        return UserSampler(batch_sampler, yields_batches=True, seed=seed)

    sampler: Any = batch_sampler.sampler
    if type(sampler) is data.SubsetRandomSampler and sampler is loader.sampler:
        return None
    is_plain = type(sampler) in PLAIN_SAMPLERS and not getattr(sampler, "replacement", False)
    if is_plain and (type(sampler) is data.DistributedSampler or len(sampler) == len(loader.dataset)):  # type: ignore[arg-type]
        return None
    return UserSampler(sampler, yields_batches=False, seed=seed)
