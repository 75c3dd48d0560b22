"""`anyrank eval`."""

import shutil

import numpy as np
import pytest
from files import save
from jobs import summary
from PIL import Image
from toys import SMALL_DATA, zoo_with_quick
from using_runs import anyrank_, scores_in, table


@pytest.mark.parametrize("model", zoo_with_quick("uvae", "hebbian"))
def test_eval_repeats_the_runs_test_scores_on_any_number_of_processes(model, run, tmp_path):
    for count in (1, 3) if model in ("uvae", "barlow") else (2,):
        output = anyrank_("eval", run(model), "--cases", tmp_path / "cases.csv", "--overwrite", processes=count)
        assert "Since the run" not in output
        scores = scores_in(output)
        assert [scores.pop(name) for name in ("data", "part", "samples")] == [str(SMALL_DATA[model]), "test", 5]
        assert scores == pytest.approx(summary(run(model))["test"], abs=1e-9)
        cases = table(tmp_path / "cases.csv")
        assert len({case["sample"] for case in cases}) == 5
        if model == "barlow":  # Its loss compares samples, so none has a loss of its own.
            assert "loss" not in cases[0]
        else:
            assert np.mean([float(case["loss"]) for case in cases]) == pytest.approx(scores["loss"], rel=1e-6)


def test_eval_keeps_the_runs_classes_and_size_on_other_data(run, tmp_path):
    for file in (SMALL_DATA["hebbian"] / "test/1").iterdir():
        save(tmp_path / "data/1" / file.name, Image.open(file).convert("RGB"))
    anyrank_("eval", run("hebbian"), "--cases", tmp_path / "own.csv")
    scores = scores_in(anyrank_("eval", run("hebbian"), "--data", tmp_path / "data", "--cases", tmp_path / "other.csv"))
    own = [(case["loss"], case["label"]) for case in table(tmp_path / "own.csv") if case["label"] == "1"]
    assert [(case["loss"], case["label"]) for case in table(tmp_path / "other.csv")] == own
    assert scores["samples"] == 2


def test_eval_says_if_the_runs_data_has_changed_or_is_unknown(run, tmp_path):
    out, data = shutil.copytree(run("snn"), tmp_path / "run"), shutil.copytree(SMALL_DATA["snn"], tmp_path / "data")
    (out / "config.yaml").write_text((out / "config.yaml").read_text().replace(str(SMALL_DATA["snn"]), str(data)))
    next((data / "test").rglob("*.bin")).unlink()
    assert "the test data changed from 5 to 4 samples" in anyrank_("eval", out)
    assert "with --data" in anyrank_("eval", shutil.copy(out / "best.safetensors", tmp_path), status=2)
