"""`eval` and `predict` give each sample of a user's recipe its own result, or say why they cannot."""

import os
import signal
import sys

import numpy as np
import pytest
import torch
from jobs import ANYRANK, command, spawn
from torch import nn
from torch.utils.data import Dataset
from using_runs import anyrank_, table

import anyrank
from anyrank import cli

QUIET = {"log_with": ["none"], "epochs": 1}


def with_means():
    def loss(model, batch):
        return {"loss": (0 * model(batch) + batch).mean(), "tokens": anyrank.Mean(batch.square().sum(), batch.sum())}

    samples = torch.arange(1.0, 8)[:, None]
    return anyrank.Recipe(
        model=nn.Linear(1, 1),
        train=samples,
        val=samples,
        loss=loss,
        metrics=lambda model, batch: {"double": 2 * batch.mean().item()},
        predict=lambda model, batch: model(batch),
    )


@pytest.mark.parametrize("processes", [1, 2])
def test_each_case_has_its_own_score_although_the_loss_is_a_mean(processes, tmp_path):
    run = anyrank.train(with_means, out=tmp_path, **QUIET)
    anyrank_("eval", run.folder, "--cases", tmp_path / "cases.csv", processes=processes)
    cases = [[float(row[name]) for name in ("loss", "tokens", "double")] for row in table(tmp_path / "cases.csv")]
    assert cases == [[number, number, 2 * number] for number in range(1, 8)]


class OrderedByRank(Dataset):
    """Two of its names change places from rank to rank, as the members of a set do."""

    def __init__(self):
        self.names = [f"scan{number}" for number in range(40)]
        if os.environ.get("RANK") == "1":
            self.names[21:23] = reversed(self.names[21:23])

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return torch.tensor([float(self.names[index].removeprefix("scan"))])


def differs_by_rank():
    return anyrank.Recipe(
        model=nn.Linear(1, 1),
        train=torch.ones(4, 1),
        val=OrderedByRank(),
        loss=lambda model, batch: model(batch).square(),
        predict=lambda model, batch: batch,
    )


@pytest.mark.parametrize("name", ["eval", "predict"])
def test_ranks_with_different_samples_are_refused(name, tmp_path):
    run = anyrank.train(differs_by_rank, out=tmp_path / "run", **QUIET)
    output = anyrank_(name, run.folder, "--out", tmp_path / "results", processes=2, status=2)
    assert "Between rank 0 and rank 1, the contents of the validation data changed" in output
    assert not (tmp_path / "results").exists()


def from_a_table(data):
    rows = torch.from_numpy(np.loadtxt(data, delimiter=",", dtype="f", ndmin=2))
    return anyrank.Recipe(
        model=nn.Linear(2, 1),
        train=(rows[:, :2], rows[:, 2]),
        loss=lambda model, batch: (model(batch[0])[:, 0] - batch[1]).square(),
        predict=lambda model, batch: model(batch[0]),
    )


def test_an_input_that_the_recipe_cannot_use_gets_a_message(tmp_path):
    (tmp_path / "labelled.csv").write_text("1,2,3\n4,5,6\n")
    (tmp_path / "new.csv").write_text("1,2\n")
    np.save(tmp_path / "wide.npy", np.ones((2, 5), "f"))
    for recipe, options, file in [
        (from_a_table, {"data": tmp_path / "labelled.csv"}, "new.csv"),
        (with_means, {}, "wide.npy"),
    ]:
        run = anyrank.train(recipe, out=tmp_path / recipe.__name__, **options, **QUIET)
        output = anyrank_("predict", run.folder, tmp_path / file, "--out", tmp_path / "results", status=2)
        assert f"The recipe cannot use {tmp_path / file}" in output
        assert "Traceback" not in output


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
def test_output_into_a_pipe_that_has_closed_gives_no_traceback(tmp_path):
    run = anyrank.train(with_means, out=tmp_path / "run", **QUIET)
    compare = [*ANYRANK, "compare", run.folder, "--out", tmp_path / "page.html"]
    assert command("sh", "-c", '"$@" | true', "sh", *compare).wait().output == ""
    assert (tmp_path / "page.html").exists()


def check_into_a_closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    sys.stdout = os.fdopen(writer, "w")
    cli.main(["check", "--model", "tests/own_recipes.py:simple"])


def test_a_reader_that_leaves_early_causes_no_traceback():
    assert "Traceback" not in spawn(check_into_a_closed_pipe).wait(128 + signal.SIGPIPE).output
