"""The rule beyond one loss on one dataset: updates, streams, rules, predictions, memory, advice and refusals."""

import copy
import io
import math
import os
from dataclasses import replace

import coupled_losses as cases
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from coupled_losses import Encoder, contrast, features, labelled, two_views
from jobs import largest_gap, rows, spawn, start_training, summary, weights
from plain_loop import OPTIONS, train_each
from torch import nn
from torch.utils.data import IterableDataset

import anyrank
from anyrank.checks.hooks import guards


class Critic(nn.Module):
    """Like StyleGAN's, it is told how much the batch varies."""

    def __init__(self):
        super().__init__()
        self.body = Encoder(nn.utils.spectral_norm(nn.Linear(8, 8)))
        self.head = nn.Linear(5, 1)

    def forward(self, x):
        x = self.body(x)
        return self.head(torch.cat([x, x.std(0).mean().expand(len(x), 1)], 1))[:, 0]


def gan():
    def sample(model, real):
        return model.generator(torch.randn(len(real), 6, device=real.device))

    def critic_loss(model, real):
        fake = sample(model, real)
        between = ((real + fake) / 2).requires_grad_()
        (slopes,) = torch.autograd.grad(model.critic(between).sum(), between, create_graph=True)
        return model.critic(fake) - model.critic(real) + (slopes.norm(dim=1) - 1).square()

    model = nn.ModuleDict({"generator": Encoder(nn.Dropout(0.2), outputs=6), "critic": Critic()})
    updates = [
        anyrank.Update(name="d", loss=critic_loss, parameters=lambda model: model.critic.parameters()),
        anyrank.Update(
            name="g",
            loss=lambda model, real: -model.critic(sample(model, real)),
            parameters=lambda model: model.generator.parameters(),
        ),
    ]
    augment = lambda real: real + 0.1 * torch.randn_like(real)  # noqa: E731
    return anyrank.Recipe(model=model, train=features(), val=features(), updates=updates, augment=augment)


class Texts(IterableDataset):
    def __iter__(self):
        return ({"words": torch.randn(2 + number % 5, 6)} for number in range(cases.SAMPLES))


def padded_stream():
    def collate(samples):
        return nn.utils.rnn.pad_sequence([sample.pop("words") for sample in samples], batch_first=True)

    def loss(model, batch):
        return contrast(model(batch).mean(1), model(batch)[:, 0])

    return anyrank.Recipe(model=Encoder(), train=Texts(), val=Texts(), collate=collate, loss=loss)


def normalized_statistics():
    def statistics(model, batch):
        return {"weight": model(batch).softmax(0).T @ batch}

    rule = anyrank.LocalRule(statistics=statistics, change=lambda model, sums, count: sums)
    return anyrank.Recipe(model=nn.Linear(6, 3), train=features(), phases=[anyrank.Phase(name="rule", rule=rule)])


def mean_beside_a_coupled_term():
    def loss(model, batch):
        logits = model(batch.pop("inputs"))
        counts = batch["labels"] > 0
        losses = F.cross_entropy(logits, batch["labels"], reduction="none")
        return anyrank.Mean(losses * counts, counts) + logits.std(0).sum()

    data = [{"inputs": inputs, "labels": label, "name": str(label)} for inputs, label in labelled()]
    return anyrank.Recipe(model=Encoder(), train=data, val=data, loss=loss)


def coupled_embed():
    def embed(model, batch):
        return [model(view - view.mean(0)) for view in batch]

    loss = anyrank.CoupledLoss(embed=embed, combine=lambda model, views: contrast(*views))
    return anyrank.Recipe(model=Encoder(), train=two_views(), val=two_views(), loss=loss)


def squeezing():
    """The last batch of an epoch leaves each rank one sample."""

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]).squeeze(), batch[1], reduction="none")

    return anyrank.Recipe(model=Encoder(), train=labelled(), loss=loss)


def mean_over_few_samples():
    """A rank without any such sample gets NaN."""

    def loss(model, batch):
        return model(batch[0])[batch[1]].square().mean()

    return anyrank.Recipe(model=Encoder(), train=(features()[:24], torch.arange(24) % 3 > 0), loss=loss)


def scaled_predictions():
    def predict(model, batch):
        outputs = model(batch[0])
        return outputs - outputs.mean(0)

    return replace(cases.recipe_of(cases.info_nce), model=Encoder(), loss=cases.dropout().loss, predict=predict)


RECIPES = [gan, padded_stream, normalized_statistics, mean_beside_a_coupled_term, coupled_embed, squeezing]
RECIPES += [mean_over_few_samples]


def train_recipes(root, recipes, options):
    for recipe in recipes:
        sgd = {} if recipe is normalized_statistics else {"optimizer": "sgd"}  # Adam would hide a wrong factor.
        anyrank.train(recipe, out=root / recipe.__name__, lr=0.05, **OPTIONS | sgd | options)
        assert torch.get_default_dtype() == torch.float32, recipe  # The next recipe would get other initial weights.


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    root = tmp_path_factory.mktemp("alone")
    spawn(train_recipes, root, RECIPES, {}).wait()
    return root


@pytest.mark.parametrize(
    ("processes", "options"),
    [
        (2, {"guards": True}),
        pytest.param(3, {"accumulate": 2}, marks=pytest.mark.slow),
        pytest.param(2, {"recompute": True, "workers": 1}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_ends_where_one_process_does(processes, options, alone, tmp_path):
    recipes = [recipe for recipe in RECIPES if not (recipe is padded_stream and "workers" in options)]
    spawn(train_recipes, tmp_path, recipes, options, processes=processes).wait()
    for name in (recipe.__name__ for recipe in recipes):
        findings = [
            finding for finding in summary(tmp_path / name)["findings"] if "found no blocks" not in str(finding)
        ]
        assert (summary(tmp_path / name)["processes"], findings) == (processes, []), name
        assert largest_gap(weights(alone / name), weights(tmp_path / name)) < 1e-9, name
        assert summary(tmp_path / name)["val"] == pytest.approx(summary(alone / name)["val"], abs=1e-9), name


def test_eval_and_predict_see_the_global_batch(tmp_path):
    run = anyrank.train(scaled_predictions, out=tmp_path, **OPTIONS | {"epochs": 1})
    data = two_views()
    torch.testing.assert_close(run.predict(data, processes=2), run.predict(data), atol=1e-9, rtol=0)
    assert run.predict(data)[: cases.BATCH_SIZE].sum(0).abs().max() < 1e-9


def test_the_run_says_what_is_split_and_names_the_line_that_prevents_more(tmp_path):
    job = spawn(train_each, tmp_path, [cases.codebook], processes=2).wait()
    line = summary(tmp_path / "codebook")["split"]
    assert job.output.count(f"split    {line}") == 1
    assert line.startswith("encoder, decoder; on every rank: the model, the loss's own code (about")
    file, number = line.partition("For more speed, see ")[2].split(":")[:2]
    assert file == "tests/coupled_losses.py"
    assert "self.codes" in open(cases.__file__).readlines()[int(number) - 1]  # noqa: PTH123, SIM115


def count_saved_bytes(out, accumulate):
    """Log the most memory that autograd holds for a backward pass."""
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    def recipe():
        def loss(model, batch):
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
                saved.clear()
                result = contrast(*map(model, batch))
            return {"loss": result, "saved": float(sum(saved.values()))}

        wide = [nn.Linear(8, 8), nn.Unflatten(1, (1, 8)), nn.Conv1d(1, 2000, 1), nn.Tanh(), nn.Conv1d(2000, 1, 1)]
        return anyrank.Recipe(model=Encoder(*wide, nn.Flatten()), train=two_views(), loss=loss)

    anyrank.train(recipe, out=out, accumulate=accumulate, **OPTIONS | {"max_steps": 2})


def test_with_accumulation_a_split_call_keeps_no_activations(tmp_path):
    for accumulate in (1, 3):
        spawn(count_saved_bytes, tmp_path / str(accumulate), accumulate).wait()
    whole, accumulated = (rows(tmp_path / name)[-1]["train/saved"] for name in "13")
    assert accumulated < whole / 50


class Gate(cases.LateCentring):
    """The same code runs in every step, so no cue shows that the gate opens."""

    def forward(self, x):
        x = self.encoder(x)
        return x - (self.calls.add_(self.training) > 2) * x.mean(0)


def opening_gate():
    return anyrank.Recipe(model=Gate(), train=labelled(), loss=lambda model, batch: model(batch[0]).square().sum(1))


def train_with_guards(out, budget, options):
    guards.BUDGET_SECONDS_PER_DOUBLING = budget
    guards.BUDGET_SHARE = 0
    anyrank.train(opening_gate, out=out, **OPTIONS | {"guards": True} | options)


def test_a_guard_that_has_seen_every_step_switches_in_time_and_says_nothing(tmp_path):
    spawn(train_with_guards, tmp_path / "one", 0, {}).wait()
    spawn(train_with_guards, tmp_path / "two", math.inf, {}, processes=2).wait()
    assert summary(tmp_path / "two")["warnings"] == []
    assert largest_gap(weights(tmp_path / "one"), weights(tmp_path / "two")) < 1e-9


def test_a_later_guard_switches_and_says_which_steps_may_have_been_affected(tmp_path):
    spawn(train_with_guards, tmp_path, 0, {"max_steps": 5}, processes=2).wait()
    (finding,) = summary(tmp_path)["findings"]
    assert finding["id"] == "late-coupling"
    assert "at step 5" in finding["message"]
    assert "Steps 2 to 4 may have been affected" in finding["message"]
    assert summary(tmp_path)["split"].startswith("encoder; on every rank: the model")


def noise_from_the_system():
    def loss(model, batch):
        noise = np.random.default_rng(int.from_bytes(os.urandom(4))).normal(size=batch[0].shape)
        return F.cross_entropy(model(batch[0] + torch.as_tensor(noise).float()), batch[1])  # This line is named.

    return anyrank.Recipe(model=Encoder(), train=labelled(), loss=loss)


def test_what_cannot_be_exact_is_refused_before_training_with_its_line(tmp_path):
    job = start_training(tmp_path, "--model", f"{__file__}:noise_from_the_system", processes=2).wait(2)
    number = noise_from_the_system.__code__.co_firstlineno + 3
    assert job.output.count(f"test_split_calls.py:{number}: The same samples give another result here") == 1
    assert "Draw from the global generators" in job.output
    assert not rows(tmp_path)


def denoiser():
    def loss(model, batch):
        return (batch[0] + 1e-4 * model(batch[0]) - batch[1]).square().mean(1)

    def metrics(model, batch):
        return {"psnr": -10 * loss(model, batch).mean().log10()}

    clean = torch.rand(48, 6)
    data = (clean + 0.02 * torch.randn(48, 6), clean)
    return anyrank.Recipe(model=nn.Linear(6, 6), train=data, val=data, loss=loss, metrics=metrics)


def with_thresholds():
    def loss(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            outputs = model(batch[0])
        return (outputs > 0).float().mean() + outputs.square().mean()

    return anyrank.Recipe(model=Encoder(nn.Linear(8, 512), nn.ReLU(), nn.Linear(512, 8)), train=labelled(), loss=loss)


def train_in_float32(root):
    train_recipes(root, [denoiser, with_thresholds], {"precision": "fp32", "guards": True})


def test_in_float32_a_score_of_the_batch_is_still_seen_and_rounding_is_not_taken_for_coupling(tmp_path):
    for processes in (1, 2):
        spawn(train_in_float32, tmp_path / str(processes), processes=processes).wait()
    assert summary(tmp_path / "2/denoiser")["val"] == pytest.approx(summary(tmp_path / "1/denoiser")["val"], rel=1e-6)
    assert summary(tmp_path / "2/with_thresholds")["split"].startswith("all of the work")


class KeepsCopies:
    """A user's way to keep the best model. The copies are set to zero, and must not run the model's weights."""

    def on_step_end(self, model, log):
        file = io.BytesIO()
        torch.save(model, file)
        assert b"trainers" not in file.getvalue()
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)

        outputs = []
        for twin in (copy.deepcopy(model), loaded):
            for parameter in twin.parameters():
                nn.init.zeros_(parameter)
            outputs.append(twin(torch.randn(4, 6, dtype=torch.float64)))
        log("copies", torch.stack(outputs).abs().sum())


def train_and_copy(out):
    def recipe():
        return anyrank.Recipe(
            model=Encoder(nn.Linear(8, 8), nn.BatchNorm1d(8)),
            train=two_views(),
            loss=lambda model, batch: contrast(*map(model, batch)),
            callbacks=[KeepsCopies()],
        )

    anyrank.train(recipe, out=out, gradient_checkpointing=True, **OPTIONS | {"max_steps": 2})


def test_a_copy_of_the_model_that_is_made_during_training_is_a_plain_model(tmp_path):
    spawn(train_and_copy, tmp_path, processes=2).wait()
    assert [row["train/copies"] for row in rows(tmp_path) if "train/copies" in row] == [0, 0]
