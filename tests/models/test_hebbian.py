import pytest
import torch
from jobs import rows, summary, train, weights
from safetensors.torch import load_file
from toys import small

from anyrank.models import HebbianNet, KrotovRule, ModelError

SETTINGS = [(2, 2, 0.4), (3, 7, 0.4), (5, 2, 0.1)]


@pytest.mark.parametrize(("p", "k", "delta"), SETTINGS)
def test_update_equals_the_reference(p, k, delta, shared):
    reference, rule = load_file(shared("reference/krotov.safetensors")), KrotovRule(p, k, delta)
    change, _ = rule.statistics(reference["weights"], reference["inputs"])
    torch.testing.assert_close(
        rule.direction(change, None, 1).to_dense(), reference[f"update_p{p}_k{k}_delta{delta}"], atol=1e-6, rtol=0
    )


@pytest.mark.parametrize(("p", "k", "delta"), SETTINGS)
def test_sparse_update_equals_the_dense_formula(p, k, delta):
    torch.manual_seed(0)
    weight, inputs = torch.randn(41, 20).double(), torch.rand(30, 20).double()
    currents = inputs @ (weight.sign() * weight.abs() ** (p - 1)).T
    places = currents.argsort(descending=True).argsort()
    g = (places == 0).double() - delta * (places == k - 1).double()
    expected = g.T @ inputs - (g * currents).sum(0)[:, None] * weight
    rule = KrotovRule(p, k, delta)
    change, distances = rule.statistics(weight, inputs)
    torch.testing.assert_close(change.to_dense(), expected)
    torch.testing.assert_close(rule._dense_change(weight, inputs, currents), (expected, distances))  # as on a GPU


@pytest.mark.parametrize("p", [2, 3])
def test_rows_converge_to_unit_norm_and_towards_their_samples(p):
    torch.manual_seed(0)
    rule, inputs = KrotovRule(p, 2, 0.0), torch.eye(4).repeat_interleave(3, 1)
    weight = 2 * inputs + 0.3 * torch.randn(4, 12)
    assert rule.converged(weight) == 0
    for step in range(400):
        change, distances = rule.statistics(weight, inputs)
        weight += 0.04 * (1 - step / 400) * rule.direction(change, weight, 4)
    assert rule.converged(weight) == 1
    assert distances.abs().max() < 1e-3


def test_blank_images_change_nothing():
    change, distances = KrotovRule().statistics(torch.randn(3, 4), torch.zeros(2, 4))
    assert not KrotovRule().direction(change, None, 2).to_dense().any()
    assert distances.isfinite().all()
    assert HebbianNet(4, 3, 2)(torch.zeros(2, 4)).isfinite().all()


def test_k_beyond_the_units_is_named():
    with pytest.raises(ModelError, match="number of units, 3, not 7"):
        KrotovRule(k=7).statistics(torch.randn(3, 4), torch.rand(2, 4))


def test_each_phase_trains_only_its_own_layer(tmp_path):
    states = []
    for steps in (1, 9, 99):
        train(tmp_path / str(steps), *small("hebbian"), "--max-steps", steps)
        states.append(weights(tmp_path / str(steps)))
    for name, changed in (("weight", [True, False]), ("readout.weight", [False, True])):
        assert [not torch.equal(states[i][name], states[i + 1][name]) for i in (0, 1)] == changed
    history = rows(tmp_path / "99")
    assert [row["phase"] for row in history] == ["hebbian"] * 9 + ["readout"] * 12
    assert [row["lr"] for row in history[:9:3]] == pytest.approx([0.04, 0.04 * 2 / 3, 0.04 / 3])
    assert summary(tmp_path / "99")["test"].keys() == {"loss", "accuracy", "converged", "probe_accuracy"}
