"""Code as users write it, around precision, files and function signatures."""

import os

import awkward_recipes as recipes
import pytest
import torch
from jobs import ACCELERATE, command, rows, start_training, summary, train
from own_recipes import mean_loss, simple
from torch import nn
from toys import TOY, during_step

import anyrank
from anyrank.arguments import parse_training
from anyrank.checks.recipes.checker import find_faults
from anyrank.launch.launchers import require_same_accumulation

QUICK = {"epochs": 1, "batch_size": 4, "wandb": "disabled"}


def with_frozen_half_layer(loss=mean_loss):
    model = nn.Sequential(nn.Linear(4, 6).bfloat16().requires_grad_(False), nn.Linear(6, 3))
    return simple(model, loss=loss)


def casting_loss(model, batch):
    return mean_loss(model[1], (model[0](batch[0].bfloat16()).float(), batch[1]))


@pytest.mark.parametrize(
    ("loss", "precision", "dtype"),
    [(casting_loss, "fp32", torch.bfloat16), (mean_loss, "bf16", torch.bfloat16), (mean_loss, "fp32", torch.float32)],
)
def test_frozen_half_weights_keep_their_type_if_the_recipe_can_run_so(loss, precision, dtype, tmp_path):
    def recipe():
        return with_frozen_half_layer(loss)

    anyrank.train(recipe, out=tmp_path, precision=precision, max_steps=1, **QUICK)
    run = anyrank.train(recipe, out=tmp_path, resume=True)
    assert (run.weights["0.weight"].dtype, run.weights["1.weight"].dtype) == (dtype, torch.float32)
    assert anyrank.load(tmp_path, recipe).model[0].weight.dtype == dtype
    assert run.summary["warnings"] == []


def test_the_loss_metrics_and_probes_all_run_under_autocast(tmp_path):
    def is_bf16(model, batch):
        outputs = model(batch[0]).detach()
        assert outputs.cpu().numpy().shape == outputs.shape
        return torch.full((len(outputs),), float(outputs.dtype == torch.bfloat16))

    recipe = simple(
        loss=lambda model, batch: {"loss": mean_loss(model, batch), "in_loss": model(batch[0]).itemsize == 2},
        metrics=lambda model, batch: {"in_metrics": is_bf16(model, batch)},
        probe=anyrank.Probe(embed=is_bf16, score=lambda train, held_out: {"in_probe": held_out.mean()}),
    )
    val = anyrank.train(recipe, out=tmp_path, precision="bf16", **QUICK).summary["val"]
    assert [val["in_loss"], val["in_metrics"], val["in_probe"]] == [1, 1, 1]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"loss": lambda model, batch, device: 0},
            r"`loss` takes \(model, batch, device\).*\(model, batch\), and whichever of \(keys, step,",
        ),
        ({"loss": lambda batch: 0}, r"`loss` takes \(batch\)"),
        ({"augment": lambda batch, *, strength: batch}, "`augment` takes .* 'strength'"),
        ({"summarize": lambda means: {}}, r"It is given \(model, means\)"),
    ],
)
def test_a_parameter_that_nothing_fills_is_refused_with_the_names_that_it_may_take(fields, message, tmp_path):
    with pytest.raises(anyrank.UsageError, match=message):
        anyrank.train(simple(**fields), out=tmp_path, **QUICK)


@pytest.mark.parametrize("name", ["dataclass_batches", "plain_values"])
def test_dataclasses_and_constants_reach_the_gpu(name):
    assert find_faults(parse_training(["--model", f"{recipes.__file__}:{name}"])) == []


def test_a_classifier_that_ends_at_chance_gets_a_warning(tmp_path):
    def metrics(model, batch):
        return {"accuracy": model(batch[0]).argmax(1) == batch[1]}

    noise = torch.zeros(90, 4), torch.arange(90) % 3
    run = anyrank.train(simple(val=noise, metrics=metrics), out=tmp_path, **QUICK)
    assert ["no better than chance" in warning for warning in run.summary["warnings"]] == [True]


@pytest.mark.slow
def test_monais_transforms_follow_the_sample(tmp_path):
    monai = pytest.importorskip("monai")

    def recipe():
        samples = [{"x": torch.ones(1, 4), "y": index % 3} for index in range(10)]
        noise = monai.transforms.Compose([monai.transforms.RandGaussianNoised("x", prob=0.7)])
        dataset = monai.data.Dataset(samples, noise)
        return simple(
            train=dataset, val=None, loss=lambda model, batch: mean_loss(model, (batch["x"][:, 0], batch["y"]))
        )

    whole = anyrank.train(recipe, out=tmp_path / "whole", **QUICK)
    anyrank.train(recipe, out=tmp_path / "cut", max_steps=1, **QUICK)
    cut = anyrank.train(recipe, out=tmp_path / "cut", resume=True, workers=1)
    assert cut.summary["warnings"] == []
    torch.testing.assert_close(cut.weights, whole.weights, rtol=0, atol=0)


class Records:
    """Reads on from wherever its file stands, so it notices at once if another process moves that position."""

    def __init__(self):
        self.file = open(__file__, "rb", buffering=0)  # noqa: PTH123, SIM115
        self.reads = 0

    def __len__(self):
        return 24

    def __getitem__(self, index):
        position = self.file.tell()
        self.file.read(1)
        self.reads += 1
        return torch.ones(4), 0, position != self.reads - 1


def records():
    return simple(
        train=Records(), val=None, loss=lambda model, batch: {"loss": mean_loss(model, batch), "moved": batch[2]}
    )


def test_forked_workers_do_not_share_the_position_in_a_file(tmp_path):
    train(
        tmp_path, "--model", f"{__file__}:records", "--workers", 2, "--batch-size", 4, "--epochs", 2, "--log-every", 1
    )
    assert [row["train/moved"] for row in rows(tmp_path)] == [0] * 12


def write_output_to_a_full_disk():
    os.dup2(os.open("/dev/full", os.O_WRONLY), 1)


def test_a_run_goes_on_when_its_output_cannot_be_written(tmp_path):
    start_training(tmp_path, *TOY, "--epochs", 2, hook=during_step(2, write_output_to_a_full_disk)).wait()
    assert summary(tmp_path)["status"] == "done"


def test_accelerates_own_accumulation_is_refused_unless_it_agrees(monkeypatch):
    parent = "accelerate launch --gradient_accumulation_steps 2 train.py --model snn"
    monkeypatch.setenv("ACCELERATE_DYNAMO_MODE", "default")
    monkeypatch.setattr("anyrank.launch.launchers._parent_command", parent.split)
    require_same_accumulation(2)
    with pytest.raises(anyrank.UsageError, match=r"--gradient_accumulation_steps 2 would be ignored.*--accumulate 2"):
        require_same_accumulation(1)


@pytest.mark.slow
def test_accelerate_launchs_accumulation_flag_is_refused_by_name(tmp_path):
    job = command(*ACCELERATE, "--gradient_accumulation_steps", 2, "train.py", "--model", "snn", "--out", tmp_path)
    assert "--gradient_accumulation_steps 2 would be ignored" in job.wait(1).output


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_torchscript_model_trains_and_resumes(tmp_path):
    def recipe():
        model = torch.jit.script(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)))
        return anyrank.Recipe(model=model, train=torch.randn(10, 4), loss=lambda model, x: model(x).square().mean())

    options = {"epochs": 2, "batch_size": 4, "precision": "fp64", "wandb": "disabled"}
    whole = anyrank.train(recipe, out=tmp_path / "whole", **options)
    anyrank.train(recipe, out=tmp_path / "cut", max_steps=2, **options)
    resumed = anyrank.train(recipe, out=tmp_path / "cut", resume=True, **options)
    assert resumed.summary["warnings"] == []
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=1e-12)
