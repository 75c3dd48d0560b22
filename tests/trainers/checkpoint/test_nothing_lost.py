"""A resumed run is whole, or says what it has left out. Nothing that a run has saved is overwritten by accident."""

import json
import math
import shutil
from collections import deque

import awkward_recipes as recipes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load, save

import anyrank
from anyrank.trainers.state.encoding import decode, encode

EXACT = {"precision": "fp64", "epochs": 3, "batch_size": 8, "log_every": 1, "wandb": "disabled"}


@pytest.mark.parametrize("function", [*recipes.STATEFUL, recipes.seedable_transform])
def test_state_outside_of_the_state_dict_is_saved_through_two_stops(function, tmp_path):
    whole = anyrank.train(function, out=tmp_path / "whole", **EXACT)
    for max_steps in (6, 9, None):
        cut = anyrank.train(function, out=tmp_path / "cut", resume=True, max_steps=max_steps, **EXACT)
    assert cut.summary["warnings"] == []
    torch.testing.assert_close(cut.weights, whole.weights, rtol=0, atol=0, equal_nan=True)
    assert [row["lr"] for row in cut.history] == [row["lr"] for row in whole.history]
    torch.testing.assert_close(anyrank.load(tmp_path / "cut").model.state_dict(), whole.weights, equal_nan=True)


def test_a_phases_rate_does_not_stay_in_an_optimizer_that_another_phase_shares(tmp_path):
    run = anyrank.train(recipes.optimizer_shared_by_phases, out=tmp_path, **EXACT)
    assert {row["phase"]: row["lr"] for row in run.history} == {"a": 0.1, "b": 0.001, "c": 0.001}


def test_state_that_cannot_be_saved_is_named(tmp_path):
    (warning,) = anyrank.train(recipes.state_in_an_iterator, out=tmp_path, max_steps=2, **EXACT).summary["warnings"]
    assert "model.ramp (count) cannot be saved" in warning


@pytest.fixture(scope="module")
def paused(tmp_path_factory):
    return anyrank.train(plain, out=tmp_path_factory.mktemp("paused"), max_steps=3, checkpoint_every=2, **EXACT).folder


def plain():
    return recipes.make()


def remove_checkpoints(folder):
    shutil.rmtree(folder / "checkpoints")


def damage_checkpoints(folder):
    for file in folder.glob("checkpoints/*"):
        file.write_bytes(file.read_bytes()[:-9])


def damage_checkpoints_of_a_killed_job(folder):
    damage_checkpoints(folder)
    for name in ("summary.json", "model.safetensors", "best.safetensors"):
        (folder / name).unlink()


@pytest.mark.parametrize("harm", [remove_checkpoints, damage_checkpoints, damage_checkpoints_of_a_killed_job])
def test_resuming_without_an_intact_checkpoint_is_refused_and_changes_nothing(harm, paused, tmp_path):
    def contents():
        return {file: file.read_bytes() for file in folder.rglob("[!.]*") if file.is_file()}

    folder = shutil.copytree(paused, tmp_path / "run")
    harm(folder)
    before = contents()
    with pytest.raises(anyrank.UsageError, match=r"(?s)no checkpoint that is intact.*--init"):
        anyrank.train(plain, out=folder, resume=True)
    assert contents() == before


def test_a_misspelt_monitor_is_an_error_that_lists_the_scores_and_keeps_the_work(tmp_path):
    def recipe(monitor):
        return recipes.make(monitor=monitor, summarize=lambda model, means: {"rmse": means["loss"].sqrt()})

    with pytest.raises(anyrank.UsageError, match="monitors 'rsme', but its scores are loss, rmse"):
        anyrank.train(recipe("rsme"), out=tmp_path, **EXACT)
    assert anyrank.load(tmp_path).weights


def test_a_monitored_score_that_is_nan_gets_a_warning(tmp_path):
    recipe = recipes.make(metrics=lambda model, batch: {"recall": torch.tensor(math.nan)}, monitor="recall")
    (warning,) = anyrank.train(recipe, out=tmp_path, **EXACT).summary["warnings"]
    assert "'recall' is NaN" in warning


leaves = st.none() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3) | st.binary(max_size=3)
nested = st.recursive(
    leaves | st.sets(st.integers(), max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.lists(inner, max_size=2).map(lambda items: deque(items, 5))
        | st.dictionaries(leaves | st.tuples(leaves) | st.sampled_from(["tensor", "dict"]), inner, max_size=3)
    ),
)


def round_trip(value):
    tensors = {}
    text = json.dumps(encode(value, "", tensors))
    return decode(json.loads(text), load(save(tensors)))


@given(nested)
def test_nested_values_are_read_back_as_they_were(value):
    assert round_trip(value) == value


def test_arrays_and_complex_tensors_are_read_back_as_they_were():
    value = {1: torch.randn(2, dtype=torch.complex128), "1": torch.ones(3), "array": np.eye(2), "one": np.int16(1)}
    torch.testing.assert_close(round_trip(value), value, rtol=0, atol=0)
