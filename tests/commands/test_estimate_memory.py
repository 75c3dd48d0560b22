"""`anyrank estimate-memory` on a machine without a GPU. tests/gpu compares its numbers with an allocator's."""

import json
import resource
import shlex
import subprocess

import pytest
from jobs import ANYRANK, command, spawn
from measured_memory import estimate, recipe

from anyrank import cli
from anyrank.arguments import parse_training

MIB = 2**20
MLP_BYTES = 4 * (4 * 1024 * 1025 + 10 * 1025)  # The weights of `mlp` with --width 1024.
WIDE_MLP = [*recipe("mlp"), "--width", 1024]


def options_of(line):
    words = shlex.split(line)
    assert words[:2] == ["anyrank", "train"]
    return parse_training(words[2:])


def test_stdout_is_only_json_and_nothing_is_written(tmp_path):
    words = [*ANYRANK, "estimate-memory", *map(str, WIDE_MLP), "--ema", "0.9", "--format", "json"]
    result = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=120, check=True)
    report = json.loads(result.stdout)
    assert "A recipe may print." in result.stderr
    assert list(tmp_path.iterdir()) == []

    parts = report["parts"]
    assert sum(parts.values()) == report["peak_bytes"]
    assert report["needed_bytes"] == report["peak_bytes"] + sum(report["allowance"].values())
    for name, copies in (("weights", 1), ("gradients", 1), ("optimizer_state", 2)):
        assert parts[name] == pytest.approx(copies * MLP_BYTES, rel=0.01), name
    assert MLP_BYTES <= parts["anyrank_copies"] < 2 * MLP_BYTES
    assert {layer["name"] for layer in report["layers"][:4]} == {"0.0", "1.0", "2.0", "3.0"}


def test_the_text_names_the_parts_and_what_it_cannot_know():
    output = command(*ANYRANK, "estimate-memory", "--model", "hebbian", "--memory", "1G").wait().output
    for text in ("optimizer state", "CUDA context", "cuDNN's workspaces", "That fits in 1.00 GiB", "whole training"):
        assert text in output


def estimate_and_print_growth(words):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    try:
        cli.main(["estimate-memory", *map(str, words), "--format", "json"])
    finally:
        print(f"grew by {(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024} MiB", flush=True)


def test_a_batch_that_needs_a_hundred_gigabytes_takes_none_of_them():
    flags = [*recipe("resnet"), "--size", 224, "--batch-size", 4096]
    report, growth = spawn(estimate_and_print_growth, flags).wait().output.split("grew by ")
    largest_layer = json.loads(report)["layers"][0]
    assert largest_layer["bytes"] == pytest.approx(4096 * 64 * 112 * 112 * 4, rel=0.001)
    assert int(growth.split()[0]) < 500


def test_eight_ranks_in_fp16_share_the_batch_and_the_state_of_the_optimizer():
    flags = [*WIDE_MLP, "--precision", "fp16", "--depth", 8, "--no-calibrate"]
    alone = estimate(*flags, "--batch-size", 4096)["parts"]
    report = estimate(*flags, "--batch-size", 8 * 4096, "--processes", 8, "--zero-redundancy")
    assert report["parts"]["activations"] == pytest.approx(alone["activations"], rel=0.05)
    assert report["parts"]["optimizer_state"] == pytest.approx(alone["optimizer_state"] / 8, rel=0.05)
    assert report["allowance"]["nccl"] > 0


def test_frozen_weights_have_no_gradients_and_no_state():
    parts = estimate(*WIDE_MLP, "--frozen")["parts"]
    assert parts["gradients"] + parts["optimizer_state"] < MLP_BYTES / 100 < parts["weights"] / 99


@pytest.mark.parametrize("stream", ["--no-stream", "--stream"])
def test_padded_text_is_as_long_as_its_longest_sample(stream):
    report = estimate(*recipe("transformer"), stream, "--tokens", 401, "--samples", 1000, "--depth", 1)
    assert "sample 5, the longest of the 1000" in report["notes"][0]
    assert report["parts"]["activations"] > 2 * 32 * 400 * 1000 * 4  # The logits and their softmax.


def test_text_that_the_dataset_has_padded_is_as_long_as_its_longest_sample():
    report = estimate(*recipe("trimmed_text"))
    assert "sample 123," in report["notes"][0]
    assert report["parts"]["activations"] > 2 * 32 * 400 * 1000 * 4


@pytest.mark.parametrize(("batch_size", "is_guessed"), [(1024, False), (2**16, True)])
def test_masks_and_branches_on_data_are_followed(batch_size, is_guessed):
    report = estimate(*recipe("experts"), "--batch-size", batch_size)
    hidden_layers = report["parts"]["activations"] / (batch_size * 2048 * 4)
    assert 4 < hidden_layers < 6  # One expert and the last layer each keep two, and the backward pass adds one.
    assert any("made up" in note for note in report["notes"]) == is_guessed


def test_a_loop_that_waits_for_its_values_ends():
    report = estimate(*recipe("converging"), "--batch-size", 512)
    assert not any("made up" in note for note in report["notes"])


def test_a_loss_that_compares_samples_is_found_and_gets_the_global_batch():
    report = estimate(*recipe("contrastive"), "--batch-size", 2**14, "--processes", 8)
    assert report["parts"]["activations"] > 2 * 4 * 2**28


def test_the_command_that_fits_keeps_the_batch_and_the_largest_batch_is_the_largest():
    flags = recipe("mlp")
    report = estimate(*flags, "--batch_size=65536", "--memory=1g")
    (way,) = report["ways"]
    advised = options_of(report["command"])
    assert (report["fits"], way["keeps_result"], list(way["changes"])) == (False, True, ["max_micro_batch"])
    assert (advised.batch_size, advised.accumulate, advised.max_micro_batch) == (65536, 1, *way["changes"].values())
    assert estimate(*shlex.split(report["command"])[2:])["needed_bytes"] == way["needed_bytes"] <= 2**30

    largest = report["largest_batch_size"]
    fitting, too_large = (estimate(*flags, "--batch-size", size)["needed_bytes"] for size in (largest, largest + 1))
    assert fitting <= 2**30 < too_large


def test_batch_norm_is_never_cut_without_saying_that_the_result_changes():
    flags = [*recipe("volumes"), "--batch-norm", "--size", 64, "--batch-size", 64]
    (way,) = estimate(*flags, "--memory", "5G")["ways"]
    assert (way["changes"], way["keeps_result"]) == ({"recompute": True}, True)

    report = estimate(*flags, "--memory", "1.6G")
    assert not report["ways"][0]["keeps_result"]
    assert options_of(report["command"]).accumulate > 1
    assert all(way["needed_bytes"] <= report["memory_bytes"] for way in report["ways"])


def test_a_flag_that_the_model_cannot_take_does_not_hide_the_others():
    flags = [*recipe("overwriting"), "--batch-size", 4096]
    offloaded = estimate(*flags, "--offload-activations")["needed_bytes"]
    (way,) = estimate(*flags, "--memory", f"{offloaded // MIB + 1}M")["ways"]
    assert (way["changes"], way["keeps_result"]) == ({"offload_activations": True}, True)


def test_a_card_that_the_allowance_fills_is_not_blamed_on_the_model(capsys):
    with pytest.raises(SystemExit):
        cli.main(["estimate-memory", *map(str, recipe("mlp")), "--memory", "500M"])
    assert "The allowance alone fills such a card" in capsys.readouterr().out


def test_the_status_is_1_if_nothing_fits():
    report = estimate(*recipe("mlp"), "--memory", "500M", status=1)
    assert (report["command"], report["ways"], report["largest_batch_size"]) == (None, [], None)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "uvae", "--memory", "40"], "expected a size such as 40G"),
        (["--model", "uvae", "--data", "nowhere"], "nowhere"),
        ([*recipe("mlp"), "--shards", 2, "--processes", 4], "4 processes cannot share 2 shard(s)"),
        (recipe("broken"), "The recipe has failed with RuntimeError: mat1 and mat2 shapes cannot be multiplied"),
    ],
)
def test_bad_input_gets_its_cause_and_no_traceback(flags, message):
    output = command(*ANYRANK, "estimate-memory", *flags).wait(2).output
    assert message in output
    assert "Traceback" not in output
