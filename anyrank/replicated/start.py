"""Starting the ranks. The command's own process becomes rank 0, so its terminal and exit status are the script's."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from subprocess import DEVNULL
from typing import NamedTuple

from anyrank.launch.launchers import is_launched_rank, processes_to_start, refuse_on_windows
from anyrank.launch.spawn import variables_for_ranks
from anyrank.trainers.distributed.ranks import local_rank, local_world_size
from anyrank.trainers.errors import UsageError

FOLLOWERS = "ANYRANK_FOLLOWERS"  # The processes that this rank has started. It is set once a rank is ready.


class Follower(NamedTuple):
    pid: int
    errors: int  # The descriptor of a file with its error output.


def own_followers() -> list[Follower]:
    return [Follower(*each) for each in json.loads(os.environ[FOLLOWERS])]


def choose_world_size(requested: int | None) -> int:
    """By default, there is one process for each GPU."""
    world_size = processes_to_start(requested)
    if is_launched_rank():
        return int(os.environ.get("WORLD_SIZE", 1))
    is_launchers_choice = "ACCELERATE_DYNAMO_MODE" in os.environ
    return world_size if requested or is_launchers_choice else max(1, len(visible_gpus()))


def visible_gpus() -> list[str]:
    """Return their names in CUDA_VISIBLE_DEVICES. This does not start CUDA."""
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    if names == "" or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes"):
        return []
    import torch

    count = torch.cuda.device_count()
    return names.split(",")[:count] if names else list(map(str, range(count)))


def become_a_rank(arguments: Sequence[str], world_size: int) -> None:
    """Start Python again with two settings that it reads only once, and start the other ranks if no launcher has.

    Each rank sees one GPU, so "cuda:0" is its own. And all ranks hash strings alike, so a set has one order.
    """
    if FOLLOWERS in os.environ:
        return
    refuse_on_windows("Running a script on several processes")
    command = [sys.executable, "-P", "-m", "anyrank", "run", *arguments]
    gpus = visible_gpus()
    here = local_world_size() if is_launched_rank() else world_size
    if 0 < len(gpus) < here:
        raise UsageError(
            f"{here} processes cannot share this machine's {len(gpus)} GPU(s). "
            "Start one for each GPU, or set ACCELERATE_USE_CPU=1 to run on CPU."
        )

    shared = dict(os.environ) | {FOLLOWERS: "[]", "PYTHONPATH": os.pathsep.join(sys.path)}
    if not shared.get("PYTHONHASHSEED", "").isdecimal():
        shared["PYTHONHASHSEED"] = "0"

    def on_gpu(number: int) -> dict[str, str]:
        return {"CUDA_VISIBLE_DEVICES": gpus[number] if gpus else ""}

    if is_launched_rank():
        os.execve(sys.executable, command, shared | on_gpu(local_rank()))

    shared |= variables_for_ranks(world_size)
    followers = []
    for rank in range(1, world_size):
        variables = shared | on_gpu(rank) | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        with tempfile.TemporaryFile() as errors:
            # In a session of its own, it gets no Ctrl-C from the terminal.
            process = subprocess.Popen(
                command, env=variables, stdin=DEVNULL, stdout=DEVNULL, stderr=errors, start_new_session=True
            )
            followers.append(Follower(process.pid, os.dup(errors.fileno())))
        os.set_inheritable(followers[-1].errors, True)
    del shared["ANYRANK_LAUNCHER"]
    own = {"RANK": "0", "LOCAL_RANK": "0", FOLLOWERS: json.dumps(followers)}
    os.execve(sys.executable, command, shared | on_gpu(0) | own)
