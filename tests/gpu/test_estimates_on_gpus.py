"""`anyrank estimate-memory` against the peak of torch's allocator in the real job. With `-rP`, pytest shows each error.

On a real card, cuDNN's and cuBLAS's workspaces would add to that peak, so these tests are for the simulated ones.
"""

import shlex
from itertools import product

import pytest
from gpus import ONLY_SIMULATED, left_to_long_run, on_gpus
from jobs import summary
from measured_memory import estimate, measure_peak, recipe

pytestmark = [pytest.mark.gpu(2), ONLY_SIMULATED]

TOLERANCE = 0.1
ZOO = ("uvae", "snn", "hebbian", "barlow")

BATCH_SIZES = {
    "uvae": (4, 16, 48),
    "snn --time-steps 5": (4, 8, 16),
    "hebbian": (16, 64, 256),
    "barlow": (4, 16, 48),
    "resnet --samples {samples}": (8, 32, 96),
    "transformer --dropout 0.1 --samples {samples}": (8, 32, 96),
}
MATRIX = [
    f"{model.format(samples=2 * size)} --batch-size {size} --precision {precision}"
    for model, sizes in BATCH_SIZES.items()
    for size, precision in product(sizes, ("fp32", "bf16"))
]
OTHERS = [
    "resnet --samples 96 --batch-size 32 --processes 2",
    "transformer --samples 96 --batch-size 32 --precision bf16 --processes 2",
    "transformer --stream --samples 96 --batch-size 32",
    # The clock decides which steps a guard checks, but the last always is. With --drop-last, that has a full batch.
    "hebbian --batch-size 256 --hebbian-epochs 1 --epochs 1 --max-steps 100 --drop-last",
    "hebbian --batch-size 256 --processes 2",
    "uvae --batch-size 16 --processes 2",
    "barlow --batch-size 16 --precision bf16 --processes 2",
    "contrastive --samples 4096 --batch-size 2048 --processes 2",
    "contrastive --declared --samples 4096 --batch-size 2048 --accumulate 4",
    "experts --samples 2048 --batch-size 1024",
    "mlp --width 1024 --samples 256 --batch-size 128 --shards 4 --processes 2",
    "mlp --width 1024 --samples 256 --batch-size 128 --zero-redundancy --processes 2",
    "mlp --width 1024 --samples 256 --batch-size 128 --ema 0.9 --precision fp16",
    "mlp --width 1024 --samples 256 --batch-size 128 --frozen",
    "volumes --samples 32 --batch-size 16 --recompute",
    "volumes --samples 32 --batch-size 16 --offload-activations",
    "volumes --samples 32 --batch-size 16 --max-micro-batch 8",
    "volumes --samples 4 --batch-size 1",
    "lstm --batch-size 64",
    "timm_model --batch-size 32",
    "timm_model --batch-size 32 --precision bf16",
]
QUICK = {
    "uvae --batch-size 16 --precision fp32",
    "hebbian --batch-size 64 --precision bf16",
    "transformer --dropout 0.1 --samples 16 --batch-size 8 --precision bf16",
    "mlp --width 1024 --samples 256 --batch-size 128 --zero-redundancy --processes 2",
}


def flags_of(case):
    """A recipe runs to its end. The second epoch meets its longest sample again, once the optimizer has its state."""
    model, *flags = case.split()
    short_run = ["--model", model, "--max-steps", 3] if model in ZOO else [*recipe(model), "--epochs", 2]
    return [*short_run, "--workers", 0, *flags]


@pytest.mark.parametrize("case", [left_to_long_run(case, unless=case in QUICK) for case in MATRIX + OTHERS])
def test_the_estimate_is_near_the_peak_of_the_allocator(case, tmp_path):
    if case.startswith("timm_model"):
        pytest.importorskip("timm")
    flags = flags_of(case)
    report = estimate(*flags)
    peak = measure_peak(tmp_path / "run", *flags, processes=report["processes"])
    print(f"{report['peak_bytes'] / peak - 1:+.1%} of {peak / 2**20:.1f} MiB: {case}")
    assert report["peak_bytes"] == pytest.approx(peak, rel=TOLERANCE)


def test_a_machine_with_gpus_gives_the_same_answer():
    flags = [*recipe("mlp"), "--precision", "bf16", "--processes", 2]
    assert estimate(*flags, env=on_gpus(2)) == estimate(*flags)


@pytest.mark.parametrize(
    ("case", "mebibytes", "expected"),
    [
        left_to_long_run("mlp --samples 32768 --batch-size 16384", 150, "max_micro_batch", unless=True),
        left_to_long_run("volumes --batch-norm --samples 96 --batch-size 32", 390, "recompute"),
        left_to_long_run("volumes --batch-norm --samples 96 --batch-size 32", 150, "accumulate"),
        left_to_long_run("mlp --width 2048 --samples 64 --no-calibrate --processes 2", 270, "zero_redundancy"),
    ],
)
def test_the_advice_fits_without_a_retry(case, mebibytes, expected, tmp_path):
    """The simulated cards have no CUDA context, so the allocator is limited to what that would leave."""
    flags = flags_of(case)
    allowance = estimate(*flags)["allowance"]
    limit = mebibytes * 2**20
    report = estimate(*flags, "--memory", limit + sum(allowance.values()) - allowance["fragmentation"])
    assert report["peak_bytes"] > limit
    assert expected in report["ways"][0]["changes"]

    out = tmp_path / "run"
    peak = measure_peak(out, *shlex.split(report["command"])[2:], processes=report["processes"], limit=limit)
    assert report["ways"][0]["peak_bytes"] == pytest.approx(peak, rel=TOLERANCE)
    assert "out-of-memory" not in [finding["id"] for finding in summary(out)["findings"]]
