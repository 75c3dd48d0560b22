"""`anyrank.train`, `load` and `verify`, from Python and from the command line."""

import itertools
import shutil
import signal
import sys
import threading
import warnings

import own_recipes
import pytest
import torch
from jobs import ACCELERATE, ANYRANK, ROOT, command, free_port, largest_gap, summary
from toys import SMALL_ZOO, small

import anyrank
from anyrank.arguments import parse_training
from anyrank.verifying.gaps import _gap

QUICK = {"epochs": 1, "batch_size": 4, "wandb": "disabled"}


def test_the_public_names_are_all_there():
    assert all(getattr(anyrank, name) for name in dir(anyrank))
    assert {"Recipe", "train", "load", "rand", "randn"} < set(anyrank.__all__)
    assert not hasattr(anyrank, "Trainer")


def test_leaves_the_process_as_it_found_it(tmp_path):
    def state():
        return torch.get_num_threads(), signal.getsignal(signal.SIGINT), torch.get_rng_state().tolist()

    recipe = own_recipes.simple(own_recipes.mlp(torch.nn.BatchNorm1d(6)))
    before = state()
    run = anyrank.train(recipe, out=tmp_path, threads=before[0] + 1, **QUICK)
    assert state() == before
    assert run.model is recipe.model
    assert not run.model.training
    assert "forward" not in vars(run.model[1])
    assert largest_gap(run.model.state_dict(), run.weights) == 0

    with pytest.raises(anyrank.UsageError, match="given in Python, and has no file"):
        anyrank.load(tmp_path).model  # noqa: B018
    fresh = own_recipes.simple(own_recipes.mlp(torch.nn.BatchNorm1d(6)))
    assert largest_gap(anyrank.load(tmp_path, fresh).model.state_dict(), run.weights) == 0


def test_leaves_denormals_warning_filters_and_sync_batch_norm_as_it_found_them(tmp_path):
    def surviving_denormals():
        return (torch.ones(2**20, dtype=torch.int32).view(torch.float32) * 1.5).view(torch.int32).count_nonzero()

    recipe = own_recipes.simple(own_recipes.mlp(torch.nn.SyncBatchNorm(6)))
    threads = torch.get_num_threads()
    filters = list(warnings.filters)
    anyrank.train(recipe, out=tmp_path, threads=3, **QUICK)
    assert warnings.filters == filters
    assert type(recipe.model[1]) is torch.nn.SyncBatchNorm
    torch.set_num_threads(3)  # Each of OpenMP's threads has its own setting.
    survivors = surviving_denormals()
    torch.set_num_threads(threads)
    assert survivors == 2**20


def test_an_error_on_one_process_is_raised_as_it_is_and_recorded(tmp_path):
    def loss(model, batch):
        return own_recipes.mean_loss(model, batch) * (1 / (len(batch[0]) != 4))

    with pytest.raises(ZeroDivisionError):
        anyrank.train(own_recipes.simple(loss=loss), out=tmp_path, **QUICK)
    assert summary(tmp_path)["status"] == "failed"
    with pytest.raises(anyrank.UsageError, match="has not saved any weights"):
        anyrank.load(tmp_path).model  # noqa: B018


def test_what_cannot_travel_to_other_processes_is_refused_with_the_fix():
    recipe = own_recipes.simple()
    recipe.train.lock = threading.Lock()
    with pytest.raises(anyrank.UsageError, match=r"cannot be sent.*Pass a function"):
        anyrank.train(recipe, processes=2)


def test_a_misspelt_keyword_and_a_folder_without_a_run_are_named(tmp_path):
    with pytest.raises(anyrank.UsageError, match="no option 'epoch'"):
        anyrank.train("uvae", epoch=3)
    with pytest.raises(anyrank.UsageError, match="holds no run"):
        anyrank.load(tmp_path)


@pytest.mark.parametrize("model", SMALL_ZOO)
def test_a_zoo_run_loads_when_its_data_is_gone(model, tmp_path):
    options = parse_training(small(model))
    data = shutil.copytree(options.data, tmp_path / "data")
    given = options.model_dump(exclude={"model"}) | {"data": data, "max_steps": 2, "wandb": "disabled"}
    trained = anyrank.train(model, **given | {"out": tmp_path / "run"})
    shutil.rmtree(data)
    loaded = anyrank.load(tmp_path / "run")
    assert type(loaded.model) is type(trained.model)
    assert largest_gap(loaded.model.state_dict(), trained.model.state_dict()) == 0
    assert [row["step"] for row in loaded.history] == [1, 2]


def test_the_first_formats_run_loads():
    run = anyrank.load(ROOT / "tests/fixtures/format-1/run")
    assert run.summary["status"] == "paused"
    assert largest_gap(run.model.state_dict(), run.weights) == 0


SCRIPT = """
import sys, torch, anyrank
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
recipe = anyrank.Recipe(model=model, train=(torch.rand(10, 4),), loss=lambda model, batch: model(batch[0]).square())
run = anyrank.train(recipe, out=sys.argv[1], wandb="disabled", processes=2)
print("holds the weights:", torch.equal(model.weight, run.weights["weight"]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("launched", [False, True])
def test_a_plain_script_needs_no_main_guard_and_may_be_launched(launched, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    launcher = [*ACCELERATE, "--multi_gpu", "--num_processes", 2, "--main_process_port", free_port()]
    job = command(*(launcher if launched else [sys.executable]), script, tmp_path / "run").wait()
    assert summary(tmp_path / "run")["processes"] == 2
    assert job.output.count("holds the weights: True") == 1 + launched


@pytest.mark.slow
def test_verify_names_the_first_step_and_tensor_of_a_model_that_depends_on_the_ranks():
    flags = ["--model", "tests/awkward_recipes.py:centred", "--no-calibrate", "--batch-size", 4]
    output = command(*ANYRANK, "verify", *flags, "--processes", 1, 2).wait(1).output
    assert (output.count("DIFFERS"), output.count(" same     largest gap")) == (1, 1)
    assert "With 2 processes, the run first differs at step 1, in 0.weight" in output


@pytest.mark.slow
@pytest.mark.parametrize("model", [*SMALL_ZOO, "examples/digits.py:recipe"])
def test_verify_passes_the_zoo_and_the_example(model):
    output = command(*ANYRANK, "verify", "--model", model).wait(seconds=400).output
    assert output.count(" same ") == 3
    assert "warning" not in output


def forgetful():
    """Its count of steps is in an iterator, which no checkpoint can hold."""

    def loss(model, batch):
        return own_recipes.mean_loss(model, batch) * (next(model.steps) if model.training else 1)

    (model := own_recipes.mlp()).steps = itertools.count(1)
    return own_recipes.simple(model, loss=loss)


@pytest.mark.slow
def test_verify_fails_on_a_model_that_does_not_resume():
    with pytest.raises(anyrank.RunError, match=r"With a stop at step 4, the run first differs at step 5, in 0\.weight"):
        anyrank.verify(forgetful, processes=[1], batch_size=4)


def test_a_gap_is_relative_to_large_values_and_never_hides_a_nan():
    assert _gap(torch.tensor([0.5, 1e6]), torch.tensor([0.5, 2e6])) == 1
    assert _gap(torch.tensor([0.0, -torch.inf]), torch.tensor([0.25, -torch.inf])) == 0.25
    assert _gap(1.0, None) > 1e300
    assert _gap(None, None) == 0
