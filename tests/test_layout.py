"""Rules of the layout that import-linter cannot state."""

import ast
import importlib.util
import sys

import pytest
from jobs import ROOT, command
from toys import small

# These use parts of torch that are not public, or that are slow to import. Each serves one feature.
LOADED_ON_DEMAND = [
    "anyrank.checks.pretend.devices",
    "anyrank.scripts.sandbox.sandbox",
    "anyrank.trainers.invariance.activation_checkpoint",
    "anyrank.trainers.invariance.randomness.compiling",
    "anyrank.trainers.invariance.randomness.interception",
    "anyrank.trainers.invariance.randomness.per_sample",
    "anyrank.trainers.invariance.randomness.traced_sites",
]


def imports_in(folder):
    for file in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield file.relative_to(ROOT), node


@pytest.mark.parametrize("folder", ["trainers", "models", "data"])
def test_no_relative_import_leaves_its_top_level_folder(folder):
    imports = list(imports_in(folder))
    assert imports
    assert [f"{file}:{node.lineno}" for file, node in imports if node.level >= len(file.parts)] == []


def test_training_does_not_use_unittest_mock():
    folders = ["trainers", "anyrank/custom", "anyrank/launch", "anyrank/zoo"]
    imports = [pair for folder in folders for pair in imports_in(folder)]
    assert [str(file) for file, node in imports if node.module == "unittest.mock"] == []


def test_the_zoo_trains_while_every_optional_feature_is_broken(tmp_path):
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({LOADED_ON_DEMAND})); import anyrank.cli; anyrank.cli.main()"
    )
    assert all(map(importlib.util.find_spec, LOADED_ON_DEMAND))
    flags = [*small("uvae"), "--epochs", 1, "--log-with", "none", "--out", tmp_path]
    assert "done     at step 3" in command(sys.executable, "-c", program, "train", *flags).wait().output
