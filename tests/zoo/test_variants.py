"""The zoo's other networks and losses pass `check`, are the same on any number of processes, and resume."""

import pytest
from jobs import largest_gap, rows, summary, train, weights
from toys import small
from variants import VARIANTS, variant_flags

from anyrank.arguments import parse_training
from anyrank.checks.recipes.checker import find_faults


@pytest.fixture(scope="module")
def flags_of(tmp_path_factory):
    return variant_flags(tmp_path_factory)


def variants_with_quick(*quick):
    return [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in VARIANTS]


@pytest.mark.parametrize("variant", variants_with_quick("mixture", "volumes"))
def test_paused_on_three_processes_and_resumed_on_one_it_is_the_same_run(variant, flags_of, tmp_path):
    flags = [*flags_of(variant), "--precision", "fp64"]
    train(tmp_path / "whole", *flags)
    train(tmp_path / "moved", *flags, "--max-steps", 7, processes=3)
    paused = weights(tmp_path / "moved")
    train(tmp_path / "moved", "--resume")

    assert summary(tmp_path / "moved")["status"] == "done"
    assert not summary(tmp_path / "moved")["warnings"]
    assert largest_gap(paused, weights(tmp_path / "whole")) > 1e-6
    assert largest_gap(weights(tmp_path / "moved"), weights(tmp_path / "whole")) < 1e-9
    for row, expected in zip(rows(tmp_path / "moved"), rows(tmp_path / "whole"), strict=True):
        scores = {name: value for name, value in expected.items() if name.startswith(("train/", "val/"))}
        assert {name: row[name] for name in scores} == pytest.approx(scores, abs=1e-9, rel=0)


@pytest.mark.long
@pytest.mark.parametrize("variant", VARIANTS)
def test_it_has_no_fault_on_a_pretend_gpu(variant, flags_of):
    assert find_faults(parse_training([str(flag) for flag in flags_of(variant)])) == []


@pytest.mark.slow
def test_the_twin_changes_nothing_for_the_learned_net_and_keeps_its_random_features(tmp_path):
    flags = [*small("hebbian"), "--precision", "fp64"]
    train(tmp_path / "alone", *flags)
    train(tmp_path / "start", *flags, "--hebbian-epochs", 0, "--epochs", 1)
    output = train(tmp_path / "both", *flags, "--twin").output
    both = weights(tmp_path / "both")
    assert largest_gap(weights(tmp_path / "alone"), {name: both[name] for name in weights(tmp_path / "alone")}) == 0
    assert both["twin.weight"].equal(weights(tmp_path / "start")["weight"])
    assert not both["twin.weight"].equal(both["weight"])
    assert not both["twin.readout.weight"].equal(weights(tmp_path / "start")["readout.weight"])
    assert [row["train/loss"] for row in rows(tmp_path / "both")] == [
        row["train/loss"] for row in rows(tmp_path / "alone")
    ]
    assert "twin_accuracy" in next(line for line in output.splitlines() if line.startswith("test"))
