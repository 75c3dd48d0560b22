"""What --shards reports, refuses and records, and how `check`, `verify` and `compare` treat it."""

import json
import re
import shutil
from pathlib import Path

import pytest
import shard_recipes as recipes
import torch
from jobs import ANYRANK, command, spawn, start_training, summary
from toys import TOY, toy

import anyrank
from anyrank.arguments import parse_training
from anyrank.checks.recipes.checker import find_faults
from anyrank.commands.compare import compare_runs
from anyrank.launch.determinism import deterministic_algorithms

QUICK = {"shards": 5, "epochs": 2, "batch_size": 10, "log_every": 1, "wandb": "disabled"}


def line_of(recipe):
    lines = Path(recipes.__file__).read_text().splitlines()
    number = next(number for number, line in enumerate(lines, 1) if line.endswith(f"# at: {recipe.__name__}"))
    return f"shard_recipes.py:{number}: "


def check(recipe, *flags):
    return find_faults(parse_training(["--model", f"{recipes.__file__}:{recipe.__name__}", *flags]))


@pytest.mark.parametrize("recipe", recipes.ESCAPING)
def test_state_that_escapes_is_reported_with_its_line(recipe, tmp_path):
    warnings = anyrank.train(recipe, out=tmp_path, **QUICK).summary["warnings"]
    (warning,) = [warning for warning in warnings if "Even with --shards" in warning]
    assert line_of(recipe) in warning


def train_own_collective(out):
    anyrank.train(recipes.own_collective, out=out, **QUICK)


def test_a_collective_sees_one_rank_and_so_changes_no_bit(tmp_path):
    for processes in (1, 2):
        spawn(train_own_collective, tmp_path / str(processes), processes=processes).wait()
    assert (summary(tmp_path / "2")["processes"], summary(tmp_path / "2")["warnings"]) == (2, [])
    assert summary(tmp_path / "2")["weights_sha256"] == summary(tmp_path / "1")["weights_sha256"]


def test_only_what_escapes_the_shards_is_a_finding():
    assert check(recipes.like_ddp, "--shards", "4") == []
    (finding,) = check(recipes.own_generator, "--shards", "4")
    assert finding.id == "shard-changes-variable"


def test_more_processes_than_shards_are_refused_before_anything_is_written(tmp_path):
    job = start_training(tmp_path / "run", *TOY, "--shards", 1, processes=2, hook=toy()).wait(2)
    assert job.output.count("2 processes cannot share 1 shard(s)") == 1
    assert not (tmp_path / "run").exists()


def test_options_that_do_not_go_with_shards(tmp_path):
    with pytest.raises(anyrank.UsageError, match="--shards cannot be used with --compile"):
        anyrank.train(recipes.like_ddp, out=tmp_path, compile=True, **QUICK)
    with pytest.raises(anyrank.UsageError, match="at least twice the number of --shards"):
        anyrank.train(recipes.like_ddp, out=tmp_path, **QUICK | {"shards": 6})
    with pytest.raises(anyrank.UsageError, match="--accumulate would have no effect with --shards"):
        anyrank.train(recipes.everything, out=tmp_path, accumulate=2, **QUICK)
    run = anyrank.train(recipes.everything, out=tmp_path, max_steps=1, **QUICK | {"shards": 8})
    (warning,) = run.summary["warnings"]
    assert "BatchNorm gets a single sample" in warning


def test_a_resume_keeps_the_shards_and_warns_of_another_library(tmp_path, monkeypatch):
    threads = torch.get_num_threads()
    paused = anyrank.train(recipes.like_ddp, out=tmp_path, max_steps=2, **QUICK)
    assert (paused.summary["threads"], torch.get_num_threads()) == (1, threads)
    assert paused.summary["environment"]["torch"] == torch.__version__
    assert {"processor", "anyrank", "numba"} < paused.summary["environment"].keys()
    with pytest.raises(anyrank.UsageError, match="--shards changed from 5 to 2"):
        anyrank.train(recipes.like_ddp, out=tmp_path, resume=True, shards=2)

    assert anyrank.train(recipes.like_ddp, out=tmp_path, resume=True, max_steps=3).summary["warnings"] == []
    version = recipes.np.__version__
    monkeypatch.setattr(recipes.np, "__version__", "9.9.9")
    (warning,) = anyrank.train(recipes.like_ddp, out=tmp_path, resume=True, max_steps=4).summary["warnings"]
    assert warning.endswith(f"unbroken run, since numpy changed from {version} to 9.9.9 at step 3.")


def test_an_operation_without_a_deterministic_algorithm_is_named(tmp_path):
    def loss(model, batch):
        inputs = batch[0].put_(torch.tensor([0]), torch.ones(1))  # It has none on a CPU either.
        return recipes.cross_entropy(model, (inputs, batch[1]))

    line = loss.__code__.co_firstlineno + 1
    with deterministic_algorithms(), pytest.raises(anyrank.RunError, match=f":{line}: put_ has no deterministic"):
        anyrank.train(recipes.make(loss=loss), out=tmp_path, **QUICK)
    assert not torch.are_deterministic_algorithms_enabled()


def test_compare_says_where_runs_first_differ(tmp_path):
    def compare(*names):
        return compare_runs([tmp_path / name for name in names], tmp_path / "page.html")

    run = anyrank.train(recipes.like_ddp, out=tmp_path / "a", **QUICK)
    anyrank.train(recipes.like_ddp, out=tmp_path / "b", **QUICK | {"log_every": 2})
    sha256 = run.summary["weights_sha256"]
    assert f"a and b do not differ. At step 6, both have weights with the SHA-256 {sha256}" in compare("a", "b")

    anyrank.train(recipes.like_ddp, out=tmp_path / "c", max_steps=3, **QUICK)
    anyrank.train(recipes.like_ddp, out=tmp_path / "c", resume=True, lr=0.5)
    assert "a and c first differ at logged step 5, in train/loss." in compare("a", "c")
    assert "first differ at logged step 5" in (tmp_path / "page.html").read_text()

    shutil.copytree(tmp_path / "a", tmp_path / "d")
    file = tmp_path / "d/metrics.jsonl"
    file.write_text(file.read_text().replace(run.history[2]["weights_sha256"], "0" * 64))
    assert re.findall(r"\w and \w \w+ \w+.*?[.]", compare("a", "b", "c", "d")) == [
        "a and b do not differ.",
        "a and d first differ at logged step 3, in weights_sha256.",
    ]


def verify(recipe, status, *flags):
    words = [f"{recipes.__file__}:{recipe.__name__}", "--shards", 3, "--batch-size", 9, *flags]
    return command(*ANYRANK, "verify", *words).wait(status, seconds=400).output


@pytest.mark.slow
def test_verify_compares_hashes_in_the_runs_own_precision():
    output = verify(recipes.everything, 0, "--precision", "bf16")
    hashes = re.findall(r"\b[0-9a-f]{64}\b", output)
    assert (len(hashes), len(set(hashes))) == (4, 1)
    assert "3 shard(s) in bf16" in output
    assert "warning" not in output


def test_verify_names_the_first_step_that_differs():
    output = verify(recipes.counter_in_a_closure, 1, "--processes", 1, 2)
    assert "With 2 processes, the run first differs at step 1, in " in output


@pytest.mark.slow
def test_eval_repeats_the_runs_scores_to_the_last_bit(tmp_path):
    run = anyrank.train(recipes.everything, out=tmp_path, **QUICK)
    output = command(*ANYRANK, "eval", tmp_path, "--processes", 2).wait().output
    assert json.loads(output.splitlines()[-1])["loss"] == run.summary["val"]["loss"]
