"""--compile takes effect with per-sample dropout, and draws the same noise on any number of processes."""

import compiled_recipes
import pytest
import torch
from functorch.compile import make_boxed_func
from jobs import largest_gap, start_training, summary, train, weights

from anyrank.trainers.trainer import Trainer


def report_compiled_draws():
    """Print each step's draws that came from inside a compiled graph."""
    train_batch = Trainer._train_batch

    def profiled(trainer, batch):
        with torch.profiler.profile() as profile:
            train_batch(trainer, batch)
        count = sum(event.name.startswith("anyrank::aten_") for event in profile.events())
        print(f"{count} compiled draws", flush=True)

    Trainer._train_batch = profiled


def without_code_generation():
    """Run the backend's rewritten graph as it is. Inductor would take half a minute to turn it into C++."""
    from anyrank.trainers.invariance.randomness import compiling

    compiling.compile_fx_inner = lambda graph, *_args, **_kwargs: make_boxed_func(graph.forward)
    report_compiled_draws()


def test_the_backend_draws_the_masks_of_an_eager_run(tmp_path):
    flags = ["--model", f"{compiled_recipes.__file__}:mlp", "--precision", "fp64", "--epochs", 1, "--batch-size", 11]
    train(tmp_path / "eager", *flags)
    job = train(tmp_path / "compiled", *flags, "--compile", hook=without_code_generation)
    assert job.output.count("2 compiled draws") >= 3
    assert largest_gap(weights(tmp_path / "eager"), weights(tmp_path / "compiled")) < 1e-9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "processes", "flags", "draws"),
    [
        pytest.param("transformer", 1, [], 8, marks=pytest.mark.long),
        pytest.param("transformer", 2, [], 8, marks=pytest.mark.long),
        pytest.param("graph_breaks", 2, [], 7, marks=pytest.mark.long),
        ("functional_style", 2, [], 5),
        ("mlp", 1, ["--recompute"], 0),
    ],
)
def test_a_compiled_run_ends_where_an_eager_one_does(recipe, processes, flags, draws, tmp_path):
    common = ["--model", f"{compiled_recipes.__file__}:{recipe}", "--precision", "fp64", "--epochs", 1]
    common += ["--batch-size", 11]
    train(tmp_path / "eager", *common)
    job = start_training(
        tmp_path / "compiled", *common, *flags, "--compile", processes=processes, hook=report_compiled_draws
    ).wait(seconds=550)
    assert job.output.count(f"{draws} compiled draws") >= 3 * processes  # The first step also traces them.
    assert (summary(tmp_path / "compiled")["processes"], summary(tmp_path / "compiled")["warnings"]) == (processes, [])
    assert largest_gap(weights(tmp_path / "eager"), weights(tmp_path / "compiled")) < 1e-9


@pytest.mark.long
def test_what_cannot_be_compiled_still_trains_and_says_so(tmp_path):
    flags = ["--model", f"{compiled_recipes.__file__}:gradient_penalty", "--epochs", 1, "--batch-size", 11, "--compile"]
    start_training(tmp_path, *flags).wait(seconds=550)
    assert ["--compile has no effect" in each for each in summary(tmp_path)["warnings"]] == [True]


@pytest.mark.long
def test_dropout_in_a_recipes_own_checkpoint_is_the_same_on_two_processes(tmp_path):
    flags = ["--model", f"{compiled_recipes.__file__}:own_checkpoint", "--epochs", 1, "--batch-size", 11]
    flags += ["--precision", "fp64", "--compile"]
    for processes in (1, 2):
        out = tmp_path / str(processes)
        start_training(out, *flags, processes=processes).wait(seconds=550)
        assert (summary(out)["processes"], summary(out)["warnings"]) == (processes, [])
    assert largest_gap(weights(tmp_path / "1"), weights(tmp_path / "2")) < 1e-9
