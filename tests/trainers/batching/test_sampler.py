from accelerate.data_loader import BatchSamplerShard
from hypothesis import given
from hypothesis import strategies as st

from anyrank.trainers.batching.sampler import GlobalBatchSampler

shapes = {
    "samples": st.integers(1, 70),
    "size": st.integers(1, 40),
    "accumulate": st.integers(1, 6),
    "training": st.booleans(),
}


def dealt(samples, size, processes=1, epoch=0, start=0, seed=0, accumulate=1, **settings):
    """Global batches, as lists of parts, as lists of (index, key), put together from what Accelerate deals out."""
    sampler = GlobalBatchSampler(
        samples, size, seed=seed, world_size=processes, accumulation_steps=accumulate, **settings
    )
    sampler.seek(epoch, start)
    ranks = [BatchSamplerShard(sampler, processes, rank, even_batches=False) for rank in range(processes)]
    assert [len(rank) for rank in ranks] == [len(list(rank)) for rank in ranks]
    batches, parts = [], []
    for specs in zip(*ranks, strict=True):
        assert all(spec.indices for spec in specs)
        assert len({(spec.global_batch_size, spec.sync_gradients) for spec in specs}) == 1
        parts.append([pair for t in specs if not t.is_padding for pair in zip(t.indices, t.keys, strict=True)])
        if specs[0].sync_gradients:
            assert sum(map(len, parts)) == specs[0].global_batch_size
            batches, parts = [*batches, parts], []
    assert not parts
    return batches


def flat(batches):
    return [pair for batch in batches for part in batch for pair in part]


@given(processes=st.integers(2, 9), **shapes)
def test_batches_do_not_depend_on_the_processes_and_hold_each_sample_once(processes, samples, size, **settings):
    batches = dealt(samples, size, processes, **settings)
    assert batches == dealt(samples, size, 1, **settings)
    assert sorted(index for index, _ in flat(batches)) == list(range(samples))
    assert len({key for _, key in flat(batches)}) == samples


@given(start=st.integers(0, 10), **shapes)
def test_seeking_skips_whole_batches(start, samples, size, **settings):
    assert dealt(samples, size, 2, start=start, **settings) == dealt(samples, size, 2, **settings)[start:]


@given(samples=st.integers(2, 70), accumulate=st.integers(1, 5), spare=st.integers(0, 9))
def test_no_part_is_a_lone_sample_unless_the_options_ask_for_that(samples, accumulate, spare):
    batches = dealt(samples, 2 * accumulate + spare, accumulate=accumulate, training=True)
    assert min(len(part) for batch in batches for part in batch) >= 2


def test_a_last_batch_of_one_joins_the_one_before_only_in_training():
    assert [len(batch[0]) for batch in dealt(9, 4, training=True)] == [4, 5]
    assert [len(batch[0]) for batch in dealt(9, 4, training=False)] == [4, 4, 1]


def test_order_and_keys_change_with_seed_and_epoch():
    first = flat(dealt(50, 8, training=True))
    for other in (flat(dealt(50, 8, training=True, epoch=1)), flat(dealt(50, 8, training=True, seed=1))):
        assert [index for index, _ in other] != [index for index, _ in first]
        assert not {key for _, key in other} & {key for _, key in first}
