"""The manual's example of a new zoo model works with every command, and no command knows a model by its name."""

import json
import re
import sys

import pytest
from jobs import ROOT, largest_gap, spawn, summary, weights
from toys import SMALL_DATA

from anyrank import cli, zoo

PAGE = (ROOT / "docs/contributing/adding-a-model.md").read_text()


def with_the_new_model(folder, args):
    """Do what the manual says, but keep the new file outside of the repository."""
    zoo.__path__.append(str(folder))
    registration = re.search(r"```text\n(.*?)```", PAGE, re.DOTALL)[1]
    zoo.ZOO.update(eval(f"{{{registration}}}", vars(zoo)))
    sys.argv = ["anyrank", *map(str, args)]
    cli.main()


@pytest.fixture(scope="module")
def mlp(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlp")
    (folder / "mlp.py").write_text(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])

    def run(*args, processes=1):
        return spawn(with_the_new_model, folder, args, processes=processes, cwd=folder).wait().output

    flags = ["--data", SMALL_DATA["hebbian"], "--hidden", 7, "--epochs", 2, "--precision", "fp64"]
    run("train", "--model", "mlp", *flags, "--wandb", "disabled", processes=2)
    return run, folder / "runs/mlp"


def test_it_trains_and_works_with_the_other_commands(mlp):
    run, out = mlp
    assert summary(out)["processes"] == 2
    assert json.loads(run("eval", out).splitlines()[-1])["loss"] == pytest.approx(summary(out)["test"]["loss"])
    assert "Wrote 5 prediction(s)" in run("predict", out, SMALL_DATA["hebbian"] / "test", "--out", out / "predicted")
    assert "10 samples" in run("inspect", "--model", "mlp", "--data", SMALL_DATA["hebbian"])


@pytest.mark.slow
def test_it_is_exported_reported_and_checked(mlp):
    run, out = mlp
    assert "inputs (batch, 1, 28, 28) to logits" in run("export", out)
    assert "No new pictures" not in run("report", out)
    assert "No faults found" in run("check", "mlp")


def test_its_dropout_is_per_sample_and_its_help_is_shown(mlp):
    run, out = mlp
    run("train", "--config", out / "config.yaml", "--out", out.with_name("alone"))
    assert largest_gap(weights(out), weights(out.with_name("alone"))) < 1e-9
    assert "such as 0.2 for 20%" in " ".join(run("train", "--model", "mlp", "--help").split())


def test_only_the_zoo_names_its_models():
    files = [*(ROOT / "trainers").rglob("*.py"), *(ROOT / "anyrank").rglob("*.py")]
    files.remove(ROOT / "trainers/checkpoint/migrations.py")  # It describes stored runs, and a new model has none.
    outside_the_zoo = [file for file in files if not file.is_relative_to(ROOT / "anyrank/zoo")]
    assert len(outside_the_zoo) > 50
    quoted_name = re.compile("|".join(f'"{name}"' for name in zoo.ZOO))
    assert [file for file in outside_the_zoo if quoted_name.search(file.read_text())] == []
