"""Each Hebbian rule, in each kind of layer, against its formula written out densely."""

import pytest
import torch
import torch.nn.functional as F
from jobs import largest_gap, rows, spawn, train, weights
from torch import nn
from toys import small

import anyrank
from anyrank.arguments import parse_training
from anyrank.models import HebbianBlock, KrotovRule, Layerwise, ModelError, OjaRule, SoftHebbRule

RULES = [KrotovRule(3, 3, 0.3, rate=0.5), OjaRule(rate=0.5), SoftHebbRule(0.65, rate=0.5)]
LAYERS = [
    lambda: nn.Linear(8, 5),
    lambda: nn.Conv2d(3, 5, 3),
    lambda: nn.Conv2d(3, 5, (2, 3), stride=(2, 1), padding=(1, 2), dilation=(3, 2), padding_mode="reflect"),
    lambda: nn.Conv2d(3, 5, 3, stride=2, padding=2).to(memory_format=torch.channels_last),
]
STACK = [
    "--layers",
    "conv,4,kernel=3,stride=2,dilation=2,pool=max,power=0.7",
    "conv,5,rule=frozen",
    "conv,6,rule=krotov,rate=0.5,pool=average",
    "linear,7,rule=oja,rate=0.25",
    "linear,6",
    *("--supervised-from", 5, "--dropout", 0.2, "--probe-every", 2, "--hidden", 400),
]


def by_the_formula(rule, w, x):
    currents = x @ (w.sign() * w.abs() ** (getattr(rule, "p", 2) - 1)).T
    places = currents.argsort(descending=True).argsort()
    if isinstance(rule, KrotovRule):
        g = (places == 0).double() - rule.delta * (places == rule.k - 1).double()
    elif isinstance(rule, SoftHebbRule):
        g = (currents * rule.inverse_temperature).softmax(1) * torch.where(places == 0, 1, -1)
    else:
        g = currents
    d = g.T @ x - (g * currents).sum(0)[:, None] * w
    if isinstance(rule, OjaRule):
        return d / len(x)
    return d / d.abs().max() * ((w.norm(dim=1, keepdim=True) - 1).abs().sqrt() if isinstance(rule, SoftHebbRule) else 1)


@pytest.mark.parametrize("make", LAYERS)
@pytest.mark.parametrize("rule", RULES)
def test_equals_the_dense_formula_however_the_batch_is_cut(rule, make):
    torch.manual_seed(0)
    layer, x = make().double(), torch.randn(4, 3, 9, 8).double()
    model = nn.Sequential(nn.Tanh(), nn.Sequential(layer), nn.Linear(99, 1))  # whose last layer must not run
    if isinstance(layer, nn.Linear):
        patches = x.tanh().view(-1, 8)
    else:
        down, across = layer.padding
        padded = F.pad(x.tanh(), (across, across, down, down), layer.padding_mode.replace("zeros", "constant"))
        patches = F.unfold(padded, layer.kernel_size, layer.dilation, 0, layer.stride).mT.flatten(0, 1)
    layerwise = Layerwise({"1.0": rule})
    first, second = layerwise.statistics(model, (x[:1], None)), layerwise.statistics(model, x[1:])
    with torch.no_grad():
        change = layerwise.change(model, {name: first[name] + second[name] for name in first}, 4)["1.0.weight"]
        expected = 0.5 * by_the_formula(rule, layer.weight.flatten(1), patches)
    torch.testing.assert_close(change.flatten(1), expected, atol=1e-12, rtol=0)
    assert not layer._forward_pre_hooks


def test_ojas_rule_finds_the_first_principal_component():
    torch.manual_seed(0)
    rule, weight, x = OjaRule(), torch.randn(2, 3) / 2, torch.randn(500, 3) * torch.tensor([0.5, 2, 1])
    for _ in range(200):
        weight += 0.05 * rule.direction(rule.statistics(weight, x)[0], weight, len(x))
    assert (weight @ torch.linalg.eigh(x.T @ x).eigenvectors[:, -1]).abs().tolist() == pytest.approx([1, 1], abs=1e-4)
    assert rule.converged(weight) == 1


def test_a_block_pools_the_triangle_activation():
    block, x = HebbianBlock(nn.Conv2d(2, 5, 3), power=0.7, pool="max"), torch.randn(3, 2, 10, 10)
    responses = block.synapses(block.norm(x))
    torch.testing.assert_close(
        block(x), F.max_pool2d((responses - responses.mean(1, keepdim=True)).relu() ** 0.7, 4, 2, 1)
    )


def test_layers_that_cannot_learn_are_named():
    (model := nn.Linear(2, 2)).spare = nn.Linear(2, 2)
    with pytest.raises(ModelError, match="never calls 'spare'"):
        Layerwise({"spare": OjaRule()}).statistics(model, torch.ones(1, 2))
    with pytest.raises(ModelError, match=r"'typo' is no Linear.*spare"):
        Layerwise({"typo": OjaRule()}).statistics(model, torch.ones(1, 2))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("conv", "units is wrong"),
        ("conv,3,kernal=3", "kernal is wrong.*kernel, stride"),
        ("conv,3,rule=hebb", "rule is wrong.*softhebb"),
        ("linear,3,pool=max", "only a convolution"),
        ("linear,3 conv,3", "cannot follow"),
        ("linear,3,k=3", "k in the layer .* needs rule=krotov"),
        ("linear,3 --hidden 9", "--hidden.* do not apply to --layers"),
        ("linear,3 --supervised-from 2", "of which there are 1"),
    ],
)
def test_bad_layers_are_named(words, message):
    with pytest.raises(anyrank.UsageError, match=message):
        parse_training(["--model", "hebbian", "--layers", *words.split()])


def test_a_stack_trains_each_layer_in_its_own_phase_and_the_same_on_three_processes(tmp_path):
    flags, states = [*small("hebbian"), *STACK, "--precision", "fp64", "--batch-size", 8, "--hebbian-epochs", 5], []
    for steps in (1, 10, 18):
        train(tmp_path / "one", *flags, "--resume", "--max-steps", steps)
        states.append(weights(tmp_path / "one"))
    names = [f"blocks.{number}.synapses.weight" for number in range(5)]
    changed = [[not torch.equal(states[n][name], states[n + 1][name]) for name in names] for n in (0, 1)]
    assert changed == [[True, False, True, True, False], [False, False, False, False, True]]
    assert parse_training(["--init", str(tmp_path / "one")]).supervised_from == 5
    train(tmp_path / "three", *flags, processes=3)
    assert largest_gap(states[-1], weights(tmp_path / "three")) < 1e-9
    probed = [row for row in rows(tmp_path / "three") if "val/probe_accuracy" in row and row["phase"] == "hebbian"]
    assert [row["epoch"] for row in probed] == [2, 4]
    assert {name for name in probed[0] if "converged" in name} == {f"val/converged_{n}" for n in (1, 3, 4)}


def train_a_nested_module(out):
    def recipe():
        inner = nn.Sequential(nn.Conv2d(1, 4, 3, padding="same"), nn.ReLU(), nn.Flatten(), nn.Linear(144, 5))
        model = nn.Sequential(nn.Sequential(inner, nn.Tanh()), nn.Linear(5, 2))
        hebbian = Layerwise({"0.0.0": SoftHebbRule(), "0.0.3": KrotovRule()})
        rule = anyrank.LocalRule(statistics=hebbian.statistics, change=hebbian.change)
        phases = [anyrank.Phase(name="features", rule=rule, lr=0.05)]
        return anyrank.Recipe(model=model, train=(torch.rand(10, 1, 6, 6), torch.zeros(10)), phases=phases)

    run = anyrank.train(recipe, out=out, batch_size=4, epochs=3, precision="fp64", wandb="disabled", threads=1)
    assert not run.summary["warnings"]
    assert run.history[-1]["train/loss"] < run.history[0]["train/loss"]


def test_an_own_nested_module_learns_the_same_on_three_processes(tmp_path):
    for count in (1, 3):
        spawn(train_a_nested_module, tmp_path / str(count), processes=count).wait()
    assert largest_gap(weights(tmp_path / "1"), weights(tmp_path / "3")) < 1e-9


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["softhebb", "krotov", "oja"])
def test_each_rule_passes_verify(rule):
    anyrank.verify("hebbian", layers=[f"conv,6,stride=2,rule={rule},rate=0.25", f"linear,8,rule={rule},rate=0.025"])
