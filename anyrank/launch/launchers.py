"""Making sense of what a launcher has started: `accelerate launch`, torchrun, mpirun or srun. This needs no torch."""

import os
import platform
import signal
import sys
import threading
import time
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

from anyrank.trainers.distributed.ranks import int_from_env, launched_world_size, local_rank
from anyrank.trainers.errors import UsageError


def under_launcher() -> bool:
    """Whether Accelerate, torchrun or `start_processes` started this process."""
    variables = ("ACCELERATE_DYNAMO_MODE", "TORCHELASTIC_RUN_ID", "ANYRANK_LAUNCHER")
    return any(variable in os.environ for variable in variables)


def is_launched_rank() -> bool:
    """Whether a launcher has already decided the number of processes, and this is one of them."""
    return "WORLD_SIZE" in os.environ or launched_world_size() > 1


def exit_with_launcher() -> None:
    """Make this process exit when its launcher does. After `kill -9`, the launcher cannot see to that itself."""

    def wait_for_launcher(pid: int) -> None:
        with suppress(psutil.NoSuchProcess):
            launcher = psutil.Process(pid)
            while is_alive(launcher):
                time.sleep(0.25)
        if "ANYRANK_LAUNCHER" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ:
            os._exit(1)
        # With one process, `accelerate launch` also dies of the SIGHUP of a dropped connection. So save first.
        os.kill(os.getpid(), signal.SIGTERM)

    launcher_pid = int_from_env("ANYRANK_LAUNCHER", default=os.getppid())
    if under_launcher() and launcher_pid:
        threading.Thread(target=wait_for_launcher, args=[launcher_pid], daemon=True).start()


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def exit_with_error(message: str, status: int) -> NoReturn:
    """Exit on an error that all ranks find before they have joined. One rank on each machine prints it."""
    if local_rank() == 0:
        print(f"anyrank: {message}", file=sys.stderr)
    else:
        time.sleep(3)  # A launcher ends all ranks when one exits, perhaps before the first has printed.
    sys.exit(status)


def refuse_on_windows(what: str) -> None:
    if platform.system() == "Windows":
        raise UsageError(f"{what} needs Linux or macOS. On Windows, run it in WSL. Training in one process works.")


def processes_to_start(requested: int | None) -> int:
    """Return how many processes this one should start in its place, or 1 if it should train itself."""
    if is_launched_rank():
        if requested not in (None, launched_world_size()):
            raise UsageError(
                f"--processes {requested} contradicts the launcher, which started {launched_world_size()}. "
                "Leave --processes out."
            )
        if launched_world_size() > 1 and "RANK" in os.environ:
            os.environ.setdefault("LOCAL_RANK", "0")  # Without it, Accelerate on a GPU ignores the other ranks.
        return 1

    if "MASTER_ADDR" in os.environ and "ACCELERATE_USE_CPU" in os.environ and under_launcher():
        # Without --multi_gpu, `accelerate launch` starts one process, however many it was asked for.
        return requested or _processes_asked_of_accelerate()

    tasks = int_from_env("SLURM_STEP_NUM_TASKS", default=1)
    if tasks > 1 and requested is None:
        raise UsageError(
            f"srun started {tasks} tasks that know nothing of each other, so they would train unsynced "
            "copies. Start one task on each node, running `accelerate launch --multi_gpu --num_machines N`. "
            "If they are meant to be separate runs, pass --processes 1."
        )
    return requested or 1


def _processes_asked_of_accelerate() -> int:
    """Return the number of processes that this one's parent, `accelerate launch`, was told to start."""
    from accelerate.commands.config import default_config_file, load_config_from_file

    flags = _flags_of_accelerate_launch()
    if flags is None:
        raise UsageError("This launch started only one process. Use `anyrank train --processes N` instead.")

    config = None
    if flags.config_file or (not flags.cpu and Path(default_config_file).is_file()):
        config = load_config_from_file(flags.config_file)
    if (flags.num_machines or getattr(config, "num_machines", 1)) > 1:
        raise UsageError(
            "Without --multi_gpu, `accelerate launch` starts unsynced copies on each machine. Use "
            "`accelerate launch --multi_gpu --num_machines N ...` in place of --cpu, or "
            "`distributed_type: MULTI_GPU` with `use_cpu: false`. Both work on machines without GPUs."
        )
    return flags.num_processes or getattr(config, "num_processes", 1)


def require_same_accumulation(accumulation_steps: int) -> None:
    """`accelerate launch --gradient_accumulation_steps` is meant for DeepSpeed, and does not reach a script."""
    if not under_launcher() or not any(word.startswith("--gradient") for word in _parent_command()):
        return
    asked = getattr(_flags_of_accelerate_launch(), "gradient_accumulation_steps", None)
    if asked not in (None, 1, accumulation_steps):
        raise UsageError(
            f"Accelerate's own --gradient_accumulation_steps {asked} would be ignored. Give --accumulate {asked} after "
            "the script's name instead. It splits --batch-size, which is the global batch, and does not multiply it."
        )


def _flags_of_accelerate_launch() -> Namespace | None:
    """Return the flags of this process's parent, if that is `accelerate launch`."""
    from accelerate.commands.launch import launch_command_parser

    words = _parent_command()
    positions = [index for index, word in enumerate(words) if word.removesuffix(".py").endswith("launch")]
    if not positions:
        return None
    flags, _ = launch_command_parser().parse_known_args(words[positions[0] + 1 :])
    return flags


def _parent_command() -> list[str]:
    try:
        return psutil.Process(os.getppid()).cmdline()
    except psutil.Error:
        return []
