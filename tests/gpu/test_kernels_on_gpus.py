"""The Triton kernels and synchronized BatchNorm, beside their references."""

import sys

import pytest
import references
from gpus import SHARING_ONE_GPU, on_gpus, over_gloo
from jobs import ROOT, command, spawn

pytestmark = pytest.mark.gpu(1)


@pytest.mark.parametrize(
    "compare", [references.compare_the_scan_with_snntorch, references.compare_tritons_noise_with_torchs]
)
def test_a_triton_kernel_equals_its_reference(compare):
    assert "compared" in spawn(compare, "cuda", env=on_gpus(1)).wait().output


def test_the_triton_kernels_compile_for_an_a100_and_an_h100(tmp_path):
    env = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    job = command(sys.executable, ROOT / "tests/triton_compilation.py", env=env).wait()
    assert job.output.count("compiled for sm_80") == job.output.count("compiled for sm_90") == 7


def compare_batch_norm_over_gloo():
    over_gloo(references.compare_with_plain_batch_norm)()


def test_batch_norm_over_three_ranks_equals_plain_batch_norm():
    job = spawn(compare_batch_norm_over_gloo, processes=3, env=SHARING_ONE_GPU).wait()
    assert job.output.count("compared on 3") == 3
