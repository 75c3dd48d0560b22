"""A block that runs a second time, for --recompute or in a retry, finds all that it uses as it was the first time."""

from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
import torchvision
from jobs import largest_gap
from monai.networks.nets import DynUNet
from running_out import Fault, running_out
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import anyrank
from anyrank.trainers.invariance.offloading import offloading_activations

EXACT = {"precision": "fp64", "batch_size": 4, "epochs": 2, "lr": 0.01, "log_with": ["none"], "guards": False}
WIDTH = 6


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.dropout = nn.Dropout(0.3)
        self.second = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.second(self.dropout(self.first(x).tanh()))


def squares(model, batch):
    return model(batch[0]).square().flatten(1).mean(1)


def recipe_of(*blocks, loss=squares):
    """Its BatchNorm makes a retry choose --recompute."""
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), *blocks)
    return anyrank.Recipe(model=model, train=(torch.randn(8, WIDTH),), loss=loss)


def passing_a_dict():
    class OnDict(Block):
        def forward(self, features):
            features["x"] = super().forward(features["x"])
            features["penalty"] += features["x"].square().mean(1)
            return features

    def loss(model, batch):
        features = model[2:]({"x": model[:2](batch[0]), "penalty": batch[0].new_zeros(len(batch[0]))})
        return features["x"].sin().mean(1) + features["penalty"]

    return recipe_of(OnDict(), OnDict(), loss=loss)


def popping_skips():
    class Up(Block):
        def forward(self, x, *, skips):
            return super().forward(x + skips.pop())

    def loss(model, batch):
        x = model[:2](batch[0])
        skips = [x.sin(), x.cos()]
        return model[3](model[2](x, skips=skips), skips=skips).square().mean(1)

    return recipe_of(Up(), Up(), loss=loss)


def calling_a_block_within_a_block():
    class Outer(Block):
        def forward(self, x, inner):
            return super().forward(inner(x))

    def loss(model, batch):
        return model[2](model[:2](batch[0]), model[3]).square().mean(1)

    return recipe_of(Outer(), Block(), loss=loss)


def with_other_weights():
    def loss(model, batch):
        halved = {name: parameter / 2 for name, parameter in model.named_parameters()}
        return torch.func.functional_call(model, halved, batch[0]).square().mean(1)

    return recipe_of(Block(), loss=loss)


def with_own_generator():
    class Noisy(Block):
        def __init__(self):
            super().__init__()
            self.generator = torch.Generator().manual_seed(1)

        def forward(self, x):
            return super().forward(x + torch.randn(x.shape, generator=self.generator))

    return recipe_of(Noisy())


def moving_a_codebook():
    class Averaging(Block):
        def __init__(self):
            super().__init__()
            self.codebook = nn.Parameter(torch.ones(2**14, WIDTH), requires_grad=False)

        def forward(self, x):
            self.codebook.data.lerp_(x.detach().mean(0), 0.5)
            return super().forward(x + self.codebook[0])

    return recipe_of(Averaging())


def freezing_for_one_call():
    def loss(model, batch):
        flags = {parameter: parameter.requires_grad for parameter in model[2].parameters()}
        model[2].requires_grad_(False)
        frozen = squares(model, batch)
        for parameter, flag in flags.items():
            parameter.requires_grad_(flag)
        return frozen + model[2](batch[0]).sin().mean(1)

    return recipe_of(Block(), loss=loss)


def collecting_features():
    features = []

    def loss(model, batch):
        total = squares(model, batch) + sum(each.square().mean(1) for each in features)
        features.clear()
        return total

    block = Block()
    block.first.register_forward_hook(lambda _layer, _inputs, output: features.append(output))
    return recipe_of(block, loss=loss)


def replacing_a_layer():
    class Replacing:
        def on_step_end(self, model, step):
            if step == 2:
                model[3] = nn.Softplus()

    return replace(recipe_of(nn.Linear(WIDTH, WIDTH), nn.Tanh(), Block()), callbacks=[Replacing()])


class Convolving(nn.Module):
    """Its backward pass reads the weight's `.data` anew, which that of a linear layer does not."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv1d(1, 1, 3, padding=1)
        self.block = Block()

    def forward(self, x):
        return self.block(self.convolution(x[:, None])[:, 0])


def with_binary_weights(model, batch):
    weights = list(model[2].parameters())
    real = [each.data for each in weights]
    for each in weights:
        each.data = each.data.sign() / 4
    losses = squares(model, batch)
    for each, data in zip(weights, real, strict=True):
        each.data = data
    return losses


def swapping_data():
    return recipe_of(Convolving(), Block(), loss=with_binary_weights)


def scaling_data():
    def loss(model, batch):
        for each in model[2].parameters():
            each.data.mul_(2)
        losses = squares(model, batch)
        for each in model[2].parameters():
            each.data.div_(2)
        return losses

    return recipe_of(Convolving(), Block(), loss=loss)


def rounding_an_input():
    class Rounding(Block):
        def forward(self, x):
            residual = x.clone()
            x.data = x.data.round()
            return (super().forward(x) + residual).tanh()

    return recipe_of(Rounding())


def densenet():
    model = torchvision.models.DenseNet(2, (2, 2), 4, num_classes=3)
    return anyrank.Recipe(model=model, train=(torch.randn(8, 3, 32, 32),), loss=squares)


def dynunet():
    model = DynUNet(2, 1, 2, [3] * 3, [1, 2, 2], [2] * 2, filters=[2] * 3, dropout=0.1)
    return anyrank.Recipe(model=model, train=(torch.randn(8, 1, 16, 16),), loss=squares)


def llama_with_cache_and_padding():
    def loss(model, batch):
        logits = model(input_ids=batch[0], attention_mask=batch[0] > 0).logits
        return F.cross_entropy(logits[:, :-1].transpose(1, 2), batch[0][:, 1:], reduction="none").mean(1)

    config = LlamaConfig(vocab_size=9, hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2)
    tokens = F.pad(torch.randint(1, 9, (8, 4)), (0, 2))
    return anyrank.Recipe(model=LlamaForCausalLM(config), train=(tokens,), loss=loss)


WITH_BATCH_NORM = [
    *(passing_a_dict, popping_skips, calling_a_block_within_a_block, with_other_weights, with_own_generator),
    *(moving_a_codebook, freezing_for_one_call, collecting_features, densenet),
    *(replacing_a_layer, swapping_data, scaling_data, rounding_an_input),
]


@pytest.mark.parametrize("recipe", [*WITH_BATCH_NORM, dynunet, llama_with_cache_and_padding])
def test_recomputing_changes_no_bit(recipe, tmp_path):
    plain = anyrank.train(recipe, out=tmp_path / "plain", **EXACT)
    recomputed = anyrank.train(recipe, out=tmp_path / "recomputed", recompute=True, **EXACT)
    assert recomputed.summary["warnings"] == plain.summary["warnings"]
    assert largest_gap(plain.weights, recomputed.weights) == 0


@pytest.mark.parametrize("recipe", WITH_BATCH_NORM)
def test_a_retry_that_begins_to_recompute_changes_no_bit(recipe, tmp_path):
    plain = anyrank.train(recipe, out=tmp_path / "plain", **EXACT)
    with running_out([Fault("forward", 2, share=0.3)]):
        disturbed = anyrank.train(recipe, out=tmp_path / "disturbed", **EXACT)
    assert disturbed.options["recompute"]
    assert largest_gap(plain.weights, disturbed.weights) == 0


def test_says_why_the_blocks_of_a_binary_network_are_not_recomputed(tmp_path):
    def binary_network():
        def loss(model, batch):
            for weight in model.parameters():
                weight.data = weight.data.sign()
            return model(batch[0]).square().mean(1)

        model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.Tanh())
        return anyrank.Recipe(model=model, train=(torch.randn(8, 3),), loss=loss)

    run = anyrank.train(binary_network, out=tmp_path, recompute=True, **EXACT)
    assert sum("writes to the .data of their weights" in warning for warning in run.summary["warnings"]) == 1


def test_a_swap_of_data_that_no_dry_run_has_seen_is_refused(tmp_path):
    with pytest.raises(Exception, match="has since been given other"):
        anyrank.train(swapping_data, out=tmp_path, recompute=True, calibrate=False, **EXACT)
    with running_out([Fault("forward", 1, share=0.5)]), pytest.raises(Exception, match="cannot be put back"):
        anyrank.train(swapping_data, out=tmp_path / "retried", calibrate=False, **EXACT)


@pytest.mark.parametrize("make", [swapping_data, scaling_data])
def test_offloading_leaves_the_weights_where_they_are(make):
    """On a CPU, `save_on_cpu` would copy nothing."""
    recipe = make()
    gradients = []
    for offloading in (nullcontext, offloading_activations):
        torch.manual_seed(0)
        with patch.object(torch.Tensor, "cpu", torch.Tensor.clone), offloading():
            loss = recipe.loss(recipe.model, recipe.train[:]).sum()
        gradients.append(torch.autograd.grad(loss, recipe.model[0].weight)[0])
    assert torch.equal(*gradients)


@pytest.mark.parametrize("by_name", [False, True])
def test_a_block_that_overwrites_a_large_input_is_refused(by_name, tmp_path):
    class Overwriting(Block):
        def forward(self, x):
            return super().forward(x.add_(1))

    def loss(model, batch):
        x = model[:2](batch[0])[:, None].repeat(1, 2**14, 1)
        return (model[2](x=x) if by_name else model[2](x)).square().mean((1, 2))

    with pytest.raises(Exception, match=r"changed in place|modified by an inplace"):
        anyrank.train(recipe_of(Overwriting(), loss=loss), out=tmp_path, recompute=True, **EXACT)
