"""The default number of threads follows the cores that other programs leave free."""

import os
import sys
from pathlib import Path

import pytest
from jobs import ANYRANK, CPU_ONLY, command, summary

from anyrank.launch.busy_cores import Load, choose_threads

FRESH_INTERPRETERS = True


@pytest.mark.parametrize(
    ("free_cores", "is_held_up", "threads", "expected"),
    [
        (7.7, True, 8, 8),  # A little work in the background.
        (4.2, True, 8, 4),
        (0.3, True, 8, 1),
        (0.0, False, 8, 8),  # The job was suspended.
        (5.9, False, 1, 6),
        (64.0, False, 1, 8),
    ],
)
def test_threads_follow_the_free_cores(free_cores, is_held_up, threads, expected):
    assert choose_threads(Load(free_cores, is_held_up), threads, most_threads=8) == expected


@pytest.mark.long
@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs Linux's scheduler statistics")
def test_on_busy_cores_only_the_default_is_lowered_and_the_run_says_so(tmp_path):
    for _ in range(2 * len(os.sched_getaffinity(0))):
        command(sys.executable, "-c", "while True: pass")
    flags = ["train", "--model", "uvae", "--max-steps", 20, "--wandb", "disabled"]
    default = command(*ANYRANK, *flags, "--out", tmp_path / "default").wait()
    threads = summary(tmp_path / "default")["threads"]
    if threads == 1:
        pytest.skip("needs two cores")
    assert summary(tmp_path / "default")["fewest_threads"] < threads
    assert default.output.count(f"with --threads {threads}, the rounding would not change") == 1

    command(
        *ANYRANK,
        *flags,
        "--out",
        tmp_path / "fixed",
        "--threads",
        threads,
        env=CPU_ONLY | {"OMP_WAIT_POLICY": "passive"},
    ).wait()
    assert "fewest_threads" not in summary(tmp_path / "fixed")
