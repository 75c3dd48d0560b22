"""The uVAE's demo with the default threads, on cores that other programs keep busy and on quiet ones."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack

import torch
from ours import anyrank_with
from timing import Row, Setup, compare_turns
from turns import take_turns

STEPS = 6


def on_busy_cores(setup: Setup) -> Iterator[Row]:
    """Two programs for each core loop without end."""
    contenders = {
        "anyrank": anyrank_with("--model", "uvae"),
        "one thread": anyrank_with("--model", "uvae", "--threads", 1),
    }
    with ExitStack() as stack:
        for _ in range(2 * len(os.sched_getaffinity(0))):
            program = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(program.kill)
        seconds = take_turns(contenders, STEPS, setup.rounds // 2)
    yield from compare_turns("`uvae`, busy cores", seconds)


def on_quiet_cores(setup: Setup) -> Iterator[Row]:
    contenders = {
        "anyrank": anyrank_with("--model", "uvae"),
        "a fixed `--threads`": anyrank_with("--model", "uvae", "--threads", torch.get_num_threads()),
    }
    yield from compare_turns("`uvae`, quiet cores", take_turns(contenders, STEPS, 2 * setup.rounds))
