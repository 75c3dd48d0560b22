"""--fold for the zoo's models, and the commands that follow it."""

import csv
import shutil

import pytest
from files import nifti, volume
from jobs import largest_gap, spawn, start_training, train, weights
from toys import SMALL_DATA, SMALL_ZOO, small

from anyrank import cli
from anyrank.arguments import parse_training
from anyrank.data import DataError, load_volumes
from anyrank.zoo import ZOO


def load(model, *flags):
    return ZOO[model].load().load_data(parse_training([*small(model), *flags]), {})


def names(dataset):
    return [dataset.sample_name(index) for index in range(len(dataset))]


@pytest.mark.parametrize("model", SMALL_ZOO)
def test_the_folds_cut_the_training_split_and_leave_the_others_alone(model):
    plain = load(model)
    folds = [load(model, "--fold", f"{number}/3") for number in (1, 2, 3)]
    assert sorted(name for fold in folds for name in names(fold.val)) == sorted(names(plain.train))
    assert [len(fold.val) for fold in folds] == [4, 3, 3]
    for fold in folds:
        assert sorted(names(fold.train) + names(fold.val)) == sorted(names(plain.train))
        assert fold.test.fingerprint == plain.test.fingerprint
    assert "fold 2/3 of the training split, so the data's own 5 validation sample(s) are not" in folds[1].description
    assert "fold" not in plain.description.rpartition(":")[2]
    assert names(load(model, "--fold", "2/3", "--seed", "7", "--val-fraction", "0.5").val) == names(folds[1].val)


def test_a_subjects_scans_share_a_fold(tmp_path):
    for subject, visits in enumerate([3, 1, 2, 2, 1]):
        for visit in range(visits):
            nifti(tmp_path / f"sub-{subject}_ses-{visit}_T1w.nii", volume(10 * subject + visit, (4, 4, 4)))
    subjects = []
    for number in (1, 2, 3):
        val = load_volumes(tmp_path, size=(4, 4, 4), fold=(number, 3)).val
        assert len(val) == 3
        subjects += {name.rpartition("sub-")[2][0] for name in names(val)}
    assert sorted(subjects) == list("01234")
    with pytest.raises(DataError, match=r"5 training subject\(s\) are too few for --fold 1/6"):
        load_volumes(tmp_path, size=(4, 4, 4), fold=(1, 6))
    with pytest.raises(DataError, match="There is no fold 0/3"):
        load_volumes(tmp_path, size=(4, 4, 4), fold=(0, 3))


def test_inspect_follows_the_fold(tmp_path, capsys):
    cli.inspect([*small("uvae"), "--fold", "1/5", "--out", str(tmp_path)])
    output = capsys.readouterr().out
    assert "train        8 samples" in output
    assert "val          2 samples" in output


@pytest.mark.slow
def test_a_fold_holds_through_a_resume_on_other_ranks_and_in_eval(tmp_path):
    flags = [*small("uvae"), "--fold", "2/3", "--epochs", 2, "--precision", "fp64"]
    whole = tmp_path / "whole"
    resumed = tmp_path / "resumed"
    assert "are not used" in train(whole, *flags).output
    train(resumed, *flags, "--max-steps", 1)
    assert "--fold changed from 2/3 to 1/3" in start_training(resumed, "--resume", "--fold", "1/3").wait(2).output
    train(resumed, "--resume", processes=2)
    assert largest_gap(weights(whole), weights(resumed)) < 1e-9

    def scored(*flags):
        cases = ["--cases", str(tmp_path / "cases.csv"), "--overwrite"]
        spawn(cli.main, ["eval", str(whole), "--part", "val", *cases, *flags]).wait()
        return [row["sample"] for row in csv.DictReader((tmp_path / "cases.csv").read_text().splitlines())]

    assert scored() == names(load("uvae", "--fold", "2/3").val)
    other = shutil.copytree(SMALL_DATA["uvae"], tmp_path / "other")
    assert len(scored("--data", str(other))) == 5
