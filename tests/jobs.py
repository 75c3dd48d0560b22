"""Real processes for tests, each with a deadline.

`spawn` forks its ranks from a server that has already imported torch, which makes a launch take a second
instead of ten. `command` runs a launcher as a user would, and forks anyrank's own command unless a
file of tests sets FRESH_INTERPRETERS.
"""

import functools
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

import psutil
import torch
from forked_ranks import FORKSERVER, is_forking, run_anyrank
from safetensors.torch import load_file

from anyrank import cli
from anyrank.checks.hooks import guards
from anyrank.checks.scripts import RUNTIME
from anyrank.launch.launchers import is_alive
from anyrank.scripts.sandbox.sandbox import PRELOADED_MODULES

ROOT = Path(__file__).parent.parent
ACCELERATE = [sys.executable, "-m", "accelerate.commands.launch"]
ANYRANK = [sys.executable, "-m", "anyrank"]
DEADLINE = 180
CPU_ONLY = {"CUDA_VISIBLE_DEVICES": ""}

# The guards' first seconds would add up over hundreds of tiny jobs. They still check each job's first and last step.
guards.BUDGET_SECONDS_PER_DOUBLING = 0

# `anyrank check` starts a script's processes from the same server.
PRELOADED_MODULES += [
    RUNTIME,
    *("torch._dynamo", "torch.distributed.tensor", "torchvision", "wandb", "numba", "pytest"),
    *("anyrank.job", "anyrank.data", "anyrank.models"),
    "datasets",
]
FORKSERVER.set_forkserver_preload(PRELOADED_MODULES)


class Job:
    started: ClassVar = []

    def __init__(self, pids, poll, log):
        self.processes = [psutil.Process(pid) for pid in pids]
        self.poll = poll  # It returns each process's exit status, or None while it runs.
        self._log = log
        self._seen = set(self.processes)
        Job.started.append(self)

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    def family(self):
        """Every living process that the job has been seen to start."""
        for process in self.processes:
            with suppress(psutil.NoSuchProcess):
                self._seen.update(process.children(recursive=True))
        return [process for process in self._seen if is_alive(process)]

    def until(self, condition, seconds=DEADLINE):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, f"still waiting after {seconds} s:\n{self.output}"
            time.sleep(0.02)
        self.family()
        return self

    def until_step(self, out, step):
        def reached():
            assert None in self.poll(), f"ended before step {step}:\n{self.output}"
            return any(row["step"] >= step for row in rows(out))

        return self.until(reached)

    def wait(self, status=0, seconds=DEADLINE):
        """Wait for every process to end by itself, with `status`: one for all, or a list."""
        self.until(lambda: None not in self.poll(), seconds)
        expected = status if isinstance(status, list) else [status] * len(self.processes)
        assert self.poll() == expected, self.output
        return self

    def send(self, number, processes=None):
        for process in self.family() if processes is None else processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        return self

    def kill(self):
        self.send(signal.SIGKILL).until(lambda: not self.family())
        self.poll()


def spawn(function, *arguments, processes=1, env=CPU_ONLY, cwd=None):
    """Run `function(*arguments)` on each of `processes` ranks."""
    log = tempfile.NamedTemporaryFile()  # noqa: SIM115
    ranks = []
    for own in variables_of_each_rank(processes, env):
        settings = os.environ | own, cwd or ROOT, log.name
        ranks.append(_context_for(env).Process(target=_run_rank, args=(*settings, function, arguments)))
        ranks[-1].start()
    return Job([rank.pid for rank in ranks], lambda: [rank.exitcode for rank in ranks], log)


def variables_of_each_rank(processes, env):
    if processes == 1:
        return [env]
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    meeting |= {"WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(processes)}
    ranks = [meeting | {"RANK": rank, "LOCAL_RANK": rank} | env for rank in map(str, range(processes))]
    if plays_machines(env):  # NCCL refuses two ranks on one GPU, unless it takes them for two machines.
        return [own | {"NCCL_HOSTID": f"machine-{own['RANK']}"} for own in ranks]
    return ranks


def plays_machines(env):
    return env.get("LOCAL_WORLD_SIZE") == "1"


def _context_for(env):
    visible_gpus = env.get("CUDA_VISIBLE_DEVICES")
    if visible_gpus and not _forked_processes_can_use(visible_gpus):
        return multiprocessing.get_context("spawn")
    return FORKSERVER


@functools.cache
def _forked_processes_can_use(visible_gpus):
    """They cannot if some library has asked CUDA for its devices while the server imported it."""
    probe = FORKSERVER.Process(target=_use_gpu, args=[visible_gpus])
    probe.start()
    probe.join(DEADLINE)
    return probe.exitcode == 0


def _use_gpu(visible_gpus):
    os.environ["CUDA_VISIBLE_DEVICES"] = visible_gpus
    torch.zeros(1, device="cuda")


def start_training(out, *flags, processes=1, hook=None, **settings):
    """`anyrank train`, after `hook()` on each rank. Later flags override the first."""
    words = ["train", "--threads", 1, "--wandb", "disabled", *(["--out", out] if out else []), *flags]
    return spawn(_train, hook, [str(word) for word in words], processes=processes, **settings)


def train(out, *flags, processes=1, **settings):
    job = start_training(out, *flags, processes=processes, **settings).wait()
    assert summary(out)["processes"] == processes
    return job


def command(*words, env=CPU_ONLY, cwd=ROOT):
    program = list(words[: len(ANYRANK)])
    arguments = [str(word) for word in words[len(ANYRANK) :]]
    if program == ANYRANK and is_forking() and arguments[:1] != ["check"]:  # `check` has a server of its own.
        return spawn(run_anyrank, arguments, env=env, cwd=cwd)
    log = tempfile.NamedTemporaryFile()  # noqa: SIM115
    with Path(log.name).open("ab") as stream:
        process = subprocess.Popen(
            [str(word) for word in words],
            stdin=subprocess.DEVNULL,
            stdout=stream,
            stderr=stream,
            env=os.environ | env,
            cwd=cwd,
        )
    return Job([process.pid], lambda: [process.poll()], log)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def summary(out):
    return json.loads((out / "summary.json").read_text())


def rows(out):
    file = out / "metrics.jsonl"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def wandb_rows(run, keys):
    reader = Path(sys.executable).with_name("wandb")
    return json.loads(command(reader, "leet", "history", run, "--keys", keys).wait().output)["rows"]


def weights(out, name="model"):
    return load_file(out / f"{name}.safetensors")


def largest_gap(first, second):
    assert first.keys() == second.keys()
    gaps = [(first[name].to(torch.complex128) - second[name].to(torch.complex128)).abs().max().item() for name in first]
    assert all(gap >= 0 for gap in gaps), "a weight is NaN"
    return max(gaps)


def _run_rank(environment, cwd, log, function, arguments):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    function(*arguments)


def _train(hook, words):
    if hook:
        hook()
    cli.main(words)
