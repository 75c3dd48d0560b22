"""`anyrank inspect`, and files that are skipped."""

import shutil

import numpy as np
import pytest
from jobs import start_training, summary, train
from PIL import Image
from toys import SMALL_DATA, small
from using_runs import anyrank_

from anyrank import cli
from anyrank.trainers import UsageError


def test_inspect_tells_counts_conventions_orphans_and_duplicates(tmp_path):
    data = shutil.copytree(SMALL_DATA["uvae"], tmp_path / "data")
    shutil.copy(data / "train/images/3.png", data / "test/images/1.png")
    (data / "val/masks/2.png").unlink()
    output = anyrank_(
        "inspect", "--model", "uvae", "--data", data, "--size", 16, "--out", tmp_path / "sheet.png", status=1
    )
    for text in (
        "10 samples",
        "4 samples",
        "1x16x16 (19)",
        "mask is above 0",
        "foreground: 25.0%",
        "2.png: it has no mask",
    ):
        assert text in output
    assert f"{data}/train/images/3.png (train) = {data}/test/images/1.png (test)" in output
    sheet = np.asarray(Image.open(tmp_path / "sheet.png"))[:96, :96]
    assert (sheet[..., 0] != sheet[..., 1]).mean() == 0.25


@pytest.mark.parametrize(
    ("model", "text"), [("snn", "0: 4, 1: 3, 2: 3"), ("hebbian", "0: 2, 1: 2, 2: 1"), ("barlow", "18x20x12 (3)")]
)
def test_inspect_finds_no_fault_in_clean_data(model, text, tmp_path):
    assert text in anyrank_("inspect", "--model", model, "--data", SMALL_DATA[model], "--out", tmp_path)
    assert np.asarray(Image.open(tmp_path / "samples.png")).std() > 10


def test_a_run_records_the_files_that_it_skipped(tmp_path):
    (bad := shutil.copytree(SMALL_DATA["snn"], tmp_path / "data") / "val/0/9.bin").write_bytes(b"cut")
    flags = [*small("snn"), "--data", tmp_path / "data", "--max-steps", 1]
    assert str(bad) in start_training(tmp_path / "out", *flags).wait(2).output
    assert "Skipped 1 file" in train(tmp_path / "out", *flags, "--skip-bad").output
    assert summary(tmp_path / "out")["skipped"] == {str(bad): "its 3 bytes are not a whole number of 5-byte events"}


def test_inspect_replaces_only_its_own_sheet(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["--model", "hebbian", "--data", str(SMALL_DATA["hebbian"])]
    assert cli.inspect(flags) == cli.inspect(flags) == 0
    for name, out in (("hebbian-samples.png", []), ("mine.png", ["--out", "mine.png"])):
        Image.new("L", (3, 3)).save(name)
        with pytest.raises(UsageError, match="--overwrite"):
            cli.inspect([*flags, *out])
        assert np.asarray(Image.open(name)).shape == (3, 3)
        cli.inspect([*flags, *out, "--overwrite"])
        assert np.asarray(Image.open(name)).shape != (3, 3)
