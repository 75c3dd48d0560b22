"""inspect, eval, predict, export, report and --init."""

import csv
import functools
import json
import shutil
from html import escape

import numpy as np
import pytest
import snntorch
import torch
from files import noise, save, square
from jobs import largest_gap, spawn, start_training, summary, train, weights
from PIL import Image
from safetensors.torch import load_file
from toys import SMALL_DATA, SMALL_ZOO, plain_snntorch, small

import anyrank
from anyrank import cli
from anyrank.arguments import parse_training
from anyrank.models import UVAE
from anyrank.recipes import build_recipe
from anyrank.results.masks import tidy
from anyrank.results.trained import open_trained

MARKUP, FORMULA = "<img src=x onerror=alert(1)>", "=cmd|' calc'!A0"


def anyrank_(*words, status=0, processes=1):
    return spawn(cli.main, [str(word) for word in words], processes=processes).wait(status).output


def scores_in(output):
    return json.loads(output.splitlines()[-1])


def table(file):
    with file.open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    @functools.cache
    def trained(model):
        train(out := tmp_path_factory.mktemp(model), *small(model), "--precision", "fp64", "--lr", 0.01)
        return out

    return trained


def best_model_and_recipe(out):
    options = parse_training(["--config", str(out / "config.yaml"), "--init", str(out)])
    return open_trained(options, "test").model, build_recipe(options)


@pytest.mark.parametrize("model", SMALL_ZOO)
def test_eval_repeats_the_runs_test_scores_on_any_number_of_processes(model, run, tmp_path):
    for count in (1, 3) if model in ("uvae", "barlow") else (2,):
        output = anyrank_("eval", run(model), "--cases", tmp_path / "cases.csv", processes=count)
        assert "Since the run" not in output
        scores = scores_in(output)
        assert [scores.pop(name) for name in ("data", "part", "samples")] == [str(SMALL_DATA[model]), "test", 5]
        assert scores == pytest.approx(summary(run(model))["test"], abs=1e-9)
        cases = table(tmp_path / "cases.csv")
        assert len({case["sample"] for case in cases}) == 5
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


@pytest.mark.parametrize(("flags", "message"), [("--beta 0.3", "--beta is 0.9 in"), ("--model uvae", "of snn, not")])
def test_options_that_contradict_the_weights_are_refused(flags, message, run):
    with pytest.raises(anyrank.UsageError, match=message):
        parse_training(["--init", str(run("snn")), "--threshold", "0.15", *flags.split()])


def test_predict_takes_a_stack_of_images(run, tmp_path):
    files = sorted((SMALL_DATA["hebbian"] / "test").rglob("*.png"))
    np.save(tmp_path / "stack.npy", [np.asarray(Image.open(file)) for file in files])
    anyrank_("predict", run("hebbian"), tmp_path / "stack.npy", *files, "--out", tmp_path)
    rows = table(tmp_path / "predictions.csv")
    assert rows[4]["file"].endswith("stack.npy[4]")
    assert [row["score"] for row in rows[:5]] == [row["score"] for row in rows[5:]]


@pytest.mark.parametrize("model", ["snn", "hebbian"])
def test_predict_gives_the_classes_that_eval_scored(model, run, tmp_path):
    anyrank_("eval", run(model), "--cases", tmp_path / "cases.csv")
    anyrank_("predict", run(model), SMALL_DATA[model] / "test", "--out", tmp_path)
    predictions, cases = table(tmp_path / "predictions.csv"), table(tmp_path / "cases.csv")
    assert [each["class"] for each in predictions] == [case["predicted"] for case in cases]
    assert all(case["sample"].endswith(each["file"]) for each, case in zip(predictions, cases, strict=True))
    assert all(each["score"] == each[f"score_{each['class']}"] for each in predictions)
    assert len({value for each in predictions for name, value in each.items() if "score" in name}) > 1
    assert "--overwrite" in anyrank_("predict", run(model), SMALL_DATA[model], "--out", tmp_path, status=2)


def test_predict_gives_embeddings_with_their_subjects(run, tmp_path):
    anyrank_("predict", run("barlow"), SMALL_DATA["barlow"], "--out", tmp_path)
    (model, recipe), rows = best_model_and_recipe(run("barlow")), table(tmp_path / "embeddings.csv")
    assert (len(rows), rows[1]["subject"], rows[1]["file"]) == (20, "test1", "test/test1.nii")
    expected = model(recipe.test[1][0][None].double())[0].tolist()
    assert [float(rows[1][f"e{number}"]) for number in range(16)] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("margin", [[], ["--margin", 3]])
def test_predict_gives_masks_at_each_images_own_size_and_orientation(margin, tmp_path):
    """The weights are set by hand so that bright pixels are foreground."""
    model = UVAE((64, 64), width=1, latent=0)
    for layer in (model.uEnc11, model.uEnc12, model.dec11, model.dec12):
        layer.weight.data.zero_()[0, -1, 1, 1], layer.bias.data[0] = 1, -0.5 * (layer is model.dec12)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    (shape := np.zeros((90, 150), np.uint8))[10:50, 20:130] = 255
    (exif := Image.Exif())[274] = 6
    save(tmp_path / "in/a.png", shape)
    save(tmp_path / "in/a.jpg", np.rot90(shape), exif=exif)
    save(tmp_path / "in/sub/b.png", Image.fromarray(shape.T).convert("RGBA"))
    save(tmp_path / "in/masks/a.png", shape)
    save(tmp_path / "in/earlier/a_overlay.png", shape)
    (tmp_path / "in/empty.png").touch()
    words = ["predict", tmp_path / "weights.pt", tmp_path / "in", "--out", tmp_path / "out", "--model", "uvae"]
    words += ["--size", 64, "--no-equalize", "--overlays", *margin]
    assert "empty.png: it is empty" in anyrank_(*words, status=2)
    assert not (tmp_path / "out").exists()
    anyrank_(*words, "--skip-bad", "--postprocess")
    assert len(list((tmp_path / "out").rglob("*.png"))) == 6
    for name, expected in (("a.png", shape), ("a.jpg", shape), ("sub/b", shape.T)):
        mask, drawn = (np.asarray(Image.open(tmp_path / f"out/{name}_{kind}.png")) for kind in ("mask", "overlay"))
        assert mask.shape == drawn.shape[:2] == expected.shape
        assert (mask == expected).mean() > 0.98
        assert np.array_equal(drawn[..., 0] != drawn[..., 1], mask > 0)


def test_tidying_keeps_the_largest_pieces_and_closes_them():
    labels = np.zeros((100, 100), np.uint8)
    labels[:40, :30], labels[50:, 60:] = 1, 1
    damaged = labels.copy()
    damaged[90:93, 5:8], damaged[20, 10:20] = 1, 0
    assert np.array_equal(tidy(damaged, 2), labels)
    assert not tidy(damaged, 1)[:40].any()


@pytest.mark.parametrize("model", ["hebbian", *(pytest.param(m, marks=pytest.mark.slow) for m in ("uvae", "barlow"))])
def test_onnx_gives_the_models_outputs(model, run, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    anyrank_("export", run(model), "--out", file := tmp_path / "net.onnx")
    net, recipe = best_model_and_recipe(run(model))
    inputs, session = torch.stack([recipe.test[n][0] for n in range(5)]), onnxruntime.InferenceSession(file)
    expected = net(inputs.double())
    actual = torch.from_numpy(session.run(None, {"inputs": inputs.numpy()})[0])
    torch.testing.assert_close(actual, getattr(expected, "logits", expected).float(), atol=1e-4, rtol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["shape"]) == list(inputs.shape[1:])


def test_an_exported_snn_runs_as_the_sequential_that_is_printed(run, tmp_path):
    output = anyrank_("export", run("snn"), "--out", file := tmp_path / "net.pt")
    plain = eval(output[output.index("nn.Sequential") :], {"nn": torch.nn, "snntorch": snntorch})
    plain.load_state_dict(torch.load(file, weights_only=True))
    net, recipe = best_model_and_recipe(run("snn"))
    frames = net.float().frames(recipe.test[0][0][None], 6)
    assert net(frames).any()
    assert torch.equal(torch.stack([plain(frame) for frame in frames.unbind(1)]), net(frames))


def test_init_takes_a_run_and_its_network_options_and_is_not_needed_to_resume(run, tmp_path):
    source = shutil.copy(run("uvae") / "best.safetensors", tmp_path / "copy.safetensors")
    train(out := tmp_path / "out", "--init", source, "--data", SMALL_DATA["uvae"], "--lr", 1e-12, "--max-steps", 1)
    assert largest_gap(*({"w": each["dec12.weight"]} for each in (weights(out), load_file(source)))) < 1e-6
    source.unlink()
    train(out, "--resume", "--max-steps", 2)


@pytest.mark.parametrize("bare", [False, True])
def test_init_takes_a_plain_snntorch_sequential_saved_under_dataparallel(bare, tmp_path):
    plain = plain_snntorch(32, 0.8)
    state = {
        f"module.{name}": each for name, each in (plain.named_parameters() if bare else plain.state_dict().items())
    }
    torch.save({"state_dict": state, "epoch": 3}, file := tmp_path / "net.pth")
    options = parse_training(["--model", "snn", "--init", str(file), "--sensor", "18"])
    loaded = open_trained(options, "test").model.state_dict()
    assert torch.equal(loaded["7.weight"], plain[7].weight)
    assert [loaded["2.beta"].item(), options.beta] == pytest.approx([0.5 if bare else 0.8] * 2)


def test_weights_that_do_not_fit_are_refused_by_their_keys(run, tmp_path):
    state = weights(run("hebbian"))
    torch.save({"stranger": state.pop("readout.bias"), **state}, tmp_path / "odd.pt")
    output = (
        start_training(tmp_path / "out", *small("hebbian"), "--init", tmp_path / "odd.pt", "--hidden", 5).wait(2).output
    )
    assert all(word in output for word in ('"stranger"', '"readout.bias"', "size mismatch for weight"))
    torch.save(torch.nn.Linear(1, 1), tmp_path / "whole.pt")
    with pytest.raises(anyrank.UsageError, match="holds more than tensors"):
        parse_training(["--model", "snn", "--init", str(tmp_path / "whole.pt")])


def test_init_reproduces_the_published_networks_logits(shared):
    options = parse_training(
        ["--model", "uvae", "--size", "128x64", "--init", str(shared("reference/uvae-weights.safetensors"))]
    )
    expected = load_file(shared("reference/uvae-outputs.safetensors"))
    torch.testing.assert_close(
        open_trained(options, "test").model(expected["image"]).logits, expected["logits"], atol=1e-5, rtol=0
    )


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
