"""Measuring contenders side by side."""

import argparse
import io
import json
import operator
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
from anyrank.launch.process_state import keep_freed_memory

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Setup(NamedTuple):
    rounds: int
    nmnist: str | None  # None stands for the built-in demo recordings.
    mnist: str

    @property
    def nmnist_flags(self) -> list[object]:
        return ["--data", self.nmnist] if self.nmnist else []


class Row(NamedTuple):
    """`ratio` is the rival's median over ours."""

    work: str
    ours: str
    rival: str
    theirs: str
    ratio: str


def add_setup_flags(parser: argparse.ArgumentParser) -> None:
    help_text = 'Default: download the set. "demo" takes the built-in recordings, which need no network.'
    parser.add_argument("--nmnist", default="nmnist", metavar="FOLDER", help=help_text)
    parser.add_argument("--mnist", default="mnist", metavar="FOLDER", help="Default: download the set.")
    parser.add_argument("--rounds", type=int, default=21, help="Of quick contests. Slow ones get a third or a seventh.")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())


def prepare_process(options: argparse.Namespace) -> Setup:
    """Set, for all contenders in this process alike, what the trainer sets for itself."""
    if options.rounds < 14:
        sys.exit("--rounds must be at least 14, so that each contest has a spread.")
    keep_freed_memory()
    torch.set_flush_denormal(True)
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    nmnist = str(Path(options.nmnist).absolute()) if Path(options.nmnist).exists() else options.nmnist
    return Setup(options.rounds, None if nmnist == "demo" else nmnist, options.mnist)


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


def compare_turns(work: str, seconds: Mapping[str, Sequence[float]]) -> Iterator[Row]:
    """Like `compare`, but by means, so that what a program does only now and then counts too.

    The brackets hold the quartiles of the ratio within one round.
    """
    (_, ours), *rivals = seconds.items()
    for rival, theirs in rivals:
        low, _, high = statistics.quantiles(map(operator.truediv, theirs, ours), method="inclusive")
        ratio = f"{sum(theirs) / sum(ours):.2f}x ({low:.2f}-{high:.2f})"
        yield Row(work, _spell_mean(ours), rival, _spell_mean(theirs), ratio)


def _spell_mean(seconds: Sequence[float]) -> str:
    milliseconds = 1000 * statistics.mean(seconds)
    return f"{milliseconds:,.{1 if milliseconds >= 3 else 2}f} ms"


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


def train_quietly(model: Any, **options: Any) -> anyrank.Run:
    with tempfile.TemporaryDirectory() as out, redirect_stdout(io.StringIO()):
        return anyrank.train(model, wandb="disabled", threads=torch.get_num_threads(), **{"out": out} | options)


@contextmanager
def command(*flags: object, out: str | None = None) -> Iterator[tuple[psutil.Popen, dict[str, Any]]]:
    """Runs `anyrank train` meanwhile. The dict is its summary, once the context has ended."""
    with tempfile.TemporaryDirectory() as scratch:
        out = out or scratch
        words = [sys.executable, "-m", "anyrank", "train", "--out", out, "--wandb", "disabled", *map(str, flags)]
        summary: dict[str, Any] = {}
        with psutil.Popen(words, stdout=subprocess.DEVNULL) as process:
            yield process, summary
        if process.returncode not in (0, 128 + signal.SIGTERM):
            raise subprocess.CalledProcessError(process.returncode, words)
        summary.update(json.loads(Path(out, "summary.json").read_bytes()))
