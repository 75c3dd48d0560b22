"""Paused runs of format version 1 open whole, and train on to the result that they would have had.

The files in `fixtures/format-1-features` were written by commit f0751f7. Never write them again with later code.
"""

import json
import shutil

import pytest
from jobs import ROOT, largest_gap, rows, summary, train, weights
from safetensors.torch import load_file

import anyrank
from anyrank.commands.compare import compare_runs

FIXTURE = ROOT / "tests/fixtures/format-1-features"
FUNCTIONS = {
    "several-updates": "several_updates",
    "stream": "stream",
    "sampler": "sampler",
    "ema": "classifier",
    "python-state": "python_state",
    "lora": "lora",
    "shards": "classifier",
    "val-fraction": "without_validation",
}


def recipe_of(name):
    return f"{FIXTURE / 'recipes.py'}:{FUNCTIONS.get(name, name.replace('-', '_'))}"


def copy_of(name, tmp_path):
    return shutil.copytree(FIXTURE / name / "run", tmp_path / name)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_released_run_opens_whole(name, tmp_path):
    out = copy_of(name, tmp_path)
    run = anyrank.load(out, recipe_of(name))
    assert (run.summary["status"], [row["step"] for row in run.history]) == ("paused", [1, 2, 3, 4])
    assert largest_gap(run.best_weights, weights(out, "best")) == 0
    assert largest_gap({key: run.model.state_dict()[key] for key in run.weights}, weights(out)) == 0
    assert name in compare_runs([out], tmp_path / "compare.html")


@pytest.mark.parametrize(("name", "processes"), [(name, 1 + number % 2) for number, name in enumerate(FUNCTIONS)])
def test_a_released_run_trains_on_to_its_own_result(name, processes, tmp_path):
    out = copy_of(name, tmp_path)
    job = train(out, "--resume", "--model", recipe_of(name), processes=processes)

    assert "resumed at step 4\n" in job.output
    assert summary(out)["status"] == "done"
    # With --shards, another processor or release of a library gets a note.
    assert [text for text in summary(out)["warnings"] if "The bits may differ" not in text] == []
    assert largest_gap(weights(out), load_file(FIXTURE / name / "final.safetensors")) < 1e-9
    assert largest_gap(weights(out, "best"), load_file(FIXTURE / name / "final-best.safetensors")) < 1e-9
    for row, expected in zip(rows(out), json.loads((FIXTURE / name / "scores.json").read_text()), strict=True):
        assert {column: row[column] for column in expected} == pytest.approx(expected, abs=1e-9, rel=0)


def resume_twice(name, function, tmp_path):
    """Return the folder, and the outputs of the first job of this release and of the one after it."""
    out = copy_of(name, tmp_path)
    first = train(out, "--resume", "--model", recipe_of(function), "--max-steps", 7)
    return out, first.output, train(out, "--resume").output


def test_a_released_run_with_a_woken_teacher_gets_its_statistics_back_and_says_so_once(tmp_path):
    out, first, second = resume_twice("frozen-teacher", "frozen_teacher", tmp_path)
    assert ("The frozen teacher stays in eval mode." in first, "warning" in second) == (True, False)
    assert weights(FIXTURE / "frozen-teacher/run")["teacher.1.running_mean"].any()
    assert not weights(out)["teacher.1.running_mean"].any()
    assert len(summary(out)["warnings"]) == 1


def test_a_released_run_that_was_shuffled_goes_on_in_order(tmp_path):
    out, first, _ = resume_twice("in-order", "in_order", tmp_path)
    assert "keep the order of their DataLoader" in first
    assert [row["train/position"] for row in rows(out)[-3:]] == [3.5, 11.5, 19.5]


def test_a_released_run_loses_its_secret_and_its_ignored_options_but_not_its_result(tmp_path):
    out, first, _ = resume_twice("ignored-flags", "own_optimizer", tmp_path)
    assert "never had an effect: optimizer sgd, weight_decay 0.5, schedule cosine" in first
    assert "revoke it" in first
    assert [file for file in out.rglob("*.*") if b"made-up-token" in file.read_bytes()] == []
    assert anyrank.load(out).options["optimizer"] is None
    assert largest_gap(weights(out), load_file(FIXTURE / "ignored-flags/final.safetensors")) < 1e-9


def test_a_released_config_repeats_its_run(tmp_path):
    config = FIXTURE / "python-state/run/config.yaml"
    run = anyrank.train(recipe_of("python-state"), config=config, out=tmp_path, max_steps=None)
    assert largest_gap(run.weights, load_file(FIXTURE / "python-state/final.safetensors")) < 1e-9
