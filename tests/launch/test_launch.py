"""Launchers as users run them, and the settings that they hand over."""

import os
import sys

import psutil
import pytest
from accelerate.commands.config import load_config_from_file
from accelerate.commands.config.config_args import ClusterConfig
from jobs import ACCELERATE, ANYRANK, CPU_ONLY, ROOT, command, free_port, start_training, summary, train
from toys import SMALL_ZOO, TOY, toy

from anyrank.launch.launchers import processes_to_start
from anyrank.launch.process_state import threads_per_process
from anyrank.trainers import UsageError

FRESH_INTERPRETERS = True

CONFIGS = ROOT / "accelerate_configs"
BRIEF = ["--model", "hebbian", "--max-steps", 2, "--wandb", "disabled"]
CORES = min(psutil.cpu_count(logical=False), len(os.sched_getaffinity(0)))


def launched(tmp_path, *launcher, flags=BRIEF):
    job = command(*launcher, *flags, "--out", tmp_path / "run").wait()
    assert job.output.count("\nreport ") == 1
    return summary(tmp_path / "run")


@pytest.mark.parametrize("model", SMALL_ZOO)
def test_without_data_a_model_trains_on_a_set_that_is_named_as_a_demo(model, tmp_path):
    assert "data     demo set" in train(tmp_path, "--model", model, "--max-steps", 1).output


def test_plain_accelerate_launch_trains_on_all_cores(tmp_path):
    result = launched(tmp_path, *ACCELERATE, "train.py")
    assert (result["steps"], result["processes"], result["threads"]) == (2, 1, CORES)


@pytest.mark.slow
def test_the_multi_cpu_file_of_accelerate_config_starts_every_process(tmp_path):
    answers = {"distributed_type": "MULTI_CPU", "use_cpu": True, "num_processes": 2, "mixed_precision": "bf16"}
    ClusterConfig(compute_environment="LOCAL_MACHINE", debug=False, **answers).to_yaml_file(tmp_path / "config.yaml")
    result = launched(tmp_path, *ACCELERATE, "--config_file", tmp_path / "config.yaml", "-m", "anyrank", "train")
    assert (result["processes"], result["threads"]) == (2, max(1, CORES // 2))
    assert "precision: bf16" in (tmp_path / "run/config.yaml").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "processes"),
    [
        ([*ACCELERATE, "--config_file", CONFIGS / "cpu.yaml", "train.py"], 1),
        ([*ACCELERATE, "--config_file", CONFIGS / "single_gpu.yaml", "train.py"], 1),
        ([*ACCELERATE, "--config_file", CONFIGS / "multi_cpu.yaml", "train.py"], 2),
        ([*ACCELERATE, "--config_file", CONFIGS / "multi_gpu.yaml", "--main_process_port", 0, "train.py"], 2),
        ([*ACCELERATE, "--cpu", "--num_processes", 3, "train.py"], 3),
        ([*ACCELERATE, "--multi_gpu", "--num_processes", 2, "--main_process_port", 0, "train.py"], 2),
        ([*ACCELERATE, "train.py", "--processes", 2], 2),
        ([sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node", 2, "train.py"], 2),
        ([*ANYRANK, "train", "--processes", 3], 3),
    ],
)
def test_every_launch_runs_the_processes_it_names(launcher, processes, tmp_path):
    assert launched(tmp_path, *launcher)["processes"] == processes


def test_shipped_configs_load():
    kinds = {file.stem: load_config_from_file(str(file)).distributed_type.value for file in CONFIGS.glob("*.yaml")}
    assert kinds == {"cpu": "NO", "single_gpu": "NO", "multi_cpu": "MULTI_CPU"} | dict.fromkeys(
        ["multi_gpu", "multi_node"], "MULTI_GPU"
    )


@pytest.mark.slow
def test_cpu_on_two_machines_is_told_the_right_command(tmp_path):
    machines = ["--num_machines", 2, "--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    job = command(*ACCELERATE, "--cpu", "--num_processes", 2, *machines, "train.py", *BRIEF, "--out", tmp_path).wait(1)
    assert "unsynced copies on each machine. Use `accelerate launch --multi_gpu" in job.output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("env", "flags", "message"),
    [
        ({"ACCELERATE_USE_FSDP": "true"}, [], "cannot honour FSDP"),
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, [], "cannot honour DeepSpeed"),
        ({"ACCELERATE_MIXED_PRECISION": "fp16"}, [], "fp16 needs a GPU"),
        ({"ACCELERATE_MIXED_PRECISION": "fp8"}, [], "cannot honour fp8"),
        ({}, ["--processes", 3], "contradicts the launcher, which started 2"),
        ({}, ["--data", "nowhere"], "There is no folder nowhere"),
        ({}, ["--model", "uvae", "--published", "--size", 20], "multiples of 64"),
    ],
)
def test_refusals_are_told_once_and_leave_nothing_behind(env, flags, message, tmp_path):
    job = start_training(tmp_path / "run", *BRIEF, *flags, processes=2, env=CPU_ONLY | env).wait(2)
    assert job.output.count(message) == 1
    assert "Traceback" not in job.output
    assert not (tmp_path / "run").exists()


def test_accelerates_own_accumulation_setting_does_not_shrink_the_gradient(tmp_path):
    for name, env in (("plain", {}), ("set", {"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "4"})):
        start_training(tmp_path / name, *TOY, "--optimizer", "sgd", hook=toy(), env=CPU_ONLY | env).wait()
    assert summary(tmp_path / "plain")["val"] == summary(tmp_path / "set")["val"]


@pytest.mark.parametrize("launcher_mark", ["NO_LAUNCHER", "ACCELERATE_DYNAMO_MODE"])
def test_srun_tasks_that_nothing_joins_are_refused(launcher_mark, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    monkeypatch.setenv(launcher_mark, "default")
    with pytest.raises(UsageError, match="4 tasks that know nothing of each other"):
        processes_to_start(None)
    assert processes_to_start(1) == 1


def test_a_users_thread_setting_stands_but_a_launchers_does_not(monkeypatch):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert threads_per_process() == 1
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "any")
    assert threads_per_process() == 3
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert threads_per_process() == 5
