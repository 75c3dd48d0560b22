"""`run.predict`, `anyrank predict` and `anyrank export` for own recipes."""

import functools
import pickle
import sys
from dataclasses import replace

import numpy as np
import predicting_recipes
import pytest
import torch
from jobs import ACCELERATE, command, free_port, largest_gap
from predicting_recipes import classifier, tagger
from safetensors.torch import load_file
from torch.utils.data import DataLoader
from using_runs import anyrank_, table

import anyrank

QUICK = {"epochs": 2, "batch_size": 4, "lr": 0.05, "wandb": "disabled", "rehearse": False}
INPUTS = torch.rand(9, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @functools.cache
    def train(name):
        function = getattr(predicting_recipes, name)
        return anyrank.train(function, out=tmp_path_factory.mktemp(name), precision="fp64", **QUICK)

    return train


def best_logits(run, inputs):
    model = classifier().model.double().eval()
    model.load_state_dict(run.best_weights)
    return model(inputs.double()).detach()


def test_predicts_with_the_best_weights_and_leaves_the_callers_model_alone(tmp_path):
    recipe = classifier(lambda model, batch: predicting_recipes.classify(model, batch))
    run = anyrank.train(recipe, out=tmp_path, precision="fp64", **QUICK)
    assert largest_gap(run.weights, run.best_weights) > 0.01
    recipe.model.train()
    result = run.predict(DataLoader([(row,) for row in INPUTS], 2, shuffle=True))

    expected = best_logits(run, INPUTS)
    torch.testing.assert_close(result["logits"], expected, atol=1e-12, rtol=0)
    assert result["class"] == ["abc"[index] for index in expected.argmax(1)]
    assert largest_gap(recipe.model.state_dict(), run.weights) == 0
    assert recipe.model.training
    assert pickle.loads(pickle.dumps(run)).summary == run.summary


def test_a_loaded_run_takes_a_bare_array_in_place_of_tuples(trained):
    run = anyrank.load(trained("classifier").folder)
    torch.testing.assert_close(run.predict(INPUTS.numpy(), batch_size=3)["logits"], best_logits(run, INPUTS))


def test_padded_rows_are_refused_and_trimmed_ones_come_as_a_list(trained):
    run = trained("tagger")
    texts = tagger().train
    with pytest.raises(anyrank.UsageError, match="Return a list of rows without the padding"):
        run.predict(texts)
    rows = run.predict(texts, trimmed=True)
    assert all(torch.equal(row, run.best_weights["weight"][text]) for row, text in zip(rows, texts, strict=True))


@pytest.mark.parametrize(
    ("predict", "message"),
    [
        (None, "predict=lambda model, batch"),
        (lambda model, batch: model(batch[0]).mean(), r"the shape \[\] for a batch of 4"),
        (lambda model, batch: "cat", "gave a str"),
    ],
)
def test_a_missing_or_wrong_predict_is_named(predict, message, trained):
    run = anyrank.load(trained("classifier").folder, replace(classifier(), predict=predict))
    with pytest.raises(anyrank.UsageError, match=message):
        run.predict(INPUTS)


def test_the_command_writes_the_same_files_on_any_number_of_processes(trained, tmp_path):
    run = trained("classifier")
    anyrank_("predict", run.folder, "--out", tmp_path / "one")
    anyrank_("predict", run.folder, "--out", tmp_path / "two", "--batch-size", 3, processes=2)
    rows = table(tmp_path / "one/predictions.csv")
    assert rows == table(tmp_path / "two/predictions.csv")
    assert list(rows[0]) == ["sample", "logits[0]", "logits[1]", "logits[2]", "class"]
    assert [row["sample"] for row in rows] == [f"case-{index}" for index in range(7)]
    first, second = (load_file(tmp_path / f"{name}/predictions.safetensors") for name in ("one", "two"))
    assert largest_gap(first, second) < 1e-12


@pytest.mark.slow
def test_the_command_takes_arrays_a_split_or_other_data(trained, tmp_path):
    run = trained("classifier")
    np.save(tmp_path / "a.npy", INPUTS[:4].numpy())
    torch.save(INPUTS[4:], tmp_path / "b.pt")
    anyrank_("predict", run.folder, tmp_path / "a.npy", tmp_path / "b.pt", "--out", tmp_path, "--processes", 2)
    torch.testing.assert_close(load_file(tmp_path / "predictions.safetensors")["logits"], best_logits(run, INPUTS))
    assert table(tmp_path / "predictions.csv")[5]["sample"].endswith("b.pt[1]")
    assert "--overwrite" in anyrank_("predict", run.folder, "--out", tmp_path, status=2)

    out = ["--out", tmp_path, "--overwrite"]
    assert "10 samples of the train split" in anyrank_("predict", run.folder, "--part", "train", *out)
    assert "not a file of arrays" in anyrank_("predict", run.folder, "photos", *out, status=2)
    assert "the 5 samples" in anyrank_("predict", trained("with_data").folder, "5", *out)
    assert "the 6 samples" in anyrank_("predict", trained("with_data").folder, "--data", 6, *out)


@pytest.mark.slow
def test_new_processes_give_the_same_result_or_the_same_error(trained):
    run = trained("classifier")
    torch.testing.assert_close(run.predict(INPUTS, processes=3)["logits"], best_logits(run, INPUTS), atol=1e-12, rtol=0)
    with pytest.raises(anyrank.UsageError, match="without the padding"):
        trained("tagger").predict(tagger().train, processes=2)


SCRIPT = """
import sys, torch, anyrank
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
inputs = torch.rand(9, 4)
recipe = anyrank.Recipe(
    model=model, train=inputs, loss=lambda model, x: model(x).square(), predict=lambda model, x: model(x)
)
run = anyrank.train(recipe, out=sys.argv[1], wandb="disabled", epochs=1, batch_size=4, processes=2)
expected = torch.nn.functional.linear(inputs, **run.best_weights)
print("whole result:", torch.allclose(run.predict(inputs), expected, atol=1e-6))
"""


@pytest.mark.slow
@pytest.mark.parametrize("launched", [False, True])
def test_a_script_predicts_after_training_on_two_processes(launched, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    launcher = [*ACCELERATE, "--multi_gpu", "--num_processes", 2, "--main_process_port", free_port()]
    job = command(*(launcher if launched else [sys.executable]), script, tmp_path / "run").wait()
    assert job.output.count("whole result: True") == 1 + launched


@pytest.mark.slow
def test_export_takes_any_batch_size(trained, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    run = trained("logits_only")
    assert "input_0 (batch, 4) to prediction" in anyrank_("export", run.folder, "--out", tmp_path)
    (actual,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input_0": INPUTS.numpy()})
    torch.testing.assert_close(torch.from_numpy(actual), best_logits(run, INPUTS).float())
    assert "gives 'class' as a list" in anyrank_("export", trained("classifier").folder, status=2)


@pytest.mark.slow
def test_export_takes_the_tensors_that_are_used_at_any_length(trained, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    run = trained("tagger")
    anyrank_("export", run.folder, "--out", tmp_path)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert [each.name for each in session.get_inputs()] == ["tokens", "mask"]
    tokens = torch.randint(1, 9, [3, 40])
    (scores,) = session.run(["scores"], {"tokens": tokens.numpy(), "mask": (tokens > 0).numpy()})
    torch.testing.assert_close(torch.from_numpy(scores), run.best_weights["weight"][tokens].float())
