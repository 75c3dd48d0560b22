"""The programs in examples/ pass `check` and `verify`, learn on 2 processes, and give their library its weights back.

Each is trained once, with the flags of docs/guides/examples.md.
"""

import functools
import gzip
import importlib.util
import math
import re
import runpy
from pydoc_data.topics import topics
from typing import NamedTuple

import pytest
import torch
from jobs import ANYRANK, CPU_ONLY, ROOT, command, largest_gap, start_training, summary, weights
from same_bits import assert_one_hash_after_200_steps
from torchvision.datasets import MNIST, ImageFolder

import anyrank
from anyrank.trainers.checkpoint.serialization import read_checkpoint

DEADLINE = 1800
ENVIRONMENT = CPU_ONLY | {"HF_UPDATE_DOWNLOAD_COUNTS": "0"}  # `datasets` would report each load to a server.
RESNET = "timm/resnet18.a1_in1k"
GPT = "distilbert/distilgpt2"

pytestmark = [pytest.mark.long, pytest.mark.timeout(DEADLINE + 300)]


class Example(NamedTuple):
    file: str
    data: str  # The name of a fixture.
    quick_flags: str
    training_flags: str
    libraries: tuple[str, ...] = ()
    pretrained: str | None = None


def language_model(more_flags):
    return Example(
        "causal_lm.py",
        "text",
        f"--tiny --max-length 16 --samples 32 --batch-size 4{more_flags}",
        f"--max-length 16 --samples 32 --epochs 2{more_flags}",
        ("datasets", "peft", "transformers"),
        GPT,
    )


EXAMPLES = {
    "dcgan": Example(
        "dcgan.py",
        "mnist",
        "--width 4 --samples 64 --batch-size 8 --ema 0.9",
        "--width 16 --epochs 2 --ema 0.98",
    ),
    "timm": Example(
        "timm_finetune.py",
        "cifar",
        "--size 32 --samples 32 --batch-size 8",
        "--size 64 --samples 1600 --epochs 2",
        ("timm",),
        RESNET,
    ),
    "gpt": language_model(""),
    "lora": language_model(" --lora"),
    "monai": Example(
        "monai_unet.py",
        "hippocampus",
        "--spacing 4 --width 4 --samples 15",
        "--spacing 2 --epochs 20",
        ("monai",),
    ),
}


@pytest.fixture(scope="module")
def mnist(shared, tmp_path_factory):
    root = tmp_path_factory.mktemp("mnist")
    (root / "MNIST/raw").mkdir(parents=True)
    for file in shared("data/mnist/MNIST/raw").glob("*.gz"):
        (root / "MNIST/raw" / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    return root


@pytest.fixture(scope="module")
def cifar(shared):
    return shared("data/cifar10-folders/cifar10.tar.gz") / "cifar10"


@pytest.fixture(scope="module")
def hippocampus(shared):
    return shared("data/mri-hippocampus/hippocampus.tar.gz") / "Task04_Hippocampus"


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """The paragraphs of Python's language reference, which comes with the interpreter."""
    paragraphs = [" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")]
    lines = list(dict.fromkeys(paragraphs))
    folder = tmp_path_factory.mktemp("text")
    (folder / "val.txt").write_text("\n".join(lines[:200]))
    (folder / "train.txt").write_text("\n".join(lines[200:]))
    return folder


def skip_unless_available(example):
    for library in example.libraries:
        if importlib.util.find_spec(library) is None:
            pytest.skip(f"needs {library}: pip install -e '.[examples]'")
    if example.pretrained:
        from huggingface_hub import hf_hub_download

        try:
            hf_hub_download(example.pretrained, "config.json")
        except OSError as error:
            pytest.skip(f"needs {example.pretrained} from the Hugging Face Hub: {error}")


@pytest.fixture(scope="module")
def file_and_data(request):
    def words(example):
        skip_unless_available(example)
        return [f"examples/{example.file}", "--data", request.getfixturevalue(example.data)]

    return words


@pytest.fixture(scope="module")
def trained(file_and_data, tmp_path_factory):
    @functools.cache
    def train(name):
        flags = ["--model", *file_and_data(EXAMPLES[name]), *EXAMPLES[name].training_flags.split()]
        out = tmp_path_factory.mktemp(f"run-{name}")
        start_training(out, *flags, processes=2, env=ENVIRONMENT).wait(seconds=DEADLINE)
        assert (summary(out)["processes"], summary(out)["status"]) == (2, "done")
        assert [finding for finding in summary(out)["findings"] if finding["id"] != "slow-data"] == []
        return anyrank.load(out)

    return train


def program(name):
    return runpy.run_path(str(ROOT / "examples" / EXAMPLES[name].file))


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_manual_shows_the_flags_that_are_tested(name):
    page = (ROOT / "docs/guides/examples.md").read_text()
    assert EXAMPLES[name].quick_flags.removesuffix(" --lora") in page
    assert f"{EXAMPLES[name].training_flags} --processes 2" in page


@pytest.mark.parametrize("name", EXAMPLES)
def test_passes_check(name, file_and_data):
    words = [*file_and_data(EXAMPLES[name]), *EXAMPLES[name].quick_flags.split()]
    output = command(*ANYRANK, "check", *words, env=ENVIRONMENT).wait(seconds=DEADLINE).output
    if name == "dcgan":  # `check` points out each `torch.randn` that anyrank draws from the samples' keys.
        assert "warning: randomness" in output
        assert "0 error(s), 1 warning(s)." in output
    else:
        assert "No faults found." in output


@pytest.mark.parametrize("name", EXAMPLES)
def test_passes_verify(name, file_and_data):
    words = [*file_and_data(EXAMPLES[name]), *EXAMPLES[name].quick_flags.split()]
    output = command(*ANYRANK, "verify", *words, env=ENVIRONMENT).wait(seconds=DEADLINE).output
    print(output)
    assert re.findall(r"(\d processes|a stop).* same ", output) == ["2 processes", "3 processes", "a stop"]
    assert "warning:" not in output


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", EXAMPLES)
def test_has_one_hash_with_shards(name, precision, file_and_data, tmp_path):
    flags = ["--model", *file_and_data(EXAMPLES[name]), *EXAMPLES[name].quick_flags.split()]
    assert_one_hash_after_200_steps(tmp_path, [*flags, "--precision", precision], ENVIRONMENT)


def test_the_averaged_generator_draws_all_kinds_of_digits(trained, mnist):
    run = trained("dcgan")
    digits = MNIST(mnist, train=False)

    @torch.no_grad()
    def nearest_real_digits(model):
        noise = torch.randn(1000, 100, 1, 1, generator=torch.Generator().manual_seed(0))
        fakes = model.generator(noise) / 2 + 0.5
        distances, indices = torch.cdist(fakes.flatten(1), digits.data.flatten(1) / 255).min(1)
        return distances.mean().item(), digits.targets[indices].bincount(minlength=10)

    model = program("dcgan")["DCGAN"](width=16).eval()
    distance_before, _ = nearest_real_digits(model)
    model.load_state_dict(weights(run.folder, "ema"))
    distance, counts = nearest_real_digits(model)
    print(f"The distance fell from {distance_before:.2f} to {distance:.2f}, and the digits are {counts.tolist()}.")
    assert distance < 0.6 * distance_before
    assert counts.min() >= 10
    assert largest_gap(weights(run.folder, "ema"), run.weights) > 0
    assert "Generated digits" in (run.folder / "report.html").read_text()


def test_timm_loads_the_fine_tuned_resnet_and_scores_it_alike(trained, cifar):
    run = trained("timm")
    import timm

    model = timm.create_model("resnet18", num_classes=10, checkpoint_path=run.folder / "best.safetensors").eval()
    config = timm.data.resolve_model_data_config(model, {"img_size": 64})
    test_set = ImageFolder(cifar / "test", timm.data.create_transform(**config))
    images, labels = torch.utils.data.default_collate(list(test_set))
    with torch.no_grad():
        accuracy = (model(images).argmax(1) == labels).float().mean().item()
    print(f"The accuracy is {accuracy:.3f}.")
    assert accuracy > 0.4  # Chance is 0.1.
    assert accuracy == pytest.approx(best_score(run, "accuracy"), abs=1.5 / len(labels))


def test_the_sampler_draws_a_rare_class_as_often_as_a_common_one():
    pytest.importorskip("timm")
    labels = [0] * 95 + [1] * 5
    torch.manual_seed(0)
    drawn = [labels[index] for index in program("timm")["balanced_sampler"](labels, 4000)]
    assert sum(drawn) == pytest.approx(2000, abs=150)


def best_score(run, name):
    return max(row[f"val/{name}"] for row in run.history if f"val/{name}" in row)


@torch.no_grad()
def perplexity(model, text):
    """This scores one line at a time, so it needs no padding."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(GPT)
    lines = [line for line in (text / "val.txt").read_text().split("\n") if line][:32]
    total = 0.0
    count = 0
    for line in lines:
        tokens = tokenizer(line, truncation=True, max_length=16, return_tensors="pt").input_ids
        logits = model.eval()(tokens).logits
        total += torch.nn.functional.cross_entropy(logits[0, :-1], tokens[0, 1:], reduction="sum").item()
        count += tokens.shape[1] - 1
    return math.exp(total / count)


@pytest.fixture(scope="module")
def pretrained_perplexity(text):
    skip_unless_available(EXAMPLES["gpt"])
    from transformers import AutoModelForCausalLM

    return perplexity(AutoModelForCausalLM.from_pretrained(GPT), text)


@pytest.mark.parametrize("name", ["gpt", "lora"])
def test_transformers_loads_the_language_model_and_scores_it_alike(
    name, trained, text, pretrained_perplexity, tmp_path, monkeypatch
):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM

    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False, raising=False)
    run = trained(name)
    run.model.save_pretrained(tmp_path)
    loader = AutoPeftModelForCausalLM if name == "lora" else AutoModelForCausalLM
    score = perplexity(loader.from_pretrained(tmp_path), text)
    print(f"The perplexity fell from {pretrained_perplexity:.1f} to {score:.1f}.")
    assert score < 0.85 * pretrained_perplexity
    assert score == pytest.approx(run.history[-1]["val/perplexity"], rel=1e-4)


def test_with_lora_the_checkpoints_hold_only_the_adapter(trained):
    run = trained("lora")
    file = max((run.folder / "checkpoints").iterdir())
    checkpoint = read_checkpoint(file)
    for saved in (run.weights, run.best_weights, checkpoint["model"], checkpoint["best"]):
        assert len(saved) == 12  # Each of six blocks has two matrices.
        assert all(".lora_" in name for name in saved)
    assert file.stat().st_size < 5e6


def test_monai_loads_the_unet_and_scores_it_alike(trained, hippocampus):
    run = trained("monai")
    from monai.metrics import DiceMetric
    from monai.networks import one_hot
    from monai.networks.nets import UNet

    model = UNet(3, in_channels=1, out_channels=3, channels=(16, 32, 64), strides=(2, 2), num_res_units=2).eval()
    model.load_state_dict(weights(run.folder, "best"))
    metric = DiceMetric(include_background=False)
    for batch in program("monai")["recipe"](hippocampus, spacing=2).val:
        with torch.no_grad():
            predicted = model(batch["image"]).argmax(1, keepdim=True)
        metric(one_hot(predicted, 3), one_hot(batch["label"], 3))
    dice = metric.aggregate().item()
    print(f"The Dice score is {dice:.3f}.")
    assert dice > 0.6
    assert dice == pytest.approx(best_score(run, "dice"), abs=1e-3)
    assert "Predictions" in (run.folder / "report.html").read_text()
