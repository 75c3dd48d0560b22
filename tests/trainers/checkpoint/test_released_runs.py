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
