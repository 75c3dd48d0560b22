"""What a run says and keeps when memory runs out, and how it ends if nothing helps."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch
import toys
import yaml
from jobs import largest_gap, spawn, start_training, summary, train, weights
from running_out import TEXT, Fault, plant
from torch import nn
from toys import TOY, rank, small, toy, toy_loss

from anyrank import cli
from anyrank.trainers.memory.recovery import Recovery

FLAGS = [*TOY, "--batch-size", 8, "--precision", "fp64", "--epochs", 3]
PROMPTLY = 60


def without_batch_norm(recipe):
    return replace(recipe, model=nn.Sequential(nn.Linear(5, 6), nn.Dropout(0.2), nn.Tanh(), nn.Linear(6, 2)))


def with_room_for(samples, change=None, on_rank=0):
    """A hook. From the first step on, a layer on that rank runs out of memory whenever it gets more samples."""
    return partial(_limit_room, samples, toy(change), on_rank)


def _limit_room(samples, after, on_rank):
    after()
    begin_attempt = Recovery.begin_attempt

    def refuse(_layer, inputs):
        if len(inputs[0]) > samples:
            raise torch.OutOfMemoryError(TEXT)

    def begin(recovery, *function):
        if rank() == on_rank and not recovery.model[-1]._forward_pre_hooks:
            recovery.model[-1].register_forward_pre_hook(refuse)
        begin_attempt(recovery, *function)

    Recovery.begin_attempt = begin


def config(out):
    return yaml.safe_load((out / "config.yaml").read_text())


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    root = tmp_path_factory.mktemp("calm")
    train(root / "plain", *FLAGS, hook=toy(without_batch_norm))
    train(root / "batch-norm", *FLAGS, hook=toy())
    return {name: weights(root / name) for name in ("plain", "batch-norm")}


def test_the_run_says_once_which_flag_would_have_avoided_the_retry_and_a_resume_remembers_it(calm, tmp_path):
    hook = with_room_for(1, without_batch_norm, on_rank=1)
    job = train(tmp_path / "run", *FLAGS, "--max-steps", 4, processes=2, hook=hook)
    assert job.output.count("Out of memory") == 1
    assert "Out of memory on rank 1 in step 1. The run now runs at most 1 sample(s) at a time" in job.output
    assert "--max-micro-batch 1 would have avoided the retry" in job.output
    assert config(tmp_path / "run")["max_micro_batch"] == 1

    resumed = train(tmp_path / "run", "--resume", hook=with_room_for(1, without_batch_norm))
    advised = train(tmp_path / "advised", *FLAGS, "--max-micro-batch", 1, processes=2, hook=hook)
    for job, name in ((resumed, "run"), (advised, "advised")):
        assert "Out of memory" not in job.output
        assert largest_gap(weights(tmp_path / name), calm["plain"]) < 1e-9


def test_batch_norm_is_recomputed_and_never_cut_but_its_validation_is(calm, tmp_path):
    faults = [Fault("backward", 2, rank=1), Fault("validation", 3)]
    job = train(tmp_path, *FLAGS, processes=2, hook=partial(plant, faults, toy()))
    assert "--recompute would have avoided the retry" in job.output
    assert "--max-val-micro-batch 2 would have avoided the retry" in job.output
    assert config(tmp_path)["max_micro_batch"] is None
    assert largest_gap(weights(tmp_path), calm["batch-norm"]) < 1e-9


def test_a_limit_that_would_change_the_result_is_not_applied_and_the_run_says_so(calm, tmp_path):
    job = train(tmp_path, *FLAGS, "--max-micro-batch", 2, hook=toy())
    assert "--max-micro-batch has no effect on training, since BatchNorm" in job.output
    assert largest_gap(weights(tmp_path), calm["batch-norm"]) < 1e-9


@pytest.mark.parametrize(
    ("change", "room", "said", "unsaid"),
    [
        (None, 3, ["since BatchNorm takes", "Raise --accumulate"], ["use --recompute"]),
        (without_batch_norm, 0, ["--max-micro-batch 1", "one sample at a time"], ["--accumulate", "--batch-size"]),
    ],
)
def test_if_nothing_helps_the_run_is_saved_and_gets_figures_and_advice(change, room, said, unsaid, calm, tmp_path):
    train(tmp_path, *FLAGS, "--max-steps", 4, hook=toy(change))
    hook = with_room_for(room, change, on_rank=1)
    job = start_training(tmp_path, "--resume", "--max-steps", 99, processes=2, hook=hook).wait(1, PROMPTLY)
    assert job.output.count("Out of memory on rank 1 in step 5") == 1
    assert all(words in job.output for words in [*said, "of weights", "of optimizer state", TEXT])
    assert not any(words in job.output for words in [*unsaid, "Traceback"])
    assert not config(tmp_path)["recompute"]

    train(tmp_path, "--resume", hook=toy(change))
    assert largest_gap(weights(tmp_path), calm["plain" if change else "batch-norm"]) < 1e-9


def test_eval_goes_on_too(tmp_path):
    train(tmp_path, *FLAGS, "--model", f"{toys.__file__}:toy_recipe")
    jobs = [spawn(evaluate, tmp_path, room).wait(int(not room)) for room in (8, 2, 0)]
    roomy, tight = (json.loads(job.output.splitlines()[-1]) for job in jobs[:2])
    assert tight == pytest.approx(roomy, abs=1e-9)
    assert "--max-val-micro-batch 2 would have avoided the retry" in jobs[1].output
    assert "Out of memory in the test" in jobs[2].output
    assert "Traceback" not in jobs[2].output


def evaluate(run, room):
    _limit_room(room, after=lambda: None, on_rank=0)
    cli.main(["eval", str(run), "--model", f"{toys.__file__}:toy_recipe"])


class Rows(torch.utils.data.IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return ({"inputs": inputs.clone(), "label": label} for inputs, label in self.dataset)


def changing_its_data(is_stream: bool = False):
    recipe = toys.toy_recipe()

    def collate(samples):
        labels = torch.stack([sample.pop("label") for sample in samples])
        return {"inputs": torch.stack([sample["inputs"].mul_(2) for sample in samples]), "labels": labels}

    def loss(model, batch):
        return toy_loss(model, (batch.pop("inputs").sub_(1), batch.pop("labels")))

    train = Rows(recipe.train) if is_stream else Made(recipe.train)
    return replace(without_batch_norm(recipe), train=train, val=None, test=None, collate=collate, loss=loss)


class Made(torch.utils.data.Dataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return next(iter(Rows([self.dataset[index]])))


@pytest.mark.parametrize(("is_stream", "workers"), [(True, 0), (False, 1)])
def test_a_retry_gets_the_batch_as_it_was_before_the_collate_and_the_loss_changed_it(is_stream, workers, tmp_path):
    flags = [*FLAGS, "--model", f"{__file__}:changing_its_data", f"--is-stream={is_stream}"]
    train(tmp_path / "calm", *flags)
    faults = [Fault("backward", 1), Fault("backward", 3)]
    job = train(tmp_path / "disturbed", *flags, "--workers", workers, hook=partial(plant, faults))
    assert job.output.count("Out of memory") == 2
    assert largest_gap(weights(tmp_path / "calm"), weights(tmp_path / "disturbed")) < 1e-9


def with_coupled_loss(recipe, room):
    """On rank 1, a forward pass on more than `room` samples runs out of memory. Training needs only 2 there."""

    class Narrow(nn.Sequential):
        def forward(self, x):
            if rank() == 1 and len(x) > room:
                raise torch.OutOfMemoryError(TEXT)
            return super().forward(x)

    model = Narrow(*without_batch_norm(recipe).model)
    return replace(recipe, model=model, loss=lambda model, batch: toy_loss(model, batch).mean().square())


def test_dry_runs_that_run_out_of_memory_still_find_dropout_and_a_coupling(tmp_path):
    flags = [*FLAGS, "--batch-size", 4, "--drop-last"]
    train(tmp_path / "calm", *flags, hook=toy(with_coupled_loss, room=99))
    train(tmp_path / "tight", *flags, processes=2, hook=toy(with_coupled_loss, room=3))
    assert largest_gap(weights(tmp_path / "calm"), weights(tmp_path / "tight")) < 1e-9


def test_the_steps_since_the_last_checkpoint_are_saved_when_nothing_helps(calm, tmp_path):
    faults = [Fault("backward", 3)] * 5
    start_training(tmp_path, *FLAGS, hook=partial(plant, faults, toy())).wait(1, PROMPTLY)
    assert [file.name for file in (tmp_path / "checkpoints").iterdir()] == ["step-000000002.safetensors"]
    train(tmp_path, "--resume", hook=toy())
    assert largest_gap(weights(tmp_path), calm["batch-norm"]) < 1e-9


class HandWritten(torch.optim.Optimizer):
    """In the step that `torch.fails_in` names, it runs out of memory after its first parameter."""

    def __init__(self, parameters, through_data):
        super().__init__(parameters, {"lr": 0.1})
        self.through_data = through_data
        self.steps = 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for parameter in self.param_groups[0]["params"]:
            (parameter.data if self.through_data else parameter).sub_(parameter.grad, alpha=0.1)
            if vars(torch).get("fails_in") == self.steps:
                del torch.fails_in
                raise torch.OutOfMemoryError(TEXT)


def with_hand_written_optimizer(recipe, through_data, fails_in=None):
    if rank() == 1:
        torch.fails_in = fails_in
    return replace(recipe, optimizer=partial(HandWritten, through_data=through_data))


@pytest.mark.parametrize(("through_data", "step"), [(False, 5), (True, 5), (True, 1)])
def test_a_half_done_update_stops_the_job_and_leaves_the_checkpoint_whole(through_data, step, tmp_path):
    hook = partial(toy, with_hand_written_optimizer, through_data=through_data)
    flags = [*FLAGS, "--checkpoint-every", 2]
    job = start_training(tmp_path / "run", *flags, processes=2, hook=hook(fails_in=step)).wait(1, PROMPTLY)
    assert job.output.count(f"Out of memory on rank 1 in step {step}, in the optimizer") == 1
    assert "may be half done" in job.output
    assert "--accumulate" not in job.output

    train(tmp_path / "run", "--resume", hook=hook())
    train(tmp_path / "calm", *flags, hook=hook())
    assert largest_gap(weights(tmp_path / "run"), weights(tmp_path / "calm")) < 1e-9


@pytest.mark.parametrize("ranks", [[1], [0, 1]], ids=str)
def test_an_optimizer_state_that_does_not_fit_is_divided(ranks, calm, tmp_path):
    faults = [Fault("optimizer", 1, rank) for rank in ranks for _ in range(2)]
    job = train(tmp_path, *FLAGS, processes=2, hook=partial(plant, faults, toy()))
    assert job.output.count("--zero-redundancy would have avoided the retry") == 1
    assert config(tmp_path)["zero_redundancy"]
    assert largest_gap(weights(tmp_path), calm["batch-norm"]) < 1e-9


def test_a_short_trial_whose_validation_fits_in_no_way_fails(tmp_path):
    hook = partial(plant, [Fault("validation", 1)] * 9, toy())
    job = start_training(tmp_path, *FLAGS, "--max-steps", 2, hook=hook).wait(1)
    assert "Out of memory in validation" in job.output
    assert (tmp_path / "checkpoints/step-000000002.safetensors").exists()


def with_iterator(recipe):
    scales = iter(range(1, 10**6))
    return replace(recipe, loss=lambda model, batch: toy_loss(model, batch) / next(scales))


def test_a_step_that_cannot_be_undone_is_neither_repeated_nor_saved(tmp_path):
    job = start_training(tmp_path, *FLAGS, hook=partial(plant, [Fault("backward", 2)], toy(with_iterator))).wait(1)
    assert "cannot be put back. Add --recompute." in job.output
    assert not list(tmp_path.glob("checkpoints/*"))


def with_functional_gradient(recipe):
    """torch.func refuses to run inside a block that is recomputed."""

    class Slope(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 2)

        def forward(self, x):
            return self.layer(x) + torch.func.grad(lambda each: each.sin().sum())(x)

    return replace(recipe, model=nn.Sequential(*recipe.model, Slope()))


def with_functional_gradient_from(first_step, recipe):
    def loss(model, batch, *, step):
        return recipe.loss(model if step >= first_step else model[:-1], batch)

    return replace(with_functional_gradient(recipe), loss=loss)


@pytest.mark.parametrize(("first_step", "processes"), [(0, 1), (4, 2)])
def test_a_way_that_the_model_cannot_take_is_withdrawn_at_once_or_later(first_step, processes, tmp_path):
    recipe = toy(partial(with_functional_gradient_from, first_step))
    train(tmp_path / "calm", *FLAGS, hook=recipe)
    job = train(tmp_path / "out", *FLAGS, processes=processes, hook=partial(plant, [Fault("forward", 3)], recipe))
    assert f"With --recompute, step {max(3, first_step + 1)} has failed" in job.output
    assert largest_gap(weights(tmp_path / "calm"), weights(tmp_path / "out")) < 1e-9
    assert not config(tmp_path / "out")["recompute"]


def failing_in_step(number, error, recipe):
    def loss(model, batch, *, step):
        result = recipe.loss(model, batch)
        if step + 1 == number:
            raise error(TEXT if error is torch.OutOfMemoryError else "The recipe's own bug.")
        return result

    return replace(recipe, loss=loss)


def too_large_with_functional_gradient(recipe):
    return failing_in_step(3, torch.OutOfMemoryError, with_functional_gradient(recipe))


def test_a_model_that_fails_in_the_leaner_way_and_does_not_fit_without_it_is_still_saved(tmp_path):
    hook = toy(too_large_with_functional_gradient)
    job = start_training(tmp_path, *FLAGS, hook=hook).wait(1)
    assert (tmp_path / "checkpoints/step-000000002.safetensors").exists()
    assert not config(tmp_path)["recompute"]
    assert "With --recompute, step 3 has failed" in job.output


def test_the_recipes_own_error_still_ends_a_run_that_has_begun_to_recompute(tmp_path):
    hook = partial(plant, [Fault("forward", 3)], toy(partial(failing_in_step, 5, ZeroDivisionError)))
    job = start_training(tmp_path, *FLAGS, hook=hook).wait(1)
    after_the_warning = job.output.partition("tries without it")[2].partition("\n")[2]
    assert "The recipe's own bug." in after_the_warning


@pytest.mark.parametrize(
    "model", ["snn", *(pytest.param(each, marks=pytest.mark.slow) for each in ("uvae", "hebbian", "barlow"))]
)
def test_the_zoo_goes_on(model, tmp_path):
    flags = [*small(model), "--precision", "fp64", "--max-steps", 11]
    faults = [Fault("backward", 10, 1, 0.5), Fault("forward", 11), Fault("validation", 2, 1)]
    train(tmp_path / "calm", *flags)
    job = train(tmp_path / "disturbed", *flags, processes=2, hook=partial(plant, faults))
    assert job.output.count("Out of memory") >= 2
    assert largest_gap(weights(tmp_path / "calm"), weights(tmp_path / "disturbed")) < 1e-9
    assert summary(tmp_path / "disturbed")["val"] == pytest.approx(summary(tmp_path / "calm")["val"], abs=1e-9)
