"""`anyrank check SCRIPT.py` on the scripts in examples/scripts, and on their mended twins."""

import re

import pytest
from jobs import ROOT
from scripts import assert_ran_to_its_end, check, marked

FOLDER = ROOT / "examples/scripts"
WHOLE = sorted(file for file in FOLDER.glob("*.py") if not file.stem.endswith("_mended"))
SMALL = sorted(file for file in FOLDER.glob("small/*.py") if file.stem != "toy")
SHAPES = {
    "hebbian_trainer": "one GPU",
    "loss_through_module": "DistributedDataParallel on 2 processes",
    "mri_augmentation": "DistributedDataParallel on 2 processes",
    "spiking_net": "DataParallel",
    "vae_prior": "Accelerate on 2 processes",
}


@pytest.mark.parametrize("script", WHOLE, ids=lambda file: file.stem)
def test_a_whole_script_is_flagged_at_its_line_and_its_twin_passes(script):
    broken = check(script)
    assert_ran_to_its_end(broken, marked(script))
    assert broken.status == 1
    assert broken.shape.startswith(SHAPES[script.stem])

    twin = script.with_stem(f"{script.stem}_mended")
    mended = check(twin)
    assert_ran_to_its_end(mended, marked(twin))
    assert mended.status == 0


@pytest.mark.parametrize("script", SMALL, ids=lambda file: file.stem)
def test_a_small_script_is_flagged_at_its_line_and_passes_when_mended(script):
    still_true = [mark for mark in marked(script) if mark[2] == "DataParallel"]
    assert marked(script) != still_true
    assert_ran_to_its_end(check(script), marked(script))
    assert_ran_to_its_end(check(script, "--mended"), still_true)


def test_each_entry_of_the_troubleshooting_page_has_its_script():
    _, *entries = (ROOT / "docs/guides/troubleshooting.md").read_text().split("\n## ")
    for entry in entries:
        links = re.findall(r"\]\(\.\./\.\./(examples/scripts/[\w/]+\.py)\)", entry)
        assert links, entry
        assert {ROOT / link for link in links} <= {*WHOLE, *SMALL}
