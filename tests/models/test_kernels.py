"""The spiking kernels, with snnTorch's own neurons as the oracle."""

import logging
import sys

import pytest
import torch
from jobs import ROOT, command, summary, train, weights
from references import assert_agree, counts, firing_net, oracle_of, spikes_and_gradients
from toys import small

from anyrank.models import ModelError, neurons


@pytest.fixture
def paths(caplog):
    caplog.set_level(logging.INFO, "anyrank")
    return caplog


SHAPES = [
    ((34, 34), {}),
    ((34, 34), {"beta": 0.9, "learn_beta": True}),
    ((21, 40), {"widths": (17, 5, 33), "kernel_size": 3, "classes": 19, "beta": 0.95, "learn_beta": True}),
    ((9, 30), {"widths": (70,), "kernel_size": 6, "surrogate": "fast_sigmoid", "threshold": 0.7, "beta": 1}),
    ((5, 18), {"widths": (3, 16), "kernel_size": 4, "classes": 2, "threshold": 0.3, "beta": 0}),
    ((20, 23), {"pool": "average", "reset": "zero", "beta": 0.9, "learn_beta": True, "learn_threshold": True}),
    ((20, 20), {"hidden": (40, 17), "learn_threshold": True, "slope": 3, "beta": 0.8}),
    ((9, 8), {"widths": (), "hidden": (20,), "reset": "none", "learn_threshold": True, "learn_beta": True}),
    ((17, 18), {"widths": (9,) * 7, "kernel_size": 3, "pool": "none", "surrogate": "fast_sigmoid", "slope": 5}),
    ((21, 20), {"pool": "max-spikes", "reset": "zero"}),  # Spikes often tie for the maximum.
    ((12, 12), {"widths": (5,), "surrogate": "straight_through_estimator", "pool": "average", "threshold": 0.5}),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("sensor", "settings"), SHAPES)
def test_the_event_kernel_gives_snntorchs_spikes_and_gradients(sensor, settings, dtype, paths):
    model, frames = firing_net(sensor, dtype, **settings), counts(3, 9, 2, *sensor).to(dtype)
    frames[1, 2:6] = 0
    actual = spikes_and_gradients(model, frames)
    assert paths.messages == [f"the event-driven kernel, in {str(dtype)[6:]}"]
    assert frames.max() > 1
    assert all(0.005 < layer.mean() < 0.9 for layer in model.spikes(frames))
    assert_agree(actual, spikes_and_gradients(oracle_of(model), frames))


@pytest.mark.parametrize("reset", ["subtract", "zero"])
def test_the_event_kernel_gives_snntorchs_membranes_and_their_gradients(reset, paths):
    model = firing_net((18, 18), torch.float64, beta=0.9, learn_beta=True, learn_threshold=True, reset=reset)
    frames = counts(3, 7, 2, 18, 18).double()
    results = []
    for net in (model, oracle_of(model)):
        spikes, membranes = net.spikes_and_membranes(frames)
        gradients = torch.autograd.grad(membranes.sin().sum() + spikes.sum(), list(net.parameters()))
        results.append((spikes, (membranes, *gradients)))
    assert "event-driven" in paths.messages[0]
    assert results[0][0].any()
    assert_agree(*results)


def test_the_event_kernel_takes_the_gray_levels_of_an_image_as_counts(paths):
    model = firing_net((18, 18), torch.float64, channels=1, beta=0.9)
    levels = (counts(3, 1, 1, 18, 18, rate=0.4) * 97).clamp(max=255)
    frames = levels.double().expand(-1, 6, -1, -1, -1) / 255
    actual = spikes_and_gradients(model, frames)
    assert "event-driven" in paths.messages[0]
    assert actual[0].any()
    assert_agree(actual, spikes_and_gradients(oracle_of(model), frames))


def test_wide_hidden_layers_run_as_matrix_products(paths):
    firing_net((20, 20), widths=(), hidden=(100,))(counts(1, 2, 2, 20, 20))
    assert "wide linear layers" in paths.messages[0]


def test_lists_of_events_may_be_unsorted_repeated_padded_and_out_of_range():
    model, generator = firing_net((18, 20), torch.float64), torch.Generator().manual_seed(0)
    ranges = [(-1, 7), (-1, 3), (-3, 22), (-3, 24), (0, 3)]
    events = torch.stack([torch.randint(*bounds, (2, 3000), generator=generator) for bounds in ranges], 1).short()
    frames = torch.zeros(2, 6, 2, 18, 20, dtype=torch.float64)
    for sample, columns in enumerate(events.mT.tolist()):
        for *cell, count in columns:
            if all(0 <= index < size for index, size in zip(cell, frames.shape[1:], strict=True)):
                frames[sample, *cell] += count
    assert torch.equal(model.frames(events, 6), frames)
    expected = spikes_and_gradients(oracle_of(model), frames)
    assert expected[0].any()
    assert_agree(spikes_and_gradients(model, events, 6), expected)
    assert model(events[:, :, :0], 6).shape == (6, 2, 10)
    assert model(events[:0], 6).shape == (6, 0, 10)
    with pytest.raises(ModelError, match="int16"):
        model(events.long(), 6)
    with pytest.raises(ModelError, match="2, 18, 20"):
        model(frames[..., 1:])


def test_the_threads_change_no_bit():
    model, frames, before = firing_net((34, 34)), counts(7, 8, 2, 34, 34), torch.get_num_threads()
    results = []
    try:
        for threads in (1, 2, 3, 3):
            torch.set_num_threads(threads)
            results.append(spikes_and_gradients(model, frames))
    finally:
        torch.set_num_threads(before)
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], atol=0, rtol=0)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model, frames: frames.add_(1), "the input is dense"),
        (lambda model, frames: frames.div_(7), "not plain counts"),
        (lambda model, frames: frames.requires_grad_(), "not plain counts"),
        (lambda model, frames: setattr(model[2], "reset_mechanism", "zero"), "do not cover"),
        (lambda model, frames: setattr(model[5], "spike_grad", neurons.Surrogate("sigmoid")), "do not cover"),
        (lambda model, frames: model.__setitem__(1, torch.nn.AvgPool2d(2)), "hooked or replaced"),
        (lambda model, frames: model[0].register_forward_hook(lambda *_: None), "hooked or replaced"),
        (lambda model, frames: model[2].threshold.fill_(-0.1), "a threshold is negative"),
    ],
)
def test_what_the_kernel_does_not_suit_runs_on_snntorch_and_says_why(change, reason, paths):
    model, frames = firing_net((20, 20)), counts(2, 4, 2, 20, 20)
    change(model, frames)
    assert torch.equal(model(frames), model.spikes(frames)[-1])
    assert [reason in message for message in paths.messages] == [True]


def test_a_run_names_its_kernel_once_and_may_resume_on_the_other(tmp_path):
    flags = [*small("snn"), "--precision", "fp64", "--optimizer", "sgd"]
    assert train(tmp_path / "fast", *flags).output.count("using    the event-driven kernel, in float64") == 1
    train(tmp_path / "mixed", *flags, "--max-steps", 3)
    assert "snnTorch's neurons, as asked" in train(tmp_path / "mixed", "--resume", "--backend", "snntorch").output
    torch.testing.assert_close(weights(tmp_path / "mixed"), weights(tmp_path / "fast"), atol=1e-6, rtol=0)
    assert not summary(tmp_path / "fast")["warnings"]


def test_the_triton_kernels_give_their_references_results_in_the_interpreter():
    pytest.importorskip("triton")
    program = (
        "from references import *; compare_the_scan_with_snntorch('cpu'); compare_tritons_noise_with_torchs('cpu')"
    )
    env = {"TRITON_INTERPRET": "1", "PYTHONPATH": str(ROOT / "tests")}
    assert command(sys.executable, "-c", program, env=env).wait().output.count("compared") == 2


def test_keeping_the_membranes_and_computing_them_again_give_the_same_bits(monkeypatch):
    model, frames = firing_net((20, 20), learn_beta=True), counts(3, 6, 2, 20, 20)
    spikes = model(frames)
    kept, second_pass = (torch.autograd.grad(spikes.sum(), list(model.parameters()), retain_graph=True) for _ in "12")
    monkeypatch.setattr("anyrank.models.kernels.events.MAX_KEPT_BYTES", 0)
    computed_again = torch.autograd.grad(model(frames).sum(), list(model.parameters()))
    assert all(gradient.any() for gradient in kept)
    torch.testing.assert_close([second_pass, computed_again], [kept, kept], rtol=0, atol=0)


def wrong_scan(layer, currents, steps):
    return neurons.step_by_step(layer, 1.1 * currents, steps)


def failing_scan(*_):
    raise RuntimeError("no compiler")


@pytest.mark.parametrize("scan", [wrong_scan, failing_scan])
def test_a_scan_that_differs_or_fails_is_not_used(scan, monkeypatch, caplog):
    monkeypatch.setattr(neurons, "fused", scan)
    with torch.no_grad():
        assert not neurons.fused_works.__wrapped__(torch.device("cpu"), torch.float32)
    assert [(each.levelname, "snnTorch's slower neurons" in each.message) for each in caplog.records] == [
        ("WARNING", True)
    ]
