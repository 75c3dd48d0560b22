"""The lower bounds in pyproject.toml are true. These tests download several gigabytes."""

import re
import subprocess
import sys
import tomllib

import compiled_recipes
import pytest
from jobs import ROOT, command, largest_gap, summary, train, weights
from toys import SMALL_ZOO, small

FRESH_INTERPRETERS = True

pytestmark = [pytest.mark.long, pytest.mark.timeout(3000)]

DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
OLDEST = dict(dependency.split(">=") for dependency in DEPENDENCIES)
VERSIONS = {"oldest": OLDEST, "torch-2.11": OLDEST | {"torch": "2.11", "torchvision": "0.26"}}


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Both sets of versions share one environment, one after the other."""
    venv = tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    return venv / "bin/python"


@pytest.mark.parametrize("versions", VERSIONS.values(), ids=VERSIONS)
def test_old_versions_train_each_model_to_the_same_weights(versions, python, tmp_path):
    pip = [python, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    index = subprocess.run([*pip, "download", "--retries=0", "--no-deps", "--dest", tmp_path, "tqdm"], check=False)
    if index.returncode:
        pytest.skip("needs a package index")
    pins = [f"{name}=={version}" for name, version in versions.items()]
    command(*pip, "install", "--no-compile", *pins).wait(seconds=2000)
    found = command(python, "-c", "import torch; print(torch.__version__)").wait().output
    assert found.startswith(versions["torch"])

    models = {model: small(model) for model in SMALL_ZOO}
    models["own"] = ["--model", f"{compiled_recipes.__file__}:transformer", "--batch-size", 11]
    for name, model_flags in models.items():
        flags = [*model_flags, "--precision", "fp64", "--threads", 1]
        old = tmp_path / name / "old"
        anyrank = [python, "-m", "anyrank", "train", "--out", old]
        first = command(*anyrank, *flags, "--max-steps", 4, "--profile").wait()
        compile_flag = ["--compile"] if name == "own" else []
        second = command(*anyrank, "--resume", "--max-steps", 11, "--processes", 2, *compile_flag).wait(seconds=550)
        assert (summary(old)["processes"], summary(old)["warnings"]) == (2, []), name
        assert not re.search(r"\wWarning", first.output + second.output), first.output + second.output

        train(tmp_path / name / "new", *flags, "--max-steps", 11)
        assert largest_gap(weights(old), weights(tmp_path / name / "new")) < 1e-9, name
