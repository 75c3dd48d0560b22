"""Break a run again and again, resume it on other numbers of processes, and compare it with one left alone.

    python benchmarks/soak.py [--kills 30] [--seed 0] [options of anyrank train]

Five kinds of fault take turns, so `--kills 5` visits each once: a kill during a save, a damaged checkpoint, a damaged
cache, a full disk and a frozen rank. Exits 1 unless both runs end with the same weights, and with each step once in
metrics.jsonl. It needs Linux.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import NoReturn, Self

import numpy as np
import psutil
from PIL import Image
from safetensors.numpy import load_file

DEFAULT_RUN = "--model hebbian --hidden 100 --batch-size 32 --epochs 30 --hebbian-epochs 30 --transforms rotate"
FIXED = "--precision fp64 --checkpoint-every 5 --keep-checkpoints 2 --log-every 1 --threads 1 --wandb disabled --resume"
TOLERANCE = 1e-9
PATIENCE = 300  # The seconds after which a job that has not done what is expected counts as hung.
SHORT_TIMEOUT = 10  # The --timeout of a job in which a rank will be frozen.


class Job:
    """One launch of `anyrank train`. None of its processes outlives the context."""

    def __init__(self, out: Path, flags: list[str], processes: int, timeout: int = PATIENCE) -> None:
        self.out = out
        self.processes = processes
        self.cache = out.with_name("cache")
        self._errors = out.with_name("stderr.txt")
        self._children: set[psutil.Process] = set()

        command = [sys.executable, "-m", "anyrank", "train", *flags, *FIXED.split()]
        command += ["--out", str(out), "--processes", str(processes), "--timeout", str(timeout)]
        environment = os.environ | {"ANYRANK_CACHE": str(self.cache)}
        with self._errors.open("wb") as errors:
            self._launcher = psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=errors)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.kill()

    def family(self) -> list[psutil.Process]:
        """Return the launcher, and every process that it has been seen to start."""
        with suppress(psutil.NoSuchProcess):
            self._children.update(self._launcher.children(recursive=True))
        return [self._launcher, *self._children]

    def rank(self, number: int) -> psutil.Process:
        return next(child for child in self._launcher.children() if child.environ().get("RANK") == str(number))

    def kill(self, family: list[psutil.Process] | None = None) -> None:
        """Listing the processes takes longer than a save, so whoever aims at one lists them beforehand."""
        for process in family or self.family():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._launcher.wait()

    def run_until(self, condition: Callable[[], bool], pause: float = 0.01) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if self._launcher.poll() is not None:
                self.give_up(f"The job ended with status {self._launcher.poll()} before its fault was due.")
            if time.monotonic() > deadline:
                self.give_up("The job hung before its fault was due.")
            time.sleep(pause)

    def run_to_step(self, step: int) -> None:
        self.run_until(lambda: len(logged_steps(self.out)) >= step)

    def expect_failure(self, words: str) -> None:
        """The job must end by itself, and its message must hold `words`."""
        try:
            status = self._launcher.wait(PATIENCE)
        except psutil.TimeoutExpired:
            self.give_up("The job hung after its fault.")
        if status == 0 or words.lower() not in self.errors().lower():
            self.give_up(f"The job should have failed and said {words!r}. It ended with status {status}.")

    def expect_success(self) -> None:
        status = self._launcher.wait()
        if status:
            self.give_up(f"The job ended with status {status}, although nothing disturbed it.")

    def errors(self) -> str:
        return self._errors.read_text(errors="replace")

    def give_up(self, reason: str) -> NoReturn:
        raise SystemExit(f"{self.errors()}\n{reason}")


def kill_during_a_save(job: Job, chance: random.Random) -> str:
    family = job.family()
    job.run_until(lambda: is_saving(job.out), pause=0)
    job.kill(family)
    return "killed during a save" if is_saving(job.out) else "killed just after a save"


def damage_the_newest_checkpoint(job: Job, chance: random.Random) -> str:
    job.run_until(lambda: len(checkpoints(job.out)) >= 2)  # An older one must be there to fall back on.
    job.kill()
    newest = checkpoints(job.out)[-1]
    damage = chance.choice([cut_short, overwrite_the_end])
    return f"killed, and {newest.name} {damage(newest, chance)}"


def damage_the_cache(job: Job, chance: random.Random) -> str:
    job.kill()
    files = sorted(file for file in job.cache.rglob("*") if file.is_file() and file.suffix != ".lock")
    if not files:
        return "killed; this run has nothing in the cache to damage"
    file = chance.choice(files)
    damage = chance.choice([cut_short, remove])
    return f"killed, and the cache's {file.name} {damage(file, chance)}"


def fill_the_disk(job: Job, chance: random.Random) -> str:
    """A limit on the size of files fails a write halfway, as a full disk does. It hits a checkpoint or a row."""
    limit = (job.out / "metrics.jsonl").stat().st_size + len(job.errors()) + chance.randint(1000, 3000)
    for process in job.family():
        with suppress(psutil.NoSuchProcess):
            process.rlimit(psutil.RLIMIT_FSIZE, (limit, limit))
    job.expect_failure("Cannot write")
    return f"no file could grow beyond {limit} bytes"


def freeze_a_rank(job: Job, chance: random.Random) -> str:
    rank = chance.randrange(job.processes)
    job.family()  # The job now knows of the frozen rank, even if its launcher leaves it behind.
    job.rank(rank).suspend()  # This sends SIGSTOP.
    job.expect_failure(f"rank {rank}")
    return f"rank {rank} was frozen"


FAULTS = [kill_during_a_save, damage_the_newest_checkpoint, damage_the_cache, fill_the_disk, freeze_a_rank]


def cut_short(file: Path, chance: random.Random) -> str:
    os.truncate(file, int(file.stat().st_size * chance.random()))
    return "was cut short"


def overwrite_the_end(file: Path, chance: random.Random) -> str:
    """The file keeps its size and its header, so only a checksum can tell."""
    file.write_bytes(file.read_bytes()[:-8] + chance.randbytes(8))
    return "was partly overwritten"


def remove(file: Path, chance: random.Random) -> str:
    file.unlink()
    return "was removed"


def logged_steps(out: Path) -> list[int]:
    file = out / "metrics.jsonl"
    if not file.exists():
        return []
    whole_lines = file.read_text().split("\n")[:-1]
    return [json.loads(line)["step"] for line in whole_lines]


def checkpoints(out: Path) -> list[Path]:
    return sorted((out / "checkpoints").glob("step-*.safetensors"))


def is_saving(out: Path) -> bool:
    return any((out / "checkpoints").glob(".*.partial"))


def write_images(folder: Path) -> Path:
    """Write noisy images in which the place of a bright bar gives the class. Only files go through the cache."""
    generator = np.random.default_rng(0)
    for split, count in (("train", 480), ("val", 32), ("test", 32)):
        for number in range(count):
            label = number % 4
            pixels = generator.integers(0, 100, (16, 16), np.uint8)
            pixels[4 * label : 4 * label + 4] += 150
            file = folder / split / str(label) / f"{number}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(file)
    return folder


def disturb(out: Path, flags: list[str], moments: list[int], chance: random.Random) -> None:
    """Start a job for each of the steps in `moments`, and end it with the next kind of fault soon after that step."""
    processes = 1
    for number, (moment, fault) in enumerate(zip(moments, cycle(FAULTS)), start=1):
        if fault is freeze_a_rank:
            counts = [2, 3]  # Another rank has to notice.
            timeout = SHORT_TIMEOUT
        else:
            counts = [1, 2, 3]
            timeout = PATIENCE
        processes = chance.choice([count for count in counts if count != processes])

        step = max(moment, len(logged_steps(out)) + 1)  # Only the new job can have logged this step.
        with Job(out, flags, processes, timeout) as job:
            job.run_to_step(step)
            time.sleep(chance.uniform(0, 0.03))
            outcome = fault(job, chance)
        print(f"fault {number}: {processes} process(es), step {len(logged_steps(out))}: {outcome}", flush=True)


def largest_gap(first: Path, second: Path) -> float:
    """Return the largest difference between the last weights of two runs, or NaN if either holds one."""
    expected = load_file(first / "model.safetensors")
    actual = load_file(second / "model.safetensors")
    gaps = [np.abs(expected[name].astype(complex) - actual[name]).max(initial=0) for name in expected]
    return float(np.max(gaps))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=30, help="the number of faults")
    parser.add_argument("--seed", type=int, default=0, help="decides the moments, the damage and the processes")
    settings, flags = parser.parse_known_args()
    flags = flags or DEFAULT_RUN.split()
    chance = random.Random(settings.seed)

    with tempfile.TemporaryDirectory() as scratch:
        calm = Path(scratch, "calm")
        soaked = Path(scratch, "soaked")
        if "hebbian" in flags:  # These images suit only that model. A --data among the flags comes later, and wins.
            flags = ["--data", str(write_images(Path(scratch, "images"))), *flags]

        with Job(calm, flags, 1) as job:
            job.expect_success()
        steps = logged_steps(calm)
        early_steps = steps[: len(steps) * 8 // 10]  # The run must not end while a fault is on its way.
        if len(early_steps) < settings.kills:
            parser.error(f"A run of {len(steps)} steps is too short for {settings.kills} faults.")

        disturb(soaked, flags, sorted(chance.sample(early_steps, settings.kills)), chance)
        with Job(soaked, flags, 2) as job:
            job.expect_success()
        gap = largest_gap(calm, soaked)
        each_once = logged_steps(soaked) == steps

    print(f"{settings.kills} faults in {len(steps)} steps")
    print(f"largest gap in any weight or buffer: {gap:.1e}; each step logged once: {each_once}")
    return 0 if gap < TOLERANCE and each_once else 1


if __name__ == "__main__":
    sys.exit(main())
