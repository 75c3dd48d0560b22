"""The broken examples, run for real. Each must go wrong as `anyrank check` predicts, and its mended twin must not."""

import re
import runpy
import sys

import pytest
import torch
from gpus import left_to_long_run, on_gpus
from jobs import ROOT, command, free_port, spawn, start_training, summary
from scripts import marked

pytestmark = pytest.mark.gpu(1)

RECIPES = ROOT / "examples/faults"
SCRIPTS = ROOT / "examples/scripts"
TWO_GPUS = pytest.mark.gpu(2)
DEVICES_DIFFER = "on the same device|is on cpu|different from other tensors"
IN_A_WORKER = "re-initialize CUDA|initialization error|device type for generator|cannot pin"

# Each of these crashes, with the given flags, on so many GPUs.
CRASHING_RECIPES = [
    ("modules_in_a_list", 1, [], DEVICES_DIFFER),
    ("state_made_on_the_cpu", 1, [], DEVICES_DIFFER),
    ("tensors_in_attributes", 1, [], DEVICES_DIFFER),
    ("sigmoid_and_bce", 1, ["--precision", "bf16"], "unsafe to autocast"),
    ("collating_on_the_gpu", 1, ["--workers", 2], IN_A_WORKER),
    ("augmenting_in_the_dataset", 1, ["--workers", 2], IN_A_WORKER),
    ("default_device", 1, ["--workers", 2], f"{IN_A_WORKER}|to numpy"),
    ("cuda_as_the_default_type", 1, ["--workers", 2], f"{IN_A_WORKER}|to numpy"),
    ("loss_on_gpu_0", 2, [], DEVICES_DIFFER),
]
CRASHING_SCRIPTS = [
    ("hebbian_trainer", 1, None, IN_A_WORKER),
    ("mri_augmentation", 1, 1, IN_A_WORKER),
    ("small/pinning_a_gpu_batch", 1, None, "cannot pin"),
    ("small/collective_on_the_cpu", 1, 1, "No backend type associated with device type cpu|must be CUDA"),
    ("small/unused_parameters", 1, 1, "Expected to have finished reduction"),
    ("small/attribute_of_the_wrapper", 1, 1, "has no attribute 'out_features'"),
    ("spiking_net", 2, None, DEVICES_DIFFER),
    ("vae_prior", 2, 2, DEVICES_DIFFER),
    ("small/all_ranks_on_gpu_0", 2, 2, "Duplicate GPU"),
    ("small/bound_method", 2, None, DEVICES_DIFFER),
    ("small/cuda_before_a_fork", 2, None, IN_A_WORKER),
    ("small/fixed_batch_size", 2, None, "is invalid for input of size"),
    ("small/loss_from_each_gpu", 2, None, "only for scalar outputs"),
    ("small/output_cannot_be_gathered", 2, None, "not iterable"),
]


def cases(table, quick):
    return [
        left_to_long_run(*row, unless=row[0] in quick, id=row[0], marks=[TWO_GPUS] * (row[1] == 2)) for row in table
    ]


def assert_crashed(job, message):
    job.until(lambda: None not in job.poll())
    assert any(job.poll()), job.output
    assert re.search(message, job.output), job.output


@pytest.mark.parametrize(
    ("name", "gpus", "flags", "message"),
    cases(CRASHING_RECIPES, ["sigmoid_and_bce", "collating_on_the_gpu", "loss_on_gpu_0"]),
)
def test_a_recipe_crashes_and_its_twin_trains(name, gpus, flags, message, tmp_path):
    def start(function):
        model = f"{RECIPES / name}.py:{function}"
        words = ["--model", model, "--epochs", 1, "--batch-size", 4, *flags]
        return start_training(tmp_path / function, *words, processes=gpus, env=on_gpus(gpus))

    assert_crashed(start("broken"), message)
    start("mended").wait()
    assert summary(tmp_path / "mended")["warnings"] == []


def run_on_the_cpu_after_building_on_a_gpu(function):
    sys.path.insert(0, str(RECIPES))
    recipe = runpy.run_path(str(RECIPES / "prior_on_a_global_device.py"))[function]()
    recipe.loss(recipe.model.cuda().cpu(), recipe.train[:2], torch.arange(2))


def test_a_prior_stays_behind_when_its_model_moves():
    assert_crashed(spawn(run_on_the_cpu_after_building_on_a_gpu, "broken", env=on_gpus(1)), DEVICES_DIFFER)
    spawn(run_on_the_cpu_after_building_on_a_gpu, "mended", env=on_gpus(1)).wait()


@pytest.mark.parametrize(("name", "gpus", "ranks", "message"), cases(CRASHING_SCRIPTS, ["hebbian_trainer"]))
def test_a_script_crashes_and_a_small_one_runs_when_mended(name, gpus, ranks, message, tmp_path):
    script = SCRIPTS / f"{name}.py"
    assert any(is_error for *_, is_error in marked(script))

    def start(*args):
        torchrun = ["-m", "torch.distributed.run", "--nproc_per_node", ranks, "--master_port", free_port()]
        return command(sys.executable, *(torchrun if ranks else []), script, *args, env=on_gpus(gpus), cwd=tmp_path)

    assert_crashed(start(), message)
    if name.startswith("small/"):
        start("--mended").wait()
