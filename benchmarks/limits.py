"""Memory, disk and time that grow with the size of a model or of a dataset, beside a tiny one of each."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import workloads
from ours import WORKLOADS
from timing import Row, Setup, command

LONG = "first step of 50 million samples"


def checkpoint_memory(_setup: Setup) -> Iterator[Row]:
    """Rank 0's peak over a whole job, with its dry run, guards and validation, less that of a job with a tiny model."""
    weights_mib = sum(parameter.nbytes for parameter in workloads.wide().model.parameters()) / 2**20
    for processes in (1, 2):
        tiny = _peaks_of_saving_and_resuming(processes, "--width", 16)
        wide = _peaks_of_saving_and_resuming(processes)
        for job, tiny_peak, peak in zip(("saving", "resuming"), tiny, wide, strict=True):
            work = f"rank 0's peak, {job}, {processes} process{'es' * (processes > 1)}"
            more = peak - tiny_peak
            yield Row(work, f"{more:.0f} MiB", "the weights", f"{weights_mib:.0f} MiB", f"{more / weights_mib:.1f}x")


def _peaks_of_saving_and_resuming(processes: int, *flags: object) -> list[float]:
    common = ["--model", f"{WORKLOADS}:wide", "--epochs", 3, "--checkpoint-every", 2, "--processes", processes, *flags]
    peaks = []
    with tempfile.TemporaryDirectory() as out:
        for job in (["--max-steps", 5], ["--resume"]):
            with command(*common, *job, out=out) as (_, summary):
                pass
            peaks.append(summary["peak_memory_mib"][0])
    return peaks


def verify_disk(_setup: Setup) -> Iterator[Row]:
    """The most that `anyrank verify` holds in its temporary folder at any moment."""
    weights_mib = sum(parameter.nbytes for parameter in workloads.resnet().model.parameters()) / 2**20
    for flags in ([], ["--shards", "3"]):
        peak = _peak_of_temporary_mib("verify", "--model", f"{WORKLOADS}:resnet", *flags)
        work = " ".join(["temporary disk of verify, ResNet-18", *flags])
        yield Row(work, f"{peak:.0f} MiB", "the weights", f"{weights_mib:.0f} MiB", f"{peak / weights_mib:.1f}x")


def _peak_of_temporary_mib(*arguments: str) -> float:
    words = [sys.executable, "-m", "anyrank", *arguments]
    peak = 0
    with tempfile.TemporaryDirectory() as folder:
        with subprocess.Popen(words, env=os.environ | {"TMPDIR": folder}, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                peak = max(peak, _bytes_in(folder))
                time.sleep(0.02)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, words)
    return peak / 2**20


def _bytes_in(folder: str) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # The command has just removed it.
                total += Path(parent, name).stat().st_size
    return total


@cache
def _first_steps() -> dict[int, tuple[float, float]]:
    """Return the median seconds and MiB of a whole command that takes one step, by the number of samples."""
    results: dict[int, list[tuple[float, float]]] = {50_000_000: [], 1000: []}
    for _ in range(3):
        for samples, found in results.items():
            began = time.perf_counter()
            with command("--model", f"{WORKLOADS}:long", "--samples", samples, "--max-steps", 1) as (_, summary):
                pass
            found.append((time.perf_counter() - began, summary["peak_memory_mib"][0]))

    medians = {}
    for samples, found in results.items():
        seconds, mib = map(statistics.median, zip(*found, strict=True))
        medians[samples] = (seconds, mib)
    return medians


def seconds_to_start(_setup: Setup) -> Iterator[Row]:
    (long, _), (short, _) = _first_steps().values()
    yield Row(LONG, f"{long:.1f} s", "1,000 samples", f"{short:.1f} s", f"{long - short:.1f} s more")


def memory_to_start(_setup: Setup) -> Iterator[Row]:
    (_, long), (_, short) = _first_steps().values()
    yield Row(LONG, f"{long:,.0f} MiB", "1,000 samples", f"{short:,.0f} MiB", f"{long - short:.0f} MiB more")
