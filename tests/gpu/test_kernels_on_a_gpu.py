"""The Triton kernels and SyncBatchNorm, beside their references."""

import sys

import pytest
from gpus import DEVICE, IS_REHEARSAL, SHARING_ONE_GPU, on_gpus, over_gloo
from jobs import ROOT, command, spawn
from references import compare_with_plain_batch_norm

pytestmark = pytest.mark.gpu(1)


@pytest.mark.parametrize("comparison", ["compare_the_scan_with_snntorch", "compare_tritons_noise_with_torchs"])
def test_a_triton_kernel_equals_its_reference(comparison):
    program = f"import references; references.{comparison}({DEVICE!r})"
    env = on_gpus(1) | {"TRITON_INTERPRET": str(int(IS_REHEARSAL)), "PYTHONPATH": str(ROOT / "tests")}
    assert "compared" in command(sys.executable, "-c", program, env=env).wait().output


def compare_over_gloo():
    over_gloo(compare_with_plain_batch_norm)()


def test_batch_norm_over_three_ranks_equals_plain_batch_norm():
    assert spawn(compare_over_gloo, processes=3, env=SHARING_ONE_GPU).wait().output.count("compared on 3") == 3
