"""What transformers, MONAI and other libraries do as a matter of course, here without the libraries themselves."""

import os
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

import anyrank
from anyrank.checks.recipes.checker import find_faults
from anyrank.configuration import options_from_keywords
from anyrank.recipes import build_recipe
from anyrank.trainers.metrics import memory
from anyrank.verifying import comparison as verify


def samples():
    return TensorDataset(torch.randn(10, 4), torch.arange(10) % 3)


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


@dataclass
class Collator:
    """Like the data collators of transformers, it can be compared but not hashed."""

    scale: float

    def __call__(self, batch):
        inputs, labels = default_collate(batch)
        return self.scale * inputs, labels


def build_with_collators(for_train, for_val):
    train = DataLoader(samples(), collate_fn=for_train)
    val = DataLoader(samples(), collate_fn=for_val)
    recipe = anyrank.Recipe(model=nn.Linear(4, 3), train=train, val=val, loss=cross_entropy)
    return build_recipe(options_from_keywords({"model": f"{__file__}:recipe"}), recipe)


def test_the_collate_of_a_data_loader_may_be_a_dataclass():
    assert build_with_collators(Collator(2), Collator(2)).collate == Collator(2)
    recipe = build_with_collators(Collator(2), Collator(3))
    assert (recipe.collate, recipe._batching.held_out_collates["validation"]) == (Collator(2), Collator(3))


class WithHubKernels(nn.Linear):
    """A transformers model picks kernels for its device whenever it changes between training and evaluation."""

    def train(self, mode=True):
        if self.weight.is_cuda and os.environ.get("USE_HUB_KERNELS", "YES") == "YES":
            raise RuntimeError("Found no NVIDIA driver on your system.")
        return super().train(mode)


def with_hub_kernels():
    return anyrank.Recipe(model=WithHubKernels(4, 3), train=samples(), loss=cross_entropy)


def test_check_keeps_transformers_from_loading_cuda_kernels(monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    assert find_faults(options_from_keywords({"model": f"{__file__}:with_hub_kernels"})) == []
    assert os.environ["USE_HUB_KERNELS"] == "YES"


@pytest.mark.parametrize(("given", "expected"), [({}, 2), ({"threads": 5}, 5)])
def test_verify_gives_all_runs_the_same_number_of_threads(given, expected, monkeypatch):
    """MONAI's NormalizeIntensity sums in float32, and its rounding changes with the number of threads."""
    threads = []
    monkeypatch.setattr(verify, "threads_per_process", lambda: 8)
    monkeypatch.setattr(verify, "_compare_runs", lambda options, *_: threads.append(options.threads))
    anyrank.verify(with_hub_kernels, **given)
    assert threads == [expected]


def test_verify_does_not_warn_of_slow_transforms(capsys, monkeypatch):
    monkeypatch.setattr(memory, "LASTING_ROWS", 1)
    warnings = memory.ResourceWarnings().check([memory.RankStats(1, 1, data_seconds=9)], seconds=10)
    findings = [{"id": rule, "message": text} for rule, text in (warnings | {"coupling": "A fault."}).items()]
    assert len(findings) == 2
    verify._print_new_warnings([SimpleNamespace(summary={"findings": findings})], shown=set())
    assert capsys.readouterr().out == "warning: A fault.\n"
