"""No secret is stored, a tracker gets no name of a file, and an export has only the network."""

import pytest
from jobs import CPU_ONLY, spawn, summary

from anyrank import cli
from anyrank.trainers.privacy import hide_secrets, is_secret, names_a_file

GIVEN = "made-up-given-secret"
WRITTEN = "made-up-written-secret"
RECIPE = f"""
import sys
from pathlib import Path

import torch

import anyrank

DB_PASSWORD = "{WRITTEN}"


class Net(torch.nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs).relu()  # An unpublished idea.


def recipe(hub_token: str = "", pad_token: str = "[PAD]", scans: Path = Path("."), fail: bool = False):
    print("The token has", len(hub_token), "characters.", file=sys.stderr)

    def loss(model, batch, step):
        if fail and step == 1:
            raise ConnectionError("Cannot log in with " + hub_token)
        return model(batch).square()

    return anyrank.Recipe(
        model=Net(4, 1),
        train=torch.randn(8, 4),
        loss=loss,
        predict=lambda model, batch: model(batch),
        skipped={{"patient_0042.png": "it is empty"}},
    )
"""


def run_command(folder, *words, status=0, env=None):
    return spawn(cli.main, [str(word) for word in words], cwd=folder, env=CPU_ONLY | (env or {})).wait(status).output


def files_with(folder, text):
    return [file.name for file in folder.rglob("*") if file.is_file() and text.encode() in file.read_bytes()]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private_project")
    (folder / "net.py").write_text(RECIPE)
    flags = ["--hub-token", GIVEN, "--scans", "patient_0007", "--max-steps", 1, "--log-with", "wandb", "tensorboard"]
    run_command(folder, "train", "--model", "net.py", "--out", "run", "--wandb", "offline", *flags)
    run_command(folder, "export", "run")
    return folder


def test_no_file_of_a_run_holds_a_secret(project):
    assert files_with(project / "run", GIVEN) == files_with(project / "run", WRITTEN) == []
    assert "config.yaml" in files_with(project / "run", "[PAD]")


@pytest.mark.parametrize("place", ["wandb", "tensorboard"])
def test_a_tracker_gets_options_but_no_path_and_no_command_line(place, project):
    folder = project / "run" / place
    sent = b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file() and "log" not in file.suffix)
    assert b"[PAD]" in sent
    for private in ("patient_00", project.name, "net.py", "--max-steps"):
        assert private.encode() not in sent


def test_an_export_has_no_path_and_no_source(project):
    exported = (project / "run/model.onnx").read_bytes()
    assert b"Relu" in exported
    for private in (project.name, "net.py", "unpublished", "site-packages"):
        assert private.encode() not in exported


def test_a_secret_comes_from_the_flag_or_the_environment_again(project):
    assert "The token has 0 characters" in (output := run_command(project, "eval", "run"))
    assert "Say --hub-token, or set HUB_TOKEN" in output
    assert "The token has 3 characters" in run_command(project, "eval", "run", env={"HUB_TOKEN": "abc"})
    output = run_command(project, "train", "--resume", "--out", "run", "--hub-token", "rotated", "--max-steps", 2)
    assert "The token has 7 characters" in output
    assert files_with(project / "run", "rotated") == []


def test_a_failure_does_not_store_a_secret(project):
    flags = ["--hub-token", GIVEN, "--fail", "--no-rehearse", "--log-with", "none"]
    run_command(project, "train", "--model", "net.py", "--out", "failed", *flags, status=1)
    assert "Cannot log in with <secret>" in summary(project / "failed")["error"]


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("hf_token", "abc", True),
        ("OPENAI_API_KEY", "abc", True),
        ("dbPassword", "abc", True),
        ("source", "https://me:made-up@example.invalid/scans", True),
        ("source", "https://example.invalid/scans.zip?token=0123456789abcdef", True),
        ("login", "hf_" + "a1" * 17, True),
        ("hf_token", "", False),
        ("pad_token", "[PAD]", False),
        ("tokenizer", "gpt2", False),
        ("max_token", 5, False),
        ("label_key", "label", False),
        ("source", "https://example.invalid:8080/scans", False),
    ],
)
def test_which_options_are_secrets(name, value, expected):
    assert is_secret(name, value) == expected
    if expected and name in ("source", "login"):
        assert "<secret>" in hide_secrets(value)


def test_a_name_on_a_hub_is_no_path():
    assert not any(map(names_a_file, ["google/vit-base", "meta-llama/Llama-3.2-1B", "cifar10", "2/5", 0.5]))
    assert all(map(names_a_file, ["/scans", "~/scans", "labels.csv", "a/b/c", "s3://bucket", ["x", "C:\\scans"]]))
