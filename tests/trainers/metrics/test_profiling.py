"""--profile. These tests plant delays far longer than a step, and look only at which share gets them."""

import gzip
import json
import re
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from jobs import largest_gap, train, weights
from torch.autograd import DeviceType
from torch.utils.data import default_collate
from toys import TOY, rank, toy, toy_loss

from anyrank.trainers.metrics.profiling import STEP_LABEL, split_time

LINE = r"profile +(\d) step\(s\) of [\d.]+ ms: (\d+)% data, (\d+)% compute, (\d+)% waiting for other ranks(.*); traces"


def with_slow_rank_1(recipe):
    def loss(model, batch):
        time.sleep(0.2 * (rank() == 1 and model.training and len(batch[0]) == 3))
        return toy_loss(model, batch)

    return replace(recipe, loss=loss, val=None, test=None)


@pytest.mark.slow
def test_names_the_rank_that_the_others_wait_for_and_leaves_a_trace_of_each(tmp_path):
    flags = [*TOY, "--batch-size", 6, "--max-steps", 8, "--profile"]
    job = train(tmp_path, *flags, processes=2, hook=toy(with_slow_rank_1))
    ((steps, data, compute, waiting, culprit),) = re.findall(LINE, job.output)
    assert (steps, culprit) == ("5", " (mostly for rank 1)")
    assert int(data) < min(int(compute), int(waiting))
    for number in (0, 1):
        trace = json.loads(gzip.decompress((tmp_path / f"profile/rank{number}.json.gz").read_bytes()))
        names = [event["name"] for event in trace["traceEvents"]]
        assert (names.count(STEP_LABEL), "aten::linear" in names) == (5, True)


def with_slow_data(recipe):
    def collate(samples):
        time.sleep(0.2)
        return default_collate(samples)

    return replace(recipe, collate=collate, val=None, test=None)


def test_a_short_run_is_profiled_too_and_learns_the_same(tmp_path):
    flags = [*TOY, "--max-steps", 2, "--no-guards"]
    job = train(tmp_path / "profiled", *flags, "--profile", hook=toy(with_slow_data))
    ((steps, data, compute, waiting, _),) = re.findall(LINE, job.output)
    assert (steps, waiting) == ("1", "0")
    assert int(data) > int(compute)
    train(tmp_path / "plain", *flags, hook=toy())
    assert largest_gap(weights(tmp_path / "plain"), weights(tmp_path / "profiled")) == 0
    assert "profile:" not in (tmp_path / "profiled/config.yaml").read_text()


def test_on_a_gpu_only_communication_that_hides_behind_no_kernel_is_waiting():
    def event(name, start, end, device=DeviceType.CUDA, is_user_annotation=False):
        times = SimpleNamespace(start=start * 1e6, end=end * 1e6)
        return SimpleNamespace(name=name, time_range=times, device_type=device, is_user_annotation=is_user_annotation)

    events = [
        event(STEP_LABEL, 0, 10, DeviceType.CPU),
        event(STEP_LABEL, 0, 10, is_user_annotation=True),
        event("aten::item", 1, 10, DeviceType.CPU),
        event("gemm", 1, 6),
        event("ncclDevKernel_AllReduce", 4, 9),
        event("ncclDevKernel_AllGather", 11, 15),  # This one belongs to the logging between two steps.
    ]
    assert split_time(events, data_seconds=2) == pytest.approx((2, 7, 3))
