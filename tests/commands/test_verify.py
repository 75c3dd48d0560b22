"""`anyrank verify` tells a fault from the growth of rounding, and says why one of its runs has failed."""

import math
import os
import re
import signal
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import anyrank
from anyrank import LocalRule, Phase, Recipe
from anyrank.configuration import options_from_keywords
from anyrank.job import train_in_subprocesses
from anyrank.verifying import comparison, short_runs
from anyrank.verifying.compact import BLOCK, last_digits, rounded, sketch
from anyrank.verifying.gaps import TOLERANCE, _direction_gaps, _gap
from anyrank.verifying.lockstep import RESOLUTION


def samples(count=10):
    return torch.rand(count, 4), torch.arange(count) % 3


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def classifier(loss=cross_entropy, **more):
    return Recipe(model=nn.Linear(4, 3), train=samples(), val=samples(5), loss=loss, **more)


def largest_gaps(output):
    return [float(gap) for gap in re.findall(r"largest gap (\S+)", output)]


def ill_conditioned_vae():
    """BatchNorm gets as few as two values, and Adam turns the rounding in the biases before it into updates."""

    def block(inputs, outputs):
        return nn.Sequential(nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.Tanh())

    def loss(model, batch, keys):
        mean, log_variance = model["encoder"](batch[0]).chunk(2, dim=1)
        latent = mean + anyrank.randn(keys, 2) * (log_variance / 2).exp()
        error = (model["decoder"](latent) - batch[0]).square().sum(1)
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1) / 2
        return 100 * error + divergence

    encoder = nn.Sequential(block(4, 8), block(8, 8), nn.Linear(8, 4))
    decoder = nn.Sequential(block(2, 8), block(8, 8), nn.Linear(8, 4))
    model = nn.ModuleDict({"encoder": encoder, "decoder": decoder})
    return Recipe(model=model, train=samples(), val=samples(5), loss=loss)


@pytest.mark.slow
def test_a_sound_model_passes_although_its_free_runs_drift_apart(tmp_path, capsys):
    options = {"batch_size": 4, "lr": 0.05}
    free = {"precision": "fp64", "epochs": 2, "wandb": "disabled"}
    one = anyrank.train(ill_conditioned_vae, out=tmp_path / "one", **options, **free)
    two = anyrank.train(ill_conditioned_vae, out=tmp_path / "two", processes=2, **options, **free)
    assert _gap(one.weights, two.weights) > 100 * TOLERANCE

    anyrank.verify(ill_conditioned_vae, processes=[1, 2], **options)
    assert capsys.readouterr().out.count(" same ") == 2


def faintly_coupled():
    """The loss is small, so only a relative measure sees the fault. Its value hides it too, since that is zero."""

    def loss(model, batch):
        coupled = model(batch[0]).mean(0).square().sum()
        return 1e-4 * (cross_entropy(model, batch) + 1e-6 * (coupled - coupled.detach()))

    return classifier(loss)


def test_a_fault_of_one_in_a_million_fails_at_the_first_step():
    with pytest.raises(anyrank.RunError, match=r"With 2 processes, the run first differs at step 1, in weight\.grad"):
        anyrank.verify(faintly_coupled, processes=[1, 2], batch_size=4)


def rule_after_a_sound_phase(shift):
    def statistics(model, batch):
        inputs = batch[0] + 1e-6 * shift(batch[0])
        return {"hebb": model(inputs).T @ inputs}

    def change(model, sums, batch_size):
        return {"weight": sums["hebb"] / batch_size}

    rule = LocalRule(statistics=statistics, change=change)
    phases = [Phase(name="sound", loss=cross_entropy), Phase(name="rule", rule=rule)]
    return replace(classifier(), loss=None, phases=phases)


def rule_that_depends_on_the_ranks_after_a_sound_phase():
    return rule_after_a_sound_phase(lambda _inputs: int(os.environ.get("RANK", "0")))


def faintly_coupled_rule():
    return rule_after_a_sound_phase(lambda inputs: inputs.mean(0))


@pytest.mark.slow
def test_a_faintly_coupled_local_rule_is_exact(capsys):
    anyrank.verify(faintly_coupled_rule, processes=[1, 2], batch_size=4)
    assert capsys.readouterr().out.count(" same ") == 2


@pytest.mark.slow
def test_a_faint_fault_in_a_local_rule_fails_at_its_first_step(capsys):
    with pytest.raises(anyrank.RunError, match="first differs at step 7, in the change of weight"):
        anyrank.verify(rule_that_depends_on_the_ranks_after_a_sound_phase, processes=[1, 2], batch_size=4)
    assert largest_gaps(capsys.readouterr().out)[-1] == 0


@pytest.mark.slow
def test_an_optimizer_that_loses_its_state_in_a_stop_still_fails():
    def recipe():
        class ForgetfulSGD(torch.optim.SGD):
            def load_state_dict(self, state_dict):
                pass

        return classifier(optimizer=lambda parameters: ForgetfulSGD(parameters, 0.1, momentum=0.9))

    with pytest.raises(anyrank.RunError, match="With a stop at step 4, the run first differs at step 5, in weight, "):
        anyrank.verify(recipe, processes=[1], batch_size=4)


def with_a_codebook_for_each_rank():
    """Rank 0's is always the same, so no gap shows that the others have another."""

    def loss(model, batch):
        model.codebook.fill_(int(os.environ["RANK"]))
        return cross_entropy(model, batch)

    recipe = classifier(loss)
    recipe.model.register_buffer("codebook", torch.zeros(1))
    return recipe


def test_a_warning_that_the_ranks_differ_is_shown_and_fails(capsys):
    with pytest.raises(anyrank.RunError, match=r"With 2 processes, .* codebook differs between the ranks"):
        anyrank.verify(with_a_codebook_for_each_rank, processes=[1, 2], batch_size=4)
    output = capsys.readouterr().out
    assert output.count("warning: codebook differs") == 1
    assert output.count("DIFFERS") == 1
    assert max(largest_gaps(output)) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: signal.raise_signal(signal.SIGTERM), "stopped by SIGTERM"),
        (lambda: os._exit(3), "status 3"),
    ],
    ids=["exception", "signal", "exit"],
)
def test_a_child_that_fails_is_reported_with_its_error(fault, message):
    def recipe():
        return classifier(diagnose=lambda row: fault())

    with pytest.raises(anyrank.RunError, match=rf"(?s)On 1 process: .*{message}"):
        anyrank.verify(recipe, processes=[1], batch_size=4)


@pytest.mark.slow
def test_a_child_that_fails_before_its_job_is_reported_with_its_error():
    class Unloadable:
        def __reduce__(self):
            return int, ("no number",)

    options = options_from_keywords({"model": "hebbian"}).model_copy(update={"seed": Unloadable()})
    with pytest.raises(anyrank.RunError, match=r"ValueError.*no number"):
        train_in_subprocesses(print, options, 1)


@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, anyrank.RunError)])
def test_only_ctrl_c_is_an_interrupt(number, error, monkeypatch):
    monkeypatch.setattr(short_runs, "train_in_subprocesses", lambda *_: (128 + number, None))
    with pytest.raises(error):
        anyrank.verify(classifier)


def wide(loss=cross_entropy):
    model = nn.Sequential(nn.Linear(4, 500), nn.Tanh(), nn.Linear(500, 1000), nn.Tanh(), nn.Linear(1000, 3))
    return Recipe(model=model, train=samples(), loss=loss)


@pytest.mark.parametrize("shards", [None, 2])
def test_the_disk_holds_at_most_ten_times_the_weights(shards, monkeypatch):
    """A job removes files only before it writes its checkpoint, so the folder is at its fullest when a job ends."""
    sizes = []

    def train_and_measure(*arguments, **changes):
        run = short_runs.train_briefly(*arguments, **changes)
        sizes.append(sum(file.stat().st_size for file in run.folder.parent.rglob("*")))
        return run

    monkeypatch.setattr(comparison, "train_briefly", train_and_measure)
    anyrank.verify(wide, processes=[1, 2], batch_size=4, shards=shards)
    weights = sum(parameter.nbytes for parameter in wide().model.parameters())
    assert 3 * weights < max(sizes) < 10 * weights  # The checkpoint of the stop alone has three times their size.


def test_a_fault_in_one_element_of_a_large_gradient_is_found():
    def loss(model, batch):
        element = model[2].weight[123, 456]
        return cross_entropy(model, batch) + 1e-8 * int(os.environ["RANK"]) * (element - element.detach())

    with pytest.raises(
        anyrank.RunError, match=r"With 2 processes, the run first differs at step 1, in 2\.weight\.grad"
    ):
        anyrank.verify(lambda: wide(loss), processes=[1, 2], batch_size=4)


@pytest.mark.parametrize("size", [1e-3, 1, 1e6])
@pytest.mark.parametrize("neighbour", [0, 1e12, math.nan, -math.inf])
def test_a_sketch_never_shrinks_the_gap_of_one_element(size, neighbour):
    expected = torch.full((5000,), size, dtype=torch.float64)
    expected[0] = neighbour
    wanted = sketch(expected, is_relative=True)
    assert _gap(wanted, sketch(expected.clone(), is_relative=True)) == 0
    for place in (*range(1, BLOCK), 4999):
        actual = expected.clone()
        actual[place] += 1.01 * TOLERANCE * max(size, 1)
        assert TOLERANCE < _gap(wanted, sketch(actual, is_relative=True)) < 2.1 * TOLERANCE


def test_a_sketch_shows_another_shape_a_nan_and_a_missing_gradient():
    ones = torch.ones(5000)
    assert _gap(sketch(ones), sketch(ones.view(50, 100))) == math.inf
    assert _gap(sketch(ones), sketch(ones[:10])) == math.inf
    assert _gap(sketch(ones), None) == math.inf
    assert _gap(sketch(ones), sketch(ones.index_fill(0, torch.tensor(7), math.nan))) > 1
    assert _gap(sketch(ones), sketch(ones.to_sparse())) == 0
    assert _gap(sketch(ones * 2j, is_relative=True), sketch(ones * 3j, is_relative=True)) > 0.5
    assert next(_direction_gaps(1, {"lost": sketch(ones)}, {}, smallest_size=1e-7)).size >= 1


@pytest.mark.parametrize("gap", [0, 3e-10, 0.98e-9, 1.02e-9])
def test_noise_in_every_element_of_a_large_gradient_is_measured_at_its_own_size(gap):
    expected = torch.linspace(-1, 1, 5000, dtype=torch.float64)
    actual = expected + gap * torch.randn(5000).sign()
    measured = sketch(actual)
    measured.gap_limits = last_digits(expected, RESOLUTION).gap_limits(actual)
    assert _gap(sketch(expected), measured) == pytest.approx(gap, abs=1.01 * RESOLUTION)


@pytest.mark.parametrize("gap", [128 * RESOLUTION, -256 * RESOLUTION, 256 * RESOLUTION, 1, math.nan])
def test_a_gap_that_the_last_digits_cannot_measure_is_beyond_the_tolerance(gap):
    expected = torch.linspace(-1, 1, 5000, dtype=torch.float64)
    actual = expected.clone()
    actual[77] += gap
    least, _ = last_digits(expected, RESOLUTION).gap_limits(actual)
    assert least > TOLERANCE


def test_rounding_keeps_tiny_gradients():
    gradient = torch.logspace(-80, -60, 5000, dtype=torch.float64)
    copy = rounded(gradient)
    torch.testing.assert_close(copy.values.double() * copy.scale, gradient, rtol=0.01, atol=0)


def test_a_gradients_gap_is_relative_to_its_size_unless_it_is_only_rounding():
    expected = {"small": torch.tensor([1e-5, 0], dtype=torch.float64), "rounding": torch.tensor([1e-21])}
    actual = {"small": expected["small"] + 1e-11, "rounding": torch.tensor([-1e-21]), "extra": torch.ones(1)}
    gaps = {gap.name: gap.size for gap in _direction_gaps(1, expected, actual, smallest_size=1e-7)}
    assert gaps["small"] == pytest.approx(1e-6)
    assert gaps["rounding"] < TOLERANCE
    assert gaps["extra"] > 1


def test_a_gap_covers_complex_and_sparse_tensors_and_extra_state():
    assert _gap(torch.tensor([0.5j]), torch.tensor([0.25j])) == 0.25
    assert _gap(torch.eye(2).to_sparse(), torch.eye(2) / 2) == 0.5
    state = {"name": "a", "seen": [torch.ones(2), 0.5], "nothing": None, "labels": {1, 2}}
    assert _gap(state, dict(state)) == 0
    assert _gap(state, state | {"seen": [torch.ones(2), 0.75]}) == 0.25
    assert _gap(state, state | {"name": "b"}) == math.inf
    assert _gap(state, state | {"seen": [torch.ones(3), 0.5]}) == math.inf
    assert _gap(state, state | {"more": 1}) == math.inf
    assert _gap(state, None) == math.inf
