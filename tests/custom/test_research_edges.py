"""Research code as the users of other libraries write it. It keeps the promise, or is told its line and the fix."""

import copy
import json
import os
import random
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from jobs import largest_gap, spawn, start_training, weights
from research_recipes import cross_entropy, gan
from safetensors.torch import load_file
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils import data
from torchvision.transforms import v2
from using_runs import anyrank_, scores_in

import anyrank
from anyrank import Recipe, Update
from anyrank.arguments import parse_training
from anyrank.checks.recipes.checker import find_faults

EXACT = {"precision": "fp64", "epochs": 3, "batch_size": 4, "log_every": 1, "log_with": [], "threads": 1}
BRIEF = EXACT | {"epochs": 1}


def line_marked(name):
    """Return FILE:LINE of the line that ends with the comment `# line: NAME`."""
    lines = Path(__file__).read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if line.endswith(f"# line: {name}")]
    return f"{Path(__file__).name}:{number}"


def images(count):
    return data.TensorDataset(torch.rand(count, 1, 6, 6), torch.arange(count) % 3)


def classifier(**fields):
    model = nn.Sequential(nn.Flatten(), nn.Dropout(0.1), nn.Linear(36, 3))
    return Recipe(**{"model": model, "train": images(12), "loss": cross_entropy, "predict": predict} | fields)


def predict(model, batch):
    return model(batch[0])


def assert_same(run, reference):
    assert (run.summary["status"], run.summary["warnings"]) == ("done", [])
    assert largest_gap(run.weights, reference.weights) < 1e-9
    assert largest_gap(run.best_weights, reference.best_weights) < 1e-9
    for row, expected in zip(run.history, reference.history, strict=True):
        names = [name for name in row | expected if name.startswith(("train/", "val/", "lr", "step", "epoch"))]
        assert [row[name] for name in names] == pytest.approx([expected[name] for name in names], abs=1e-9, rel=0)


# Data that shards itself by rank


class ShardedLines(data.IterableDataset):
    """Its samples are text, which a dataset's fingerprint leaves out."""

    def __iter__(self):
        if not dist.is_initialized():
            return iter("abcdefgh")
        return iter("abcdefgh"[dist.get_rank() :: dist.get_world_size()])  # line: stream


def sharded_stream():
    def collate(lines):
        return torch.tensor([[float(ord(line))] * 36 for line in lines]), torch.zeros(len(lines), dtype=torch.long)

    return classifier(train=ShardedLines(), collate=collate)


class ShardedSampler(data.Sampler):
    def __iter__(self):
        if not dist.is_initialized():
            return iter(range(12))
        return iter(range(dist.get_rank(), 12, dist.get_world_size()))  # line: sampler


def sharded_sampler():
    return classifier(train=data.DataLoader(images(12), batch_size=4, sampler=ShardedSampler()))


def sharded_batch_sampler():
    batches = data.BatchSampler(ShardedSampler(), 4, drop_last=False)
    return classifier(train=data.DataLoader(images(12), batch_sampler=batches))


SHARDED = [("sharded_stream", "stream"), ("sharded_sampler", "sampler"), ("sharded_batch_sampler", "sampler")]


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "line"), SHARDED)
def test_a_split_by_rank_is_refused_before_training_with_its_line(recipe, line, tmp_path):
    output = start_training(tmp_path / "run", "--model", f"{__file__}:{recipe}", processes=2).wait(2).output
    assert "Remove any split by rank" in output
    assert line_marked(line) in output
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("recipe", "line"), SHARDED)
def test_check_finds_a_split_by_rank(recipe, line):
    (finding,) = find_faults(parse_training(["--model", f"{__file__}:{recipe}"]))
    assert finding.kind == "sharding"
    assert str(finding.location).endswith(line_marked(line))


@pytest.mark.slow
def test_a_hugging_face_stream_that_is_split_by_node_is_refused(tmp_path):
    pytest.importorskip("datasets")
    file = tmp_path / "split.py"
    lines = [
        "import anyrank, datasets, datasets.distributed, os, torch",
        "def recipe():",
        "    stream = datasets.Dataset.from_dict({'x': torch.randn(16, 4)}).to_iterable_dataset(2)",
        "    stream = datasets.distributed.split_dataset_by_node(stream, int(os.environ['RANK']), 2)",
        "    loss = lambda model, batch: model(batch['x'])",
        "    return anyrank.Recipe(model=torch.nn.Linear(4, 1), train=stream.with_format('torch'), loss=loss)",
    ]
    file.write_text("\n".join(lines))
    output = start_training(tmp_path / "run", "--model", file, processes=2).wait(2).output
    assert "Remove any split by rank, such as split_dataset_by_node" in output


# Mixup


def mix_halves(batch):
    """Like timm's Mixup, this needs an even number of samples."""
    inputs, labels = batch
    assert len(inputs) % 2 == 0, "Batch size should be even"  # line: even
    targets = F.one_hot(labels, 3).to(inputs.dtype)
    return inputs.lerp(inputs.flip(0), 0.3), targets.lerp(targets.flip(0), 0.3)


class Unsized(data.IterableDataset):
    def __init__(self, count):
        self.samples = list(images(count))

    def __iter__(self):
        return iter(self.samples)


@pytest.mark.parametrize("make_data", [images, Unsized])
def test_an_odd_last_batch_that_mixup_would_fail_on_is_refused(make_data, tmp_path):
    def recipe():
        return classifier(train=make_data(11), augment=mix_halves)

    with pytest.raises(anyrank.UsageError, match=f"(?s){line_marked('even')}.*--drop-last"):
        anyrank.train(recipe, out=tmp_path / "run", **BRIEF)
    assert not (tmp_path / "run").exists()
    assert anyrank.train(recipe, out=tmp_path / "run", drop_last=True, **BRIEF).summary["warnings"] == []


def soft_target_loss(model, batch):
    return -(batch[1] * model(batch[0]).log_softmax(1)).sum(1)  # line: soft


def test_a_loss_that_takes_only_mixed_batches_is_refused_if_there_is_validation(tmp_path):
    recipe = partial(classifier, augment=mix_halves, loss=soft_target_loss)
    with pytest.raises(anyrank.UsageError, match=f"{line_marked('soft')}.*`augment` runs only in training"):
        anyrank.train(recipe(val=images(5)), out=tmp_path / "run", **BRIEF)
    assert anyrank.train(recipe(), out=tmp_path / "run", **BRIEF).summary["warnings"] == []


def test_an_augment_of_inputs_and_targets_is_told_how_to_take_a_batch(tmp_path):
    with pytest.raises(anyrank.UsageError, match=r"augment=lambda batch: mixup\(\*batch\)"):
        anyrank.train(classifier(augment=lambda inputs, targets: (inputs, targets)), out=tmp_path, **BRIEF)


@pytest.mark.parametrize("probability", [1.0, 0.1])
def test_mixup_in_a_collate_function_gets_the_global_batch_however_rarely_it_mixes(probability, tmp_path):
    mix = v2.RandomApply([v2.MixUp(num_classes=3)], p=probability)

    def collate(samples):
        return mix(*data.default_collate(samples))

    options = BRIEF | {"guards": False}
    whole, split = (
        anyrank.train(lambda: classifier(collate=collate), out=tmp_path / str(steps), accumulate=steps, **options)
        for steps in (1, 2)
    )
    assert split.summary["warnings"] == []
    assert "on every rank" in split.summary["split"]
    assert largest_gap(whole.weights, split.weights) < 1e-9


def test_a_collate_whose_random_numbers_change_nothing_gets_no_warning(tmp_path):
    never = v2.RandomApply([v2.MixUp(num_classes=3)], p=0.0)
    recipe = classifier(collate=lambda samples: never(*data.default_collate(samples)))
    assert anyrank.train(recipe, out=tmp_path, **BRIEF).summary["warnings"] == []


# GANs and teachers


def test_patience_is_refused_if_a_gan_monitors_nothing(tmp_path):
    with pytest.raises(anyrank.UsageError, match='monitor="g_loss"'):
        anyrank.train(gan, out=tmp_path, patience=1, **BRIEF)


def byol(teacher_in_model: bool = True):
    student = nn.Sequential(nn.Flatten(), nn.Linear(36, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4))
    teacher = copy.deepcopy(student)
    view = v2.Compose([v2.RandomHorizontalFlip(), v2.GaussianNoise(clip=False)])

    def loss(model, batch):
        with torch.no_grad():
            target = teacher(view(batch[0]))
        return 2 - 2 * F.cosine_similarity(student(view(batch[0])), target).mean()

    class FollowStudent:
        def on_step_end(self):
            for old, new in zip(teacher.parameters(), student.parameters(), strict=True):
                old.data = 0.9 * old.data + 0.1 * new.data

    model = nn.ModuleList([student, teacher] if teacher_in_model else [student])
    return Recipe(model=model, train=images(10), val=images(6), loss=loss, callbacks=[FollowStudent()])


def test_a_teacher_outside_the_model_runs_on_the_global_batch_or_is_named_as_the_cause(tmp_path, capsys):
    options = BRIEF | {"precision": "fp32", "accumulate": 2}
    run = anyrank.train(byol, teacher_in_model=False, out=tmp_path / "fp32", **options)
    assert run.summary["warnings"] == []
    assert "on every rank" in run.summary["split"]

    with pytest.raises(RuntimeError, match="dtype"):
        anyrank.train(byol, teacher_in_model=False, out=tmp_path / "fp64", **BRIEF)
    assert "lies outside the model, so it is neither moved nor cast" in capsys.readouterr().err


# Other libraries' code, on any number of processes


def wgan_gp():
    generator = nn.Sequential(nn.ConvTranspose2d(4, 4, 4, bias=False), nn.BatchNorm2d(4), nn.ConvTranspose2d(4, 1, 3))
    critic = nn.Sequential(nn.Conv2d(1, 4, 3), nn.InstanceNorm2d(4, affine=True), nn.LeakyReLU(), nn.Conv2d(4, 1, 4))

    def generate(model, batch):
        return generator(torch.randn(len(batch[0]), 4, 1, 1, device=batch[0].device))

    def critic_loss(model, batch):
        real = batch[0]
        fake = generate(model, batch).detach()
        share = torch.rand(len(real), 1, 1, 1, device=real.device)
        between = (share * real + (1 - share) * fake).requires_grad_()
        scores = critic(between)
        (gradient,) = torch.autograd.grad(scores, between, torch.ones_like(scores), create_graph=True)
        penalty = (gradient.flatten(1).norm(dim=1) - 1).square().mean()
        return critic(fake).mean() - critic(real).mean() + 10 * penalty

    def generator_loss(model, batch):
        return -critic(generate(model, batch)).mean()

    updates = [
        Update(name="d", loss=critic_loss, optimizer=torch.optim.SGD(critic.parameters(), 1e-3)),
        Update(name="g", loss=generator_loss, optimizer=torch.optim.SGD(generator.parameters(), 1e-3), every=2),
    ]
    model = nn.ModuleList([generator, critic])
    return Recipe(model=model, train=images(10), val=images(5), updates=updates, predict=generate)


def timm_mixup(mode: str = "batch"):
    from timm.data import Mixup

    mix = Mixup(mixup_alpha=0.8, cutmix_alpha=1.0, prob=0.7, mode=mode, num_classes=3)

    def augment(batch, epoch):
        mix.mixup_enabled = epoch < 2
        return mix(*batch)

    return classifier(val=images(5), augment=augment)


def hugging_face_stream(data, shuffle_seed: int | None = 1):
    from datasets import load_dataset

    files = sorted(map(str, Path(data).glob("*.jsonl")))
    stream = load_dataset("json", data_files=files, split="train", streaming=True).with_format("torch")
    return Recipe(
        model=nn.Sequential(nn.Dropout(0.1), nn.Linear(4, 3)),
        train=stream.skip(5).shuffle(seed=shuffle_seed, buffer_size=6),
        val=stream.take(5),
        loss=lambda model, batch: F.cross_entropy(model(batch["inputs"]), batch["label"]),
        predict=lambda model, batch: model(batch["inputs"]),
    )


def lora():
    import peft

    base = nn.Sequential(nn.Flatten(), nn.Linear(36, 8), nn.ReLU(), nn.Linear(8, 3))
    config = peft.LoraConfig(r=2, target_modules=["1"], modules_to_save=["3"], lora_dropout=0.1)
    return classifier(model=peft.get_peft_model(base, config), val=images(5))


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """A folder of files to stream from. The tests that use it need the extra `examples`."""
    for library in ("datasets", "peft", "timm"):
        pytest.importorskip(library)
    folder = tmp_path_factory.mktemp("rows")
    rng = random.Random(0)
    for number in range(3):
        lines = [json.dumps({"inputs": [rng.random() for _ in range(4)], "label": row % 3}) for row in range(7)]
        (folder / f"{number}.jsonl").write_text("\n".join(lines))
    return folder


def train_each(cases, root, changes):
    for number, (recipe, options) in enumerate(cases):
        anyrank.train(recipe, out=root / str(number), **EXACT | options | changes)


@pytest.mark.slow
def test_other_libraries_code_is_the_same_when_moved_from_three_processes_to_two(rows, tmp_path):
    cases = [
        (hugging_face_stream, {"data": rows}),
        (hugging_face_stream, {"data": rows, "shuffle_seed": None}),
        (timm_mixup, {"accumulate": 2}),
        (timm_mixup, {"mode": "elem"}),
        (wgan_gp, {"ema": 0.5}),
        (byol, {}),
        (lora, {"ema": 0.5}),
    ]
    spawn(train_each, cases, tmp_path / "whole", {}).wait()
    spawn(train_each, cases, tmp_path / "moved", {"max_steps": 5}, processes=3).wait()
    spawn(train_each, cases, tmp_path / "moved", {"resume": True}, processes=2).wait()
    for number in map(str, range(len(cases))):
        assert_same(anyrank.load(tmp_path / "moved" / number), anyrank.load(tmp_path / "whole" / number))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["hugging_face_stream", "wgan_gp", "lora"])
def test_a_bf16_run_with_ema_can_be_evaluated_predicted_and_exported(recipe, rows, tmp_path):
    out = tmp_path / "run"
    flags = ["--model", f"{__file__}:{recipe}", "--epochs", 2, "--batch-size", 4, "--ema", 0.5, "--precision", "bf16"]
    if recipe == "hugging_face_stream":
        flags += ["--data", rows]
    start_training(out, *flags, processes=2).wait()
    assert largest_gap(weights(out, "best"), weights(out)) > 0

    scores = scores_in(anyrank_("eval", out, "--precision", "fp64"))
    assert scores["samples"] == 5
    assert scores_in(anyrank_("eval", out, "--precision", "fp64", processes=2)) == pytest.approx(scores, abs=1e-9)

    for processes in (1, 2):
        anyrank_("predict", out, "--out", tmp_path / str(processes), "--precision", "fp64", processes=processes)
    first, second = (load_file(tmp_path / name / "predictions.safetensors") for name in "12")
    assert largest_gap(first, second) < 1e-9

    if recipe == "wgan_gp":
        assert "Does `predict` draw random numbers" in anyrank_("export", out, status=1)
    else:
        assert "onnxruntime agrees with torch" in anyrank_("export", out)


# A stop in the middle of a validation


class Reshuffled(Unsized):
    def __init__(self, count):
        super().__init__(count)
        self.rng = random.Random(0)

    def __iter__(self):
        return iter(self.rng.sample(self.samples, len(self.samples)))


class CountValidations:
    def __init__(self):
        self.count = 0

    def on_validation_end(self, log):
        self.count += 1
        log("count", self.count)


def stopped_while_validating(kind, stop_step):
    def metrics(model, batch, step):
        if step == stop_step and dist.get_rank() == 0:
            os.kill(os.getpid(), signal.SIGUSR1)
        return {"accuracy": model(batch[0]).argmax(1) == batch[1]}

    sampler = data.WeightedRandomSampler(torch.ones(10), 10, generator=torch.Generator().manual_seed(0))
    train = {"stream": Reshuffled(10), "sampler": data.DataLoader(images(10), batch_size=4, sampler=sampler)}
    return classifier(
        train=train[kind],
        val=Unsized(13),
        metrics=metrics,
        callbacks=[CountValidations()],
        schedule=lambda optimizer: ReduceLROnPlateau(optimizer, patience=0, threshold=0.5),
    )


# An epoch has three steps. Each case has the kind of data, the step whose validation is cut short, and options.
STOPS = [
    ("stream", 3, {}),
    ("stream", 9, {}),
    ("stream", 6, {"val_every": 2}),
    ("stream", 2, {"val_every": 2, "ema": 0.5}),
    ("stream", 4, {"steps_per_epoch": 2}),
    ("sampler", 6, {"val_every": 2, "patience": 2}),
]


def train_with_stops(root, stops, changes):
    for number, (kind, step, options) in enumerate(STOPS):
        recipe = partial(stopped_while_validating, kind, step if stops else None)
        train = partial(anyrank.train, recipe, out=root / str(number), **EXACT | options | changes)
        if stops:
            with pytest.raises(SystemExit):
                train()
        else:
            train()


@pytest.mark.slow
def test_a_stop_during_validation_changes_nothing_on_another_number_of_processes(tmp_path):
    spawn(train_with_stops, tmp_path / "whole", False, {}).wait()
    spawn(train_with_stops, tmp_path / "moved", True, {}, processes=2).wait()
    for number, (_, step, _) in enumerate(STOPS):
        stopped = anyrank.load(tmp_path / "moved" / str(number))
        assert (stopped.summary["status"], stopped.summary["steps"]) == ("stopped", step)
        assert "val/loss" not in stopped.history[-1]

    spawn(train_with_stops, tmp_path / "moved", False, {"resume": True}, processes=3).wait()
    for number in map(str, range(len(STOPS))):
        assert_same(anyrank.load(tmp_path / "moved" / number), anyrank.load(tmp_path / "whole" / number))
