"""report.html and `anyrank report`."""

import shutil
from html import escape

import pytest
from files import noise, save, square
from jobs import train
from toys import small
from using_runs import anyrank_, table

MARKUP, FORMULA = "<img src=x onerror=alert(1)>", "=cmd|' calc'!A0"


def test_names_stay_text_in_the_report_and_in_tables(tmp_path):
    for part in ("train", "val"):
        for number, name in enumerate((MARKUP, FORMULA)):
            save(tmp_path / f"uvae/{part}/images/{name}.png", noise(number, 16, 16))
            save(tmp_path / f"uvae/{part}/masks/{name}.png", square(number))
            save(tmp_path / f"hebbian/{part}/{name}/{FORMULA}.png", noise(number, 16, 16))
    for model in ("uvae", "hebbian"):
        train(out := tmp_path / f"{MARKUP}{model}", *small(model), "--data", tmp_path / model, "--epochs", 1)
        page = (out / "report.html").read_text()
        assert MARKUP not in page
        assert escape(MARKUP) in page.partition("Pictures")[2].partition("Curves")[0]
    anyrank_("predict", out, tmp_path / "hebbian/val", "--out", tmp_path)
    rows = table(tmp_path / "predictions.csv")
    assert [row["file"] for row in rows] == [f"{MARKUP}/{FORMULA}.png", f"'{FORMULA}/{FORMULA}.png"]
    assert {row["class"] for row in rows} == {MARKUP, f"'{FORMULA}"}


@pytest.mark.parametrize(
    ("model", "titles"),
    [
        ("uvae", ["The best and the worst Dice"]),
        ("snn", ["spike raster", "Firing rates", "Confusion"]),
        ("hebbian", ["Receptive fields", "Confusion"]),
        ("barlow", ["Two views", "correlation"]),
    ],
)
def test_a_report_has_the_models_own_pictures(model, titles, run):
    page = (run(model) / "report.html").read_text()
    assert all(title in page for title in [*titles, "memory, MiB", "rank0", "batch_size"])


def test_report_writes_the_page_again_and_keeps_its_pictures_if_the_data_is_gone(run, tmp_path):
    page = (out := shutil.copytree(run("uvae"), tmp_path / run("uvae").name)) / "report.html"
    expected = page.read_text()
    page.unlink()
    anyrank_("report", out)
    assert page.read_text() == expected
    (out / "config.yaml").write_text((out / "config.yaml").read_text().replace("data: /", "data: /gone/"))
    assert "No new pictures" in anyrank_("report", out)
    assert page.read_text().replace("/gone/", "/") == expected


def test_the_report_shows_the_best_and_the_worst_cases(run, tmp_path):
    anyrank_("eval", run("uvae"), "--part", "val", "--cases", tmp_path / "cases.csv")
    ranked = sorted(table(tmp_path / "cases.csv"), key=lambda case: -float(case["dice"]))
    captions = [f">{float(case['dice']):.3f} {case['sample'].rpartition('/')[2]}<" for case in ranked]
    assert [caption in (run("uvae") / "report.html").read_text() for caption in captions] == [1, 1, 0, 1, 1]
