"""`run_over_time` on users' own networks, with snnTorch's loop over time as the oracle."""

import copy
import logging
import random
import re

import pytest
import snntorch
import torch
from jobs import ROOT, largest_gap, spawn
from references import counts
from snntorch import functional as SF
from snntorch import surrogate
from torch import nn
from torch.utils.data import TensorDataset

import anyrank
from anyrank.models import ModelError, run_over_time
from anyrank.models.neurons import with_membranes

EVENTS = "the event-driven kernel, in float64"
BATCHED = "layers batched over time, since "
LOOP = "snnTorch's loop over time, since "

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:Inhibition is an unstable")


@pytest.fixture(autouse=True)
def paths(caplog):
    caplog.set_level(logging.INFO, "anyrank")
    torch.manual_seed(0)
    return caplog


def leaky(beta=0.8, threshold=0.3, kind=snntorch.Leaky, **settings):
    return kind(beta=beta, threshold=threshold, init_hidden=True, **settings)


def snntorchs_loop(net, frames):
    all_neurons = [module for module in net.modules() if isinstance(module, snntorch.SpikingNeuron)]
    for neurons in all_neurons:
        neurons.reset_mem()
        neurons.register_forward_hook(lambda _, __, out: (out[0] if isinstance(out, tuple) else out).to(frames.dtype))
    steps = [(net(frame), all_neurons[-1].mem) for frame in frames]
    return tuple(map(torch.stack, zip(*steps, strict=True)))


def assert_equals_snntorch(net, frames, *, membranes=True):
    """Return the share of the outputs that are spikes."""
    oracle = copy.deepcopy(net)
    torch.manual_seed(1)
    expected = snntorchs_loop(oracle, frames)[: 1 + membranes]
    torch.manual_seed(1)
    actual = run_over_time(net, frames, membranes=True) if membranes else (run_over_time(net, frames),)
    exact = frames.dtype == torch.float64
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-11 if exact else 1e-4)
    torch.testing.assert_close(net.state_dict(), oracle.state_dict())
    gradients = []
    for model, outputs in ((net, actual), (oracle, expected)):
        loss = sum((each.flatten() * torch.arange(each.numel()).sin()).sum() for each in outputs)
        inputs = [each for each in (*model.parameters(), frames) if each.requires_grad]
        gradients.append(torch.autograd.grad(loss, inputs))
    for gradient, reference in zip(*gradients, strict=True):
        # snnTorch's surrogates round gradients to float32, even in a float64 net.
        assert (gradient - reference).abs().max() <= (1e-5 if exact else 1e-3) * (reference.abs().max() + 0.01)
    return actual[0].mean()


def random_net(rng, frames):
    def neurons(**more):
        return leaky(
            beta=rng.choice([0.5, 0.9, 1.2]),
            threshold=rng.choice([0.2, 0.5]),
            spike_grad=rng.choice([None, surrogate.atan(3.0), surrogate.fast_sigmoid(slope=rng.choice([5, 25]))]),
            reset_mechanism=rng.choice(["subtract", "zero", "none"]),
            learn_beta=rng.random() < 0.5,
            learn_threshold=rng.random() < 0.5,
            **more,
        )

    layers = []
    x = frames[0].float()
    for _ in range(rng.randint(0, 3)):
        kernel = rng.choice([1, 2, 3, 5, (3, 2)])
        padding = rng.choice([0, 1, 2, (0, 3), "same", "valid"]) if min(x.shape[2:]) >= 5 else "same"
        block = [nn.Conv2d(x.shape[1], rng.choice([3, 16, 21]), kernel, padding=padding, bias=rng.random() < 0.7)]
        x = block[0](x)
        for sizes, following in (([2], [neurons()]), ([2, 2, 3], [])):
            size = rng.choice(sizes)
            if rng.random() < 0.5 and min(x.shape[2:]) >= size:
                block.append(rng.choice([nn.MaxPool2d, nn.AvgPool2d])(size))
                x = block[-1](x)
            block += following
        layers += rng.choice([block, [nn.Sequential(*block)]])
    layers.append(nn.Flatten())
    features = x[0].numel()
    for _ in range(rng.randint(0, 2) if features < 2000 else 0):
        layers += [nn.Linear(features, 19, bias=rng.random() < 0.7), neurons()]
        features = 19
    net = nn.Sequential(*layers, nn.Linear(features, 5), neurons(output=rng.random() < 0.5)).double()
    for name, parameter in net.named_parameters():
        parameter.data *= 3 if name.endswith("weight") else 1  # Otherwise the later layers stay silent.
    return net


@pytest.mark.parametrize("needs_input_gradient", [False, True])
def test_random_nets_equal_snntorchs_loop(needs_input_gradient, paths):
    rates = []
    for seed in range(50):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        frames = counts(5, 2, rng.randint(1, 3), rng.randint(8, 15), rng.randint(8, 15), rate=0.3).double()
        if rng.random() < 0.5:
            frames = frames.transpose(0, 1).contiguous().transpose(0, 1)
        net = random_net(rng, frames)
        paths.clear()
        frames.requires_grad_(needs_input_gradient)
        rates.append(assert_equals_snntorch(net, frames, membranes=rng.random() < 0.5))
        assert paths.messages == [BATCHED + "the input is not plain counts" if needs_input_gradient else EVENTS], seed
    assert sum(0 < rate < 1 for rate in rates) > 40


def small_net(*middle, first=None, hidden=7):
    layers = [first or nn.Conv2d(2, 4, 3, padding=1), leaky(), *middle, nn.Flatten(), nn.LazyLinear(hidden), leaky()]
    net = nn.Sequential(*layers, nn.Linear(hidden, 3), leaky(output=True))
    net(torch.ones(3, 2, 8, 8))  # This also leaves the neurons away from rest.
    for module in net.modules():
        if isinstance(module, snntorch.SpikingNeuron):
            module.reset_mem()
            module.mem += 0.2
    return net


def with_second(neurons):
    return small_net(nn.Conv2d(4, 4, 3), neurons)


def hooked(register):
    net = small_net()
    register(net)
    return net


class Doubling(snntorch.Leaky):
    def forward(self, current):
        return super().forward(2 * current)


CASES = {
    "integers": (lambda: with_second(leaky(1, 1)), EVENTS),
    "idle dropout": (lambda: small_net(nn.Dropout()).eval(), EVENTS),
    "wide": (lambda: small_net(nn.MaxPool2d(2), hidden=900), EVENTS + ", and then the remaining layers batched"),
    "later stride": (lambda: small_net(nn.Conv2d(4, 4, 3, 2), leaky(1, 1)), EVENTS + ", and"),
    "overlapping pool": (lambda: small_net(nn.MaxPool2d(2, 1)), EVENTS + ", and"),
    "frozen batch norm": (lambda: small_net(nn.BatchNorm2d(4)).eval(), EVENTS + ", and"),
    "sigmoid": (lambda: with_second(leaky(spike_grad=surrogate.sigmoid(5), learn_threshold=True)), EVENTS + ", and"),
    "stride": (lambda: small_net(first=nn.Conv2d(2, 4, 3, 2)), BATCHED),
    "reflection": (lambda: small_net(first=nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect")), BATCHED),
    "negative": (lambda: with_second(leaky(threshold=-0.1, learn_threshold=True)), BATCHED + "a threshold"),
    "batch norm": (lambda: small_net(nn.BatchNorm2d(4)), LOOP + "BatchNorm2d"),
    "dropout": (lambda: small_net(nn.Dropout()), LOOP + "Dropout"),
    "unknown": (lambda: small_net(nn.Softmax(0)), LOOP),
    "subclass": (lambda: with_second(leaky(kind=Doubling)), LOOP),
    "synaptic": (lambda: with_second(leaky(kind=snntorch.Synaptic, alpha=0.5)), LOOP),
    "betas": (lambda: with_second(leaky(torch.rand(4, 1, 1))), LOOP),
    "inhibition": (lambda: small_net(nn.Flatten(), leaky(inhibition=True)), LOOP),
    "no delay": (lambda: with_second(leaky(reset_delay=False)), LOOP),
    "graded": (lambda: with_second(leaky(graded_spikes_factor=2.0)), LOOP),
    "quantized": (lambda: with_second(leaky(state_quant=lambda x: x + (x.round() - x).detach())), LOOP),
    "own surrogate": (lambda: with_second(leaky(spike_grad=lambda x: surrogate.atan()(2 * x))), LOOP),
    "shared": (lambda: small_net(*[leaky()] * 2), LOOP + "a layer of neurons is used twice"),
    "hook": (lambda: hooked(lambda net: net[0].register_forward_hook(lambda _, __, out: 2 * out)), LOOP),
    "outer hook": (lambda: hooked(lambda net: net.register_forward_pre_hook(lambda _, x: 2 * x[0])), LOOP),
    "replaced": (lambda: hooked(lambda net: setattr(net[2], "forward", lambda x: 2 * x.flatten(1))), LOOP),
}


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_net_equals_snntorchs_loop_and_says_how_it_ran(name, paths):
    make_net, path = CASES[name]
    assert_equals_snntorch(make_net().double(), counts(6, 3, 2, 8, 8, rate=0.4).double())
    (message,) = paths.messages
    assert message == path if path == EVENTS else message.startswith(path)


@pytest.mark.parametrize(
    ("change", "path"),
    [
        (lambda frames: frames, "the event-driven kernel, in float32"),
        (lambda frames: -frames * 20 / 255, "the event-driven kernel, in float32"),
        (lambda frames: frames + 1, BATCHED + "the input is dense"),
        (lambda frames: frames / 7, BATCHED + "the input is not plain counts"),
    ],
)
def test_vectors_in_float32_with_a_linear_readout(change, path, paths):
    net = nn.Sequential(nn.Linear(30, 20), leaky(threshold=0.1), nn.Linear(20, 3))
    assert_equals_snntorch(net, change(counts(6, 3, 30)))
    assert paths.messages[0].startswith(path)


def test_takes_integers_and_reports_frames_that_do_not_fit():
    net = small_net()
    frames = counts(4, 3, 2, 8, 8)
    assert torch.equal(run_over_time(net, frames.byte()), run_over_time(net, frames))
    for misfit in (frames[:, :, :1], frames[..., 1:]):
        with pytest.raises(RuntimeError, match=r"channels|shapes"):
            run_over_time(net, misfit)
    with pytest.raises(ModelError, match="at least one step"):
        run_over_time(net, frames[:0])
    with pytest.raises(ModelError, match="no membranes"):
        run_over_time(nn.Flatten(), frames, membranes=True)


@pytest.mark.parametrize("output", [False, True])
def test_the_last_neurons_on_a_gpu_may_keep_their_own_state(output):
    neurons = leaky(output=output)
    currents = torch.rand(5, 3, 4)
    actual = with_membranes(neurons, currents.flatten(0, 1), 5)
    torch.testing.assert_close(actual, snntorchs_loop(nn.Sequential(neurons), currents), rtol=0, atol=0)


def test_the_manuals_example_runs_on_the_event_driven_kernel(paths):
    section = (ROOT / "docs/reference/zoo.md").read_text().split("### Your own snnTorch network")[1]
    names = {}
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names)
    assert names["spikes"].shape == names["membranes"].shape == (30, 8, 10)
    assert set(paths.messages) == {"the event-driven kernel, in float32"}


def recipe():
    def loss(net, batch):
        spikes = run_over_time(net, batch[0].transpose(0, 1))
        return SF.ce_count_loss()(spikes, batch[1])

    samples = TensorDataset(counts(9, 5, 2, 8, 8, rate=0.4), torch.arange(9) % 3)
    net = small_net(nn.MaxPool2d(2))
    net[-2].bias.data.fill_(0.15)  # Otherwise the output neurons stay silent.
    return anyrank.Recipe(model=net, train=samples, val=samples, loss=loss)


def train(out):
    options = {"epochs": 2, "batch_size": 4, "wandb": "disabled", "threads": 1}
    for precision in ("fp64", "fp32"):
        anyrank.train(recipe, out=out / precision, precision=precision, **options)
    anyrank.train(recipe, out=out / "early", precision="fp64", max_steps=1, **options)


def test_a_recipe_is_the_same_on_two_processes_without_a_warning(tmp_path):
    for processes in (1, 2):
        output = spawn(train, tmp_path / str(processes), processes=processes).wait().output
        assert f"using    {EVENTS}" in output
        assert "using    the event-driven kernel, in float32" in output
        assert "loop over time" not in output
        assert "loss 1.0986" not in output  # This is the loss of a silent net.
        for precision in ("fp64", "fp32"):
            assert anyrank.load(tmp_path / str(processes) / precision).summary["warnings"] == []
    one, two, early = (anyrank.load(tmp_path / name).weights for name in ("1/fp64", "2/fp64", "1/early"))
    assert largest_gap(one, two) < 1e-9 < largest_gap(one, early)
