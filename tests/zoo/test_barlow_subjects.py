"""Which table names the subjects in `anyrank predict`."""

import pytest
from files import nifti, volume
from using_runs import table

from anyrank.config.validation import check_options
from anyrank.data import DataError
from anyrank.data.files.bad_files import BadFiles
from anyrank.inference.request import PredictRequest
from anyrank.inference.trained import Trained
from anyrank.zoo import barlow
from anyrank.zoo.options import BarlowOptions


@pytest.fixture
def subjects(tmp_path):
    for number, name in enumerate("ab"):
        nifti(tmp_path / f"scans/{name}_T1.nii", volume(number, (4, 4, 4)))
    (tmp_path / "scans/participants.csv").write_text("id,family\na,beside\nb,beside\n")
    (tmp_path / "run").mkdir()

    def predict(text, given_flags=("table",)):
        if text:
            (tmp_path / "named.csv").write_text(text)
        given = {"table": str(tmp_path / "named.csv"), "group": "family", "init": str(tmp_path / "run")}
        options = check_options(BarlowOptions, {"model": "barlow", "size": "16x16x16", "width": 2, **given})
        facts = {"shape": [1, *options.size]}
        request = PredictRequest(
            [str(tmp_path / "scans")], tmp_path / "out", BadFiles(False), False, False, 0, given_flags
        )
        barlow.predict(Trained(barlow.network(options, facts).eval(), options, facts), request)
        return [row["subject"] for row in table(tmp_path / "out/embeddings.csv")]

    return predict


@pytest.mark.parametrize(
    ("text", "message"),
    [("id,family\nx,1\ny,2\n", "No scan's name"), ("id,age\na,1\nb,2\n", "no column 'family'"), (None, "Cannot read")],
)
def test_a_named_table_that_does_not_fit_is_refused(text, message, subjects, tmp_path):
    with pytest.raises(DataError, match=message):
        subjects(text)
    assert not (tmp_path / "out").exists()


def test_a_scan_without_a_row_gets_a_warning(subjects, capsys):
    assert subjects("id,family\na,named\n") == ["named", "b_T1"]
    assert "1 scan(s) have no row" in capsys.readouterr().err


def test_the_table_of_training_need_not_fit_new_scans(subjects, capsys):
    assert subjects("id,family\nx,1\ny,2\n", given_flags=()) == ["beside", "beside"]
    assert "does not fit the scans" in capsys.readouterr().err
