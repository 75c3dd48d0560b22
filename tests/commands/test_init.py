"""Starting from given weights, with --init."""

import shutil

import pytest
import torch
from jobs import largest_gap, start_training, train, weights
from safetensors.torch import load_file
from toys import SMALL_DATA, plain_snntorch, small

import anyrank
from anyrank.arguments import parse_training
from anyrank.commands.loading import load_trained


@pytest.mark.parametrize(("flags", "message"), [("--beta 0.3", "--beta is 0.9 in"), ("--model uvae", "of snn, not")])
def test_options_that_contradict_the_weights_are_refused(flags, message, run):
    with pytest.raises(anyrank.UsageError, match=message):
        parse_training(["--init", str(run("snn")), "--threshold", "0.15", *flags.split()])


def test_init_takes_a_run_and_its_network_options_and_is_not_needed_to_resume(run, tmp_path):
    source = shutil.copy(run("uvae") / "best.safetensors", tmp_path / "copy.safetensors")
    train(out := tmp_path / "out", "--init", source, "--data", SMALL_DATA["uvae"], "--lr", 1e-12, "--max-steps", 1)
    assert largest_gap(*({"w": each["dec12.weight"]} for each in (weights(out), load_file(source)))) < 1e-6
    source.unlink()
    train(out, "--resume", "--max-steps", 2)


@pytest.mark.parametrize("bare", [False, True])
def test_init_takes_a_plain_snntorch_sequential_saved_under_dataparallel(bare, tmp_path):
    plain = plain_snntorch(32, 0.8)
    state = {
        f"module.{name}": each for name, each in (plain.named_parameters() if bare else plain.state_dict().items())
    }
    torch.save({"state_dict": state, "epoch": 3}, file := tmp_path / "net.pth")
    options = parse_training(["--model", "snn", "--init", str(file), "--sensor", "18"])
    loaded = load_trained(options).model.state_dict()
    assert torch.equal(loaded["7.weight"], plain[7].weight)
    assert [loaded["2.beta"].item(), options.beta] == pytest.approx([0.5 if bare else 0.8] * 2)


def test_weights_that_do_not_fit_are_refused_by_their_keys(run, tmp_path):
    state = weights(run("hebbian"))
    torch.save({"stranger": state.pop("readout.bias"), **state}, tmp_path / "odd.pt")
    output = (
        start_training(tmp_path / "out", *small("hebbian"), "--init", tmp_path / "odd.pt", "--hidden", 5).wait(2).output
    )
    assert all(word in output for word in ('"stranger"', '"readout.bias"', "size mismatch for weight"))
    torch.save(torch.nn.Linear(1, 1), tmp_path / "whole.pt")
    with pytest.raises(anyrank.UsageError, match="holds more than tensors"):
        parse_training(["--model", "snn", "--init", str(tmp_path / "whole.pt")])


def test_init_reproduces_the_published_networks_logits(shared):
    options = parse_training(
        ["--model", "uvae", "--size", "128x64", "--init", str(shared("reference/uvae-weights.safetensors"))]
    )
    expected = load_file(shared("reference/uvae-outputs.safetensors"))
    torch.testing.assert_close(
        load_trained(options).model(expected["image"]).logits, expected["logits"], atol=1e-5, rtol=0
    )
