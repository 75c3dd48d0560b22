"""A model may hold things that cannot be copied or saved, and layers that read a state dict by its version."""

import random

import pytest
import torch
from jobs import largest_gap
from torch import nn
from torch.ao import quantization

import anyrank

pytestmark = pytest.mark.filterwarnings("ignore:.*(quantiz|nested tensors)")

OPTIONS = {"epochs": 2, "batch_size": 4, "wandb": "disabled"}
UNUSUAL = {
    "a quantized tensor": lambda: torch.quantize_per_tensor(torch.ones(4), 0.1, 0, torch.qint8),
    "a nested tensor": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "a jagged tensor": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
    "the system's generator": random.SystemRandom,
}


def recipe_of(model, loss=lambda model, batch: model(batch[0]).square().mean(1)):
    samples = (torch.linspace(-1, 1, 32).view(8, 4),)
    return anyrank.Recipe(model=model, train=samples, val=samples, loss=loss)


def paused_and_resumed(recipe, out):
    assert anyrank.train(recipe, out=out, max_steps=3, **OPTIONS).summary["status"] == "paused"
    return anyrank.train(recipe, out=out, resume=True, max_steps=None, **OPTIONS)


@pytest.mark.parametrize("kind", UNUSUAL)
def test_an_unusual_attribute_leaves_the_run_as_it_is(kind, tmp_path):
    def plain():
        return recipe_of(nn.Linear(4, 2))

    def unusual():
        recipe = plain()
        recipe.model.held = UNUSUAL[kind]()
        return recipe

    expected = anyrank.train(plain, out=tmp_path / "plain", **OPTIONS)
    assert largest_gap(paused_and_resumed(unusual, tmp_path / "unusual").weights, expected.weights) == 0


def test_a_student_learns_from_a_quantized_teacher_and_resumes(tmp_path):
    def loss(model, batch):
        return (model["student"](batch[0]) - model["teacher"](batch[0])).square().mean(1)

    def distilling():
        teacher = quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 2)))
        return recipe_of(nn.ModuleDict({"student": nn.Linear(4, 2), "teacher": teacher}), loss)

    expected = anyrank.train(distilling, out=tmp_path / "whole", **OPTIONS)
    resumed = paused_and_resumed(distilling, tmp_path / "resumed")
    assert largest_gap(resumed.weights, expected.weights) == 0
    assert resumed.summary["val"] == expected.summary["val"]


def test_quantization_aware_training_resumes_with_its_observers_settings(tmp_path):
    """An observer takes a state dict without a version for an old one, and resets its `eps`."""

    def aware():
        return recipe_of(nn.Sequential(nn.Linear(4, 2), quantization.FakeQuantize(eps=0.25)))

    expected = anyrank.train(aware, out=tmp_path / "whole", **OPTIONS)
    resumed = paused_and_resumed(aware, tmp_path / "resumed")
    assert resumed.weights["1.activation_post_process.eps"] == 0.25
    assert largest_gap(resumed.weights, expected.weights) == 0


def test_old_weights_without_a_count_of_batches_still_start_a_run(tmp_path):
    """torchvision's first weights are like this. BatchNorm accepts them only if they claim no version."""

    def normalized():
        return recipe_of(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2)))

    old = {name: value + 5 for name, value in normalized().model.state_dict().items() if value.dim()}
    torch.save(old, tmp_path / "old.pt")
    run = anyrank.train(normalized, out=tmp_path / "run", init=tmp_path / "old.pt", **OPTIONS)
    assert run.weights["0.weight"].min() > 5
