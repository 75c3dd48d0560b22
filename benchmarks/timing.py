"""Measuring contenders side by side."""

import io
import json
import platform
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

import anyrank

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Setup(NamedTuple):
    rounds: int
    nmnist: str
    mnist: str


class Row(NamedTuple):
    """`ratio` is the rival's median over ours."""

    work: str
    ours: str
    rival: str
    theirs: str
    ratio: str


def race(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Seconds for each call. Contenders take turns, so that a busy moment hits all alike. A first round warms up."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name, work in contenders.items():
            began = now()
            work()
            seconds[name].append(now() - began)
    return {name: times[1:] for name, times in seconds.items()}


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def compare(work: str, seconds: Mapping[str, Sequence[float]]) -> Iterator[Row]:
    """The first contender beside each of the others."""
    (_, ours), *rivals = seconds.items()
    for rival, theirs in rivals:
        yield Row(
            work, spell(ours), rival, spell(theirs), f"{statistics.median(theirs) / statistics.median(ours):.2f}x"
        )


def compare_memory(work: str, ours: float, rival: str, theirs: float) -> Row:
    return Row(work, f"{ours:,.0f} MiB", rival, f"{theirs:,.0f} MiB", f"{theirs / ours:.1f}x")


def spell(seconds: Sequence[float]) -> str:
    """The median and the quartiles, in milliseconds."""
    low, middle, high = (1000 * each for each in statistics.quantiles(seconds, method="inclusive"))
    digits = 0 if middle >= 100 else 1 if middle >= 3 else 2
    return f"{middle:,.{digits}f} ms ({low:,.{digits}f}-{high:,.{digits}f})"


def hardware() -> str:
    name = platform.processor()
    with suppress(OSError, IndexError):
        name = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t: ")
    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else name
    return f"{name}, {torch.get_num_threads()} thread(s), torch {torch.__version__}"


def train_quietly(model: str, **options: Any) -> anyrank.Run:
    with tempfile.TemporaryDirectory() as out, redirect_stdout(io.StringIO()):
        return anyrank.train(model, out=out, wandb="disabled", threads=torch.get_num_threads(), **options)


@contextmanager
def command(*flags: object) -> Iterator[tuple[psutil.Popen, dict[str, Any]]]:
    """Runs `anyrank train` meanwhile. The dict is its summary, once the context has ended."""
    with tempfile.TemporaryDirectory() as out:
        words = [sys.executable, "-m", "anyrank", "train", "--out", out, "--wandb", "disabled", *map(str, flags)]
        summary: dict[str, Any] = {}
        with psutil.Popen(words, stdout=subprocess.DEVNULL) as process:
            yield process, summary
        if process.returncode not in (0, 128 + signal.SIGTERM):
            raise subprocess.CalledProcessError(process.returncode, words)
        summary.update(json.loads(Path(out, "summary.json").read_bytes()))
