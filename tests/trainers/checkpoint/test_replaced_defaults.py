"""A paused run of the zoo goes on with its own network and loss, even where the default is now another.

The files in `fixtures/format-2` were written by commit 6ddfbd0. Never write them again with later code.
"""

import json
import shutil

import pytest
from files import small_rated_set
from jobs import ROOT, largest_gap, rows, train, weights
from safetensors.torch import load_file
from toys import SMALL_DATA

import anyrank
from anyrank.arguments import parse_training
from anyrank.models import ProbabilisticUNet

FIXTURE = ROOT / "tests/fixtures/format-2"


@pytest.mark.parametrize("name", ["probabilistic", "hebbian-stack"])
def test_it_resumes_to_its_own_result(name, tmp_path):
    out = shutil.copytree(FIXTURE / name / "run", tmp_path / "run")
    data = small_rated_set(tmp_path / "data") if name == "probabilistic" else SMALL_DATA["hebbian"]
    assert "resumed at step 4\n" in train(out, "--resume", "--data", data).output
    assert largest_gap(weights(out), load_file(FIXTURE / name / "final.safetensors")) < 1e-9
    for row, expected in zip(rows(out), json.loads((FIXTURE / name / "scores.json").read_text()), strict=True):
        assert {column: row[column] for column in expected} == pytest.approx(expected, abs=1e-9, rel=0)


def test_a_probabilistic_unet_and_its_weights_open_as_such():
    run = FIXTURE / "probabilistic/run"
    assert isinstance(anyrank.load(run).model, ProbabilisticUNet)
    options = parse_training(["--model", "uvae", "--init", str(run / "best.safetensors")])
    assert (options.probabilistic, options.mixture, options.stratified) == (True, 0, False)
