"""`anyrank predict`."""

import numpy as np
import pytest
import torch
from files import save
from PIL import Image
from toys import SMALL_DATA
from using_runs import anyrank_, best_model_and_recipe, table

from anyrank.inference.masks import postprocess
from anyrank.models import UVAE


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


def test_predict_refuses_a_named_table_that_does_not_fit(run, tmp_path):
    (tmp_path / "other.csv").write_text("id,age\nx,1\ny,2\n")
    flags = ["--out", tmp_path, "--table", tmp_path / "other.csv"]
    assert "No scan's name" in anyrank_("predict", run("barlow"), SMALL_DATA["barlow"], *flags, status=2)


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
    assert np.array_equal(postprocess(damaged, 2), labels)
    assert not postprocess(damaged, 1)[:40].any()
