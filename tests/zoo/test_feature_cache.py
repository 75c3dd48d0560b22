"""A readout on frozen features computes them once, and learns what it would have learned without that."""

import shutil
from collections import Counter

import pytest
import torch
from jobs import largest_gap
from torch import nn
from toys import SMALL_DATA

import anyrank
from anyrank.data.files.cache import cache_root
from anyrank.zoo import feature_cache, hebbian
from anyrank.zoo.feature_cache import FeatureCache

NET = {"model": "hebbian", "layers": ["conv,3,pool=max", "linear,5"], "twin": True, "dropout": 0.5}
RUN = {"batch_size": 4, "epochs": 4, "hebbian_epochs": 1, "precision": "fp64", "wandb": "disabled"}


def counting_cache():
    cache_root().mkdir(parents=True, exist_ok=True)
    sizes = []

    def compute(network, images):
        sizes.append(len(images))
        return network(images).detach()

    return FeatureCache(compute), sizes


def test_only_new_images_are_computed_whatever_their_batch():
    (cache, sizes), network, images = counting_cache(), nn.Linear(3, 2), torch.rand(6, 3)
    for rows in ([0, 1, 1], [2, 1, 0, 3], [3, 0], [5]):
        torch.testing.assert_close(cache(network, images[rows]), network(images[rows]))
    assert sum(sizes) == 5


def test_other_weights_give_other_features_and_the_same_ones_do_not():
    (cache, sizes), network, images = counting_cache(), nn.Linear(3, 2), torch.rand(4, 3)
    cache(network, images)
    network.load_state_dict({name: value.clone() for name, value in network.state_dict().items()})
    cache(network, images)
    assert sum(sizes) == 4
    network.load_state_dict(nn.Linear(3, 2).state_dict())
    torch.testing.assert_close(cache(network, images), network(images))


def test_a_full_disk_costs_only_time(monkeypatch):
    (cache, sizes), network, images = counting_cache(), nn.Linear(3, 2), torch.rand(4, 3)
    usage = shutil.disk_usage(cache_root())._replace(free=40)
    monkeypatch.setattr(feature_cache.shutil, "disk_usage", lambda path: usage)
    for rows in (slice(2), slice(4), slice(4)):
        torch.testing.assert_close(cache(network, images[rows]), network(images[rows]))
    assert sum(sizes) == 2 + 2 + 2


@pytest.mark.parametrize(
    ("options", "times"), [({}, 1), ({"transforms": ["rotate"]}, 4), ({"ema": 0.5}, 1), ({"hebbian_epochs": 0}, 1)]
)
def test_a_run_computes_each_training_images_features_once_unless_they_are_random(
    options, times, monkeypatch, tmp_path
):
    counts = Counter()
    compute = hebbian._frozen_features

    def counted(blocks, images):
        counts[blocks.training] += len(images)
        return compute(blocks, images)

    monkeypatch.setattr(hebbian, "_frozen_features", counted)
    settings = {"data": SMALL_DATA["hebbian"], **NET, **RUN, **options}
    cached = anyrank.train(out=tmp_path / "cached", **settings)
    assert counts[True] == 2 * 10 * times  # The twin has features of its own.

    monkeypatch.setattr(FeatureCache, "__call__", lambda self, network, images: compute(network, images))
    plain = anyrank.train(out=tmp_path / "plain", **settings)
    assert largest_gap(cached.weights, plain.weights) < 1e-9
    assert cached.summary["test"] == pytest.approx(plain.summary["test"], abs=1e-9)
    assert (cached.weights["twin.blocks.1.norm.running_mean"] > 0).all()  # The random twin has statistics too.


def test_neither_a_resume_nor_the_twin_changes_a_bit_in_fp32(tmp_path):
    layers = ["conv,3,power=0.7", "linear,50,power=1.3"]
    settings = {"data": SMALL_DATA["hebbian"], **NET, **RUN, "layers": layers, "size": 9, "precision": "fp32"}
    alone = anyrank.train(out=tmp_path / "alone", **settings | {"twin": False}).weights
    anyrank.train(out=tmp_path / "paused", max_steps=7, **settings)
    resumed = anyrank.train(out=tmp_path / "paused", resume=True).weights
    assert largest_gap(alone, {name: resumed[name] for name in alone}) == 0
