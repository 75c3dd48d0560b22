import pytest
import torch

from anyrank.trainers.batching import bursts


@pytest.mark.parametrize(
    ("values", "may_load_ahead", "loaded"), [(1, True, 32), (2**20, True, 4), (2**23, True, 1), (1, False, 1)]
)
def test_a_burst_is_bounded_and_keeps_the_order(values, may_load_ahead, loaded, monkeypatch):
    monkeypatch.setattr(bursts, "BURST_SECONDS", 60)
    numbers = iter(range(40))
    batches = ((number, torch.empty(values)) for number in numbers)
    in_bursts = bursts.in_bursts(batches, lambda batch: batch, may_load_ahead=may_load_ahead)
    next(in_bursts)
    assert next(numbers) == loaded
    assert [number for (number, _), _ in in_bursts] == [number for number in range(1, 40) if number != loaded]
