"""Whatever goes wrong after training has begun, the training so far is saved and can be read."""

import itertools

import pytest
import torch
from jobs import summary, weights
from safetensors import SafetensorError, safe_open
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset
from using_runs import anyrank_

import anyrank

QUIET = {"log_with": ["none"]}


def recipe(**fields):
    defaults = {"model": nn.Linear(2, 1), "train": (torch.ones(8, 2),)}
    return anyrank.Recipe(**defaults | {"loss": lambda model, batch: model(batch[0]).square()} | fields)


class OneBadFile(TensorDataset):
    def __getitem__(self, index):
        if index == 77:
            raise OSError("image file is truncated")
        return super().__getitem__(index)

    def sample_name(self, index):
        return f"scan-{index}.png"


@pytest.mark.parametrize(("split", "name", "step"), [("test", "test", 3), ("val", "validation", 1)])
@pytest.mark.parametrize("options", [{}, {"workers": 1}, {"processes": 2}])
def test_a_bad_file_is_named_and_does_not_cost_the_training(split, name, step, options, tmp_path):
    with pytest.raises((OSError, anyrank.RunError)):
        anyrank.train(recipe(**{split: OneBadFile(torch.ones(99, 2))}), out=tmp_path, epochs=3, **options, **QUIET)
    assert f"sample scan-77.png of the {name} split" in summary(tmp_path)["error"]
    assert summary(tmp_path)["processes"] == options.get("processes", 1)
    assert weights(tmp_path, "best").keys() == {"weight", "bias"}
    assert (tmp_path / f"checkpoints/step-{step:09d}.safetensors").exists()


class Endless(IterableDataset):
    def __iter__(self):
        return itertools.repeat((torch.ones(2),))


@pytest.mark.parametrize(("split", "processes"), [("val", 1), ("test", 2)])
def test_a_stream_that_never_ends_stops_the_run_with_its_training_saved(split, processes, tmp_path):
    options = {"out": tmp_path, "epochs": 1, "processes": processes, "timeout": 1 if processes == 1 else 20}
    with pytest.raises(anyrank.UsageError, match="stream Endless has not ended"):
        anyrank.train(recipe(**{split: Endless()}), **options, **QUIET)
    assert summary(tmp_path)["processes"] == processes
    assert (tmp_path / "checkpoints/step-000000001.safetensors").exists()


class Chronicle:
    def __init__(self):
        self.text = ""

    def on_step_end(self, step, log):
        self.text = self.text or "x" * 101_000_000 + str(step)
        log("began", int(self.text[-1]))


def test_a_checkpoint_with_a_header_beyond_safetensors_limit_resumes(tmp_path):
    anyrank.train(recipe(callbacks=[Chronicle()]), out=tmp_path, epochs=2, max_steps=1, guards=False, **QUIET)
    with pytest.raises(SafetensorError, match="too large"):
        safe_open(tmp_path / "checkpoints/step-000000001.safetensors", "pt")
    run = anyrank.train(recipe(callbacks=[Chronicle()]), out=tmp_path, resume=True)
    assert (run.summary["warnings"], run.history[-1]["train/began"]) == ([], 1)


@pytest.mark.parametrize("damage", [lambda old: old[:-4] + bytes(4), lambda old: old[:-1], lambda old: bytes(len(old))])
def test_damaged_weights_are_named_and_a_resume_writes_them_again(damage, tmp_path):
    run = anyrank.train(recipe(), out=tmp_path, epochs=1, **QUIET)
    file = tmp_path / "best.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(anyrank.UsageError, match=r"best\.safetensors, which is damaged"):
        anyrank.load(tmp_path)
    again = anyrank.train(recipe(), out=tmp_path, resume=True)
    assert torch.equal(again.best_weights["bias"], run.best_weights["bias"])


def test_deeply_nested_files_are_refused(tmp_path):
    (tmp_path / "deep.yaml").write_text("lr: " + "[" * 5000 + "]" * 5000)
    assert "nested too deeply" in anyrank_("train", "--config", tmp_path / "deep.yaml", status=2)
    run = anyrank.train(recipe(), out=tmp_path / "run", epochs=1, **QUIET)
    (run.folder / "summary.json").write_text("[" * 100_000)
    for command in ("report", "compare"):
        assert "Traceback" not in anyrank_(command, run.folder, status=2)


class NotesItsMode(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 1)

    def forward(self, inputs):
        self._own_object = object()
        return self.layer(inputs)


def test_only_state_that_the_user_can_change_gets_a_warning(tmp_path):
    model = NotesItsMode()
    model.layer.register_forward_pre_hook(lambda layer, _: setattr(layer, "_kernels_mode", object()))
    (warning,) = anyrank.train(recipe(model=model), out=tmp_path, epochs=1, **QUIET).summary["warnings"]
    assert warning.startswith("model._own_object (object) cannot be saved")
