from jobs import spawn
from references import compare_with_plain_batch_norm
from torch import nn

from anyrank.trainers.invariance.batchnorm import CrossRankBatchNorm


def test_equals_plain_batch_norm_on_the_whole_batch():
    assert spawn(compare_with_plain_batch_norm, processes=3).wait().output.count("compared on 3") == 3


def test_the_layers_are_left_as_they_were():
    layer = nn.BatchNorm1d(3)
    with CrossRankBatchNorm().installed(layer):
        assert "forward" in vars(layer)
    assert layer.forward.__func__ is nn.BatchNorm1d.forward
