"""--recompute saves memory, and changes nothing."""

import random

import own_recipes
import pytest
import snntorch
import torch
import torchvision
from jobs import largest_gap, spawn
from monai.networks.nets import BasicUNet
from own_recipes import simple
from torch import nn
from toys import SMALL_ZOO, small

import anyrank
from anyrank.arguments import parse_training
from anyrank.models import UVAE, TwinNet
from anyrank.trainers import Recipe
from anyrank.trainers.invariance.activation_checkpoint import activation_checkpointing, has_blocks
from anyrank.trainers.invariance.dry_run import DryRunner

EXACT = {"precision": "fp64", "batch_size": 4, "max_steps": 4, "wandb": "disabled", "threads": 1}


class Awkward(nn.Module):
    """A block with everything that a second run could get wrong."""

    def __init__(self):
        super().__init__()
        self.layer = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6, bias=False))
        self.norm, self.dropout = nn.BatchNorm1d(6, momentum=None), nn.Dropout(0.3)
        self.neurons = snntorch.Leaky(0.9, threshold=0.3, init_hidden=True)

    def forward(self, x, *, gain):
        x = self.dropout(self.norm(self.layer(x.float()))) * (gain + random.random() + torch.rand(()))
        return x.tanh() * (1 + self.neurons(x))


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Awkward()

    def forward(self, x):
        return self.block(self.block(x, gain=1), gain=2)


def awkward():
    return simple(own_recipes.mlp(nn.BatchNorm1d(6), nn.ReLU(inplace=True), Twice()))


OWN = [awkward, own_recipes.padded_transformer, own_recipes.coupled_with_dropout_and_batch_norm, own_recipes.spiking]


def train_both_ways(root, zoo):
    for recompute in (False, True):
        for recipe in OWN:
            anyrank.train(recipe, out=root / f"{recipe.__name__}-{recompute}", recompute=recompute, **EXACT)
        for options in zoo:
            changes = {"out": root / f"{options.model}-{recompute}", "recompute": recompute, "max_steps": 11}
            anyrank.train(**options.model_dump() | EXACT | changes)


@pytest.mark.parametrize(
    ("processes", "zoo"), [(2, []), *(pytest.param(count, SMALL_ZOO, marks=pytest.mark.long) for count in (1, 2))]
)
def test_changes_no_weight_and_no_statistic(processes, zoo, tmp_path):
    spawn(train_both_ways, tmp_path, [parse_training(small(model)) for model in zoo], processes=processes).wait()
    for name in [*(recipe.__name__ for recipe in OWN), *zoo]:
        plain, recomputed = (anyrank.load(tmp_path / f"{name}-{recompute}") for recompute in (False, True))
        assert recomputed.summary["processes"] == processes
        assert largest_gap(plain.weights, recomputed.weights) == 0, name
        has_no_blocks = name in ("snn", "hebbian")
        assert ["no blocks" in warning for warning in recomputed.summary["warnings"]] == [True] * has_no_blocks


def kept_for_backward(model, x):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = model(x)
    assert output is not None
    return sum(storages.values()) - sum(
        storages.get(each.untyped_storage().data_ptr(), 0) for each in model.parameters()
    )


@pytest.mark.parametrize(
    ("make", "shape", "factor"),
    [
        (torchvision.models.resnet18, (3, 64, 64), 1.5),
        (lambda: torchvision.models.VisionTransformer(32, 4, 4, 2, 16, 64), (3, 32, 32), 5),
        (lambda: torchvision.models.vgg.make_layers([8, "M", 16, 16, "M"], batch_norm=True), (3, 32, 32), 3),
        (lambda: UVAE((64, 64)), (1, 64, 64), 1.1),
        (lambda: BasicUNet(2, features=[4] * 6), (1, 64, 64), 1.5),
        (TwinNet, (1, 32, 32, 32), 1.5),
    ],
)
def test_keeps_less_for_backward(make, shape, factor):
    model, x = make(), torch.rand(2, *shape)
    forward = DryRunner(Recipe(model=model, train=[x], loss=print), x.device, x.dtype).context
    before = kept_for_backward(model, x)
    with activation_checkpointing(model, forward):
        assert has_blocks(model, forward)
        assert before / kept_for_backward(model, x) > factor
    assert kept_for_backward(model, x) == before
