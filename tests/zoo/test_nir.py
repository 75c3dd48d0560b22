"""Spiking nets as NIR graphs, read back by snnTorch's importer."""

import io

import pytest
import torch
from jobs import train
from references import counts
from toys import small
from using_runs import anyrank_

from anyrank.config.validation import check_options
from anyrank.inference.trained import Trained
from anyrank.trainers import UsageError
from anyrank.zoo import snn
from anyrank.zoo.options import SNNOptions
from anyrank.zoo.snn_export import export_nir

nir = pytest.importorskip("nir")
pytest.importorskip("nirtorch")

FACTS = {"shape": [12, 2, 21, 26], "classes": list("abcde")}


def trained(**given):
    options = SNNOptions(model="snn", **given)
    torch.manual_seed(0)
    model = snn.network(options, FACTS).eval()
    for name, parameter in model.named_parameters():
        parameter.data *= 0.9 + 0.1 * torch.rand(()) if name.endswith(("beta", "threshold")) else 6
    return Trained(model, options, FACTS)


def imported_spikes(file, frames):
    from snntorch.import_nir import import_from_nir

    imported = import_from_nir(nir.read(file))
    return torch.stack([imported(frame)[0] for frame in frames.unbind(1)])


@pytest.mark.parametrize(
    "given",
    [
        {"pool": "average", "beta": 0.9, "learn_beta": True, "learn_threshold": True},
        {"pool": "average-spikes", "beta": 0.8},
        {"pool": "max-spikes"},
        {"pool": "none", "widths": [3], "hidden": [20], "beta": 1},
        {"widths": [], "hidden": [20, 9], "beta": 0, "threshold": 0.4},
    ],
)
def test_an_independent_importer_gives_the_same_spikes(given):
    net = trained(reset="zero", **given)
    frames = counts(3, *FACTS["shape"], rate=0.3)
    expected = net.model(frames)
    assert all(0.005 < layer.mean() < 0.9 for layer in net.model.spikes(frames))
    assert torch.equal(imported_spikes(io.BytesIO(export_nir(net).contents), frames), expected)


@pytest.mark.parametrize(
    ("given", "lack"),
    [({}, "no max pooling of currents and no neurons"), ({"pool": "average", "reset": "none"}, "has no neurons")],
)
def test_a_net_that_nir_cannot_hold_is_refused_with_the_flag_for_one_that_it_can(given, lack):
    with pytest.raises(UsageError, match=f"{lack}.*Train one with --nir\\.$"):
        export_nir(trained(**given))


@pytest.mark.parametrize("given", [{"pool": "max"}, {"reset": "subtract"}])
def test_the_flag_refuses_what_nir_lacks(given):
    with pytest.raises(UsageError, match="--nir needs"):
        check_options(SNNOptions, {"model": "snn", "nir": True, **given})


@pytest.mark.parametrize("given", [{"data": "digits", "coding": "rate"}, {"data": "mnist"}])
def test_for_still_images_the_flag_changes_only_the_network(given):
    usual, for_nir = (check_options(SNNOptions, {"model": "snn", "nir": flag, **given}) for flag in (False, True))
    assert {name for name, value in for_nir if value != getattr(usual, name)} == {"nir", "pool", "reset"}


@pytest.mark.parametrize("pool", ["average", "max-spikes"])
def test_plain_weights_tell_their_neurons_wherever_the_pooling_is(pool):
    neurons = {"reset": "zero", "beta": 0.8, "threshold": 0.4}
    implied = snn.options_from_weights(trained(pool=pool, **neurons).model.state_dict())
    assert {name: implied.get(name) for name in neurons} == neurons


@pytest.mark.slow
def test_the_command(run, tmp_path):
    assert "--nir" in anyrank_("export", run("snn"), "--format", "nir", "--out", tmp_path, status=2)
    assert "--format snntorch or nir" in anyrank_("export", run("snn"), "--format", "onnx", status=2)
    train(tmp_path, *small("snn"), "--nir", "--epochs", 1)
    anyrank_("export", tmp_path, "--format", "nir")
    anyrank_("export", tmp_path, "--out", tmp_path / "by_suffix.nir")
    assert 'reset_mechanism="zero"' in anyrank_("export", tmp_path)
    for name in ("model.nir", "by_suffix.nir"):
        assert imported_spikes(tmp_path / name, counts(2, 6, 2, 18, 20)).shape == (6, 2, 3)
