"""`anyrank compare`, on run folders that are written by hand and on stored ones."""

import json
import re
import shutil
import sys

import pytest
import yaml
from bs4 import BeautifulSoup
from jobs import ANYRANK, ROOT, command, summary, train
from toys import small

from anyrank.commands.compare import compare_runs
from anyrank.configuration import resolve_options
from anyrank.trainers import UsageError
from anyrank.trainers.checkpoint.config_file import read_options


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def make(tmp_path):
    def make(name, val=None, test=None, status="done", losses=(2.0, 1.0), **options):
        folder = tmp_path / name
        folder.mkdir(parents=True)
        (folder / "config.yaml").write_text(yaml.safe_dump({"model": "gone.py:recipe"} | options))
        written = {"status": status, "steps": 20, "val": {"loss": 1.0} if val is None else val, "test": test or {}}
        (folder / "summary.json").write_text(json.dumps(written))
        rows = [{"step": 15 * (n + 1), "train/loss": loss, "val/loss": loss} for n, loss in enumerate(losses)]
        (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return folder

    return make


@pytest.fixture
def compare(tmp_path):
    """Returns the printed paragraphs, each as rows of cells."""

    def compare(*folders):
        text = compare_runs(list(folders), tmp_path / "compare.html")
        assert text.endswith(f"Wrote {tmp_path / 'compare.html'}")
        return [[re.split(r"  +", line) for line in part.splitlines()] for part in text.split("\n\n")[:-1]]

    return compare


def page(folder):
    return BeautifulSoup((folder / "compare.html").read_text(), "html.parser")


def test_only_options_that_differ_and_can_change_a_result_are_shown(make, compare):
    first = make("a", lr=0.00010001, workers=2, log_every=1, data="x", init="w.pt", hidden=8, depth=2)
    second = make("b", {"loss": 0.5}, {"loss": 0.25}, lr=0.0001, data="y", hidden=16, depth=2, epochs=10)
    (header, *rows), _ = compare(first, second)
    assert [dict(zip(header, row, strict=True)) for row in rows] == [
        {"run": "a", "data": "x", "init": "w.pt", "lr": "0.00010001", "hidden": "8", "steps": "20"}
        | {"val loss": "1", "test loss": "-"},
        {"run": "b", "data": "y", "init": "none", "lr": "0.0001", "hidden": "16", "steps": "20"}
        | {"val loss": "0.5", "test loss": "0.25"},
    ]


def test_options_that_an_earlier_release_lacked_are_no_difference(compare, tmp_path):
    old = ROOT / "tests/fixtures/format-1/run"
    new = shutil.copytree(old, tmp_path / "new")
    (new / "config.yaml").write_text(yaml.safe_dump(resolve_options(read_options(old / "config.yaml")).stored()))
    runs, differences, _, notes = compare(old, new)
    assert runs[0] == ["run", "status", "steps", "val loss", "val accuracy", "val converged"]
    assert "All its runs are unfinished" in notes[0][0]
    assert "the same seed and fold" in notes[1][0]
    assert "chose the best epoch" in differences[0][0]
    assert "do not differ" in differences[1][0]


def test_folds_and_seeds_form_groups_with_a_sample_standard_deviation(make, compare):
    folds = [make(f"f{n}", {"loss": float(n)}, fold=f"{n}/3", val_fraction=n / 10, lr=0.1) for n in (1, 2, 3)]
    seeds = [make(f"s{n}", {"loss": 4.0 * n}, fold="1/3", seed=n, lr=0.2) for n in (1, 2)]
    _, groups, notes = compare(*folds, *seeds, make("alone", fold="1/3", lr=0.3))
    assert groups[1:] == [
        ["group", "lr", "n", "val loss"],
        ["f1 +2", "0.1", "3", "2 ± 1"],
        ["s1 +1", "0.2", "2", "6 ± 2.8"],
    ]
    assert notes == [["s1 +1: The mean lacks the fold(s) 2/3, 3/3."]]


def test_unfinished_runs_and_missing_scores_are_named_and_left_out(make, compare):
    runs, groups, notes = compare(
        make("a", {"loss": 1.0, "dice": 0.5}, seed=1),
        make("b", {"loss": 3.0, "dice": None}, seed=2, losses=(1.0, None)),
        make("c", {"loss": 99.0}, seed=3, status="paused"),
        make("d", {}, seed=4, status="failed", losses=()),
        make("e", {}, seed=5, status="running", losses=(9.0, 7.0)),
    )
    assert runs[2] == ["b", "2", "20", "3", "nan"]
    assert runs[4:] == [["d", "4", "failed", "20", "-", "-"], ["e", "5", "running", "30", "7", "-"]]
    assert groups[2] == ["a +4", "2", "2 ± 1.4", "0.5 (n=1)"]
    assert notes == [
        ["a +4: Unfinished runs are left out: c (paused), d (failed), e (running)."],
        ["a +4: b has no number for val dice, and is left out there."],
    ]


def test_different_models_do_not_list_each_others_options(make, compare):
    ((header, *rows),) = compare(make("a", model="uvae"), make("b", model="uvae", latent=3), make("c", model="snn"))
    assert "time_steps" not in header
    assert [row[header.index("model")] for row in rows] == ["uvae", "uvae", "snn"]
    assert [row[header.index("latent")] for row in rows] == ["8", "3", "-"]


def test_names_are_unique_and_files_and_repeats_are_passed_over(make, compare, tmp_path):
    folders = [make("x/run", lr=1), make("y/run", lr=2), make("y/other", lr=3)]
    (tmp_path / "notes.txt").touch()
    (tmp_path / "latest").symlink_to(folders[0])
    (runs,) = compare(*folders, tmp_path / "notes.txt", tmp_path / "latest", folders[1] / ".." / "run")
    assert [row[0] for row in runs[1:]] == ["x/run", "y/run", "other"]
    assert compare(folders[0]) == [[["run", "steps", "val loss"], ["run", "20", "1"]]]


def test_what_is_no_run_is_refused(make, compare, tmp_path):
    good = make("good")
    damaged = make("damaged")
    (damaged / "summary.json").write_text("[1")
    for path, message in ((tmp_path, "holds no run"), (tmp_path / "typo", "does not exist"), (damaged, "is damaged")):
        with pytest.raises(UsageError, match=message):
            compare(good, path)
    with pytest.raises(UsageError, match="only files"):
        compare(good / "config.yaml")
    assert not (tmp_path / "compare.html").exists()


def test_only_an_earlier_page_is_replaced(make, compare, tmp_path):
    run = make("a")
    compare(run)
    compare(run, make("b"))
    assert page(tmp_path).h1.text == "2 runs"
    before = (run / "summary.json").read_bytes()
    for target in (run / "summary.json", run):
        with pytest.raises(UsageError, match="is not a page of"):
            compare_runs([run], target)
    assert (run / "summary.json").read_bytes() == before


def test_each_of_many_runs_keeps_its_own_line_in_every_chart(make, compare, tmp_path):
    compare(make("no rows", losses=()), *(make(f"r{n}", seed=n, losses=(10.0**n, 1.0)) for n in range(12)))
    html = page(tmp_path)

    def styles(parent):
        return {line.title.text: (line["stroke"], line["stroke-dasharray"]) for line in parent.select("polyline")}

    legend = styles(html.select_one(".legend"))
    assert len(set(legend.values())) == 13
    del legend["no rows"]
    charts = html.select("section figure")
    assert [chart.figcaption.text.split() for chart in charts] == [
        ["val/loss", "log", "scale"],
        ["train/loss", "log", "scale"],
    ]
    assert all(styles(chart) == legend for chart in charts)
    assert not html.select("script, link, [src]")


def test_users_text_stays_text(make, tmp_path):
    odd = make('<b class="x">', {"<i>": 1.0}, note="<script>\x1b[2J\nnext", seed=1)
    text = compare_runs([odd, make("plain", note="")], tmp_path / "compare.html")
    assert r"<script>\x1b[2J\nnext" in text
    assert not page(tmp_path).select("b, i, script")
    assert page(tmp_path).td.text == '<b class="x">'


def test_a_table_that_is_wider_than_the_terminal_goes_on_below(make, compare, monkeypatch):
    run = make("a", {f"score_{number}": 1.0 for number in range(6)})
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "50")
    assert [block[0] for block in compare(run)] == [
        ["run", "steps", "val score_0", "val score_1", "val score_2"],
        ["run", "val score_3", "val score_4", "val score_5"],
    ]


@pytest.mark.slow
def test_a_cross_validation_from_the_command_line(tmp_path):
    folders = [tmp_path / f"fold-{number}" for number in (1, 2)]
    for number, folder in enumerate(folders, start=1):
        train(folder, *small("uvae"), "--epochs", 1, "--fold", f"{number}/2")
    output = command(*ANYRANK, "compare", *folders, "--out", tmp_path / "compare.html").wait().output
    mean = sum(summary(folder)["val"]["loss"] for folder in folders) / 2
    assert re.search(rf"fold-1 \+1 +2 +{mean:.4g} ± ", output)
    assert "holds no run" in command(*ANYRANK, "compare", tmp_path).wait(2).output
