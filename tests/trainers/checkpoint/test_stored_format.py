"""What a paused run depends on: the data order, the noise and the dropout masks of format version 1.

The files in `fixtures/format-1*` were written by commit 7f4516e. Never write them again with later code.
"""

import json
import random
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jobs import ROOT, largest_gap, rows, start_training, summary, train, weights
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import Dataset
from toys import SMALL_DATA

import anyrank
from anyrank.arguments import parse_training

FIXTURE = ROOT / "tests/fixtures/format-1-noise"
OWN_RECIPE = f"{FIXTURE / 'recipes.py'}:dropout_and_batch_norm"


class IndexAndDraws(Dataset):
    def __len__(self):
        return 11

    def __getitem__(self, index):
        return index, torch.tensor([torch.randint(1000, ()), np.random.randint(1000), random.randrange(1000)])


def record_a_run(out):
    """All that the recipe's functions are given or draw, in two epochs with gradient accumulation."""
    record = {"order": [], "keys": [], "dataset": [], "noise": [], "dropout": []}
    first, second = nn.Dropout(0.5), nn.Dropout(0.5)

    def augment(batch, keys):
        record["keys"].append(keys.tolist())
        return batch

    def loss(model, batch, keys):
        indices, draws = batch
        ones = torch.ones(len(keys), 12)
        masks = [first(ones)]
        masks += [second(ones.T).T]
        masks += [F.dropout(ones) for _ in range(2)]
        noise = [anyrank.rand(keys, 2), anyrank.randn(keys, 2, stream=3), torch.randn(len(keys), 2)]
        record["order"].append(indices.tolist())
        record["keys"].append(keys.tolist())
        record["dataset"].append(draws.tolist())
        record["noise"].append([*torch.cat(noise).flatten().tolist(), torch.rand(()).item(), random.random()])
        record["dropout"].append(["".join(str(int(kept)) for kept in mask.bool().flatten()) for mask in masks])
        return model(ones)

    def recipe():
        return anyrank.Recipe(
            model=nn.Linear(12, 1), train=IndexAndDraws(), val=IndexAndDraws(), loss=loss, augment=augment
        )

    run = anyrank.train(recipe, out=out, seed=7, epochs=2, batch_size=5, accumulate=2, wandb="disabled")
    assert run.summary["warnings"] == []
    # The dry run comes first. An epoch then has 4 micro-batches that train and 5 that validate.
    return {name: values[-2 * (13 if name == "keys" else 9) :] for name, values in record.items()}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    return record_a_run(tmp_path_factory.mktemp("recorded"))


@pytest.fixture(scope="module")
def pinned():
    return json.loads((FIXTURE / "draws.json").read_text())


@pytest.mark.parametrize("name", ["order", "keys", "dataset", "dropout"])
def test_the_data_order_keys_and_dropout_masks_are_as_released(name, recorded, pinned):
    assert recorded[name] == pinned[name]


def test_the_noise_is_as_released(recorded, pinned):
    for values, expected in zip(recorded["noise"], pinned["noise"], strict=True):
        assert values == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "processes", "flags"),
    [
        ("own", 1, ["--recompute"]),
        ("own", 3, []),
        ("own-accumulated", 2, []),
        ("uvae", 2, []),
        ("snn", 1, []),
        ("barlow", 2, []),
    ],
)
def test_a_released_paused_run_resumes_to_its_own_result(name, processes, flags, tmp_path):
    out = shutil.copytree(FIXTURE / name / "run", tmp_path / "run")
    where = ["--data", SMALL_DATA[name]] if name in SMALL_DATA else ["--model", OWN_RECIPE]
    job = train(out, "--resume", *where, *flags, processes=processes)

    assert "resumed at step 4\n" in job.output
    assert summary(out)["status"] == "done"
    assert largest_gap(weights(out), load_file(FIXTURE / name / "final.safetensors")) < 1e-9
    for row, expected in zip(rows(out), json.loads((FIXTURE / name / "scores.json").read_text()), strict=True):
        assert {column: row[column] for column in expected} == pytest.approx(expected, abs=1e-9, rel=0)


def test_a_released_run_keeps_its_behaviour_where_options_were_added_later(tmp_path):
    out = shutil.copytree(FIXTURE / "uvae" / "run", tmp_path / "run")
    options = parse_training(["--resume", "--out", str(out)])
    assert options.ignore_index == ["none"]
    job = start_training(out, "--resume", "--data", SMALL_DATA["uvae"], "--flip", "both").wait(2)
    assert "--flip changed from none to both" in job.output


def test_released_weights_keep_their_behaviour_where_options_were_added_later(tmp_path):
    file = tmp_path / "weights.safetensors"
    save_file({"weight": torch.ones(1)}, file, {"options": json.dumps({"model": "hebbian"})})
    options = parse_training(["--init", str(file), "--model", "hebbian"])
    assert (options.preset, options.layers) == ("quick", [])
