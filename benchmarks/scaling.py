"""Two processes of one thread each, with a global batch of 32.

Two independent runs at once, with half the batch each, show what the machine allows: they never wait for each other.
"""

from collections.abc import Iterator

from ours import anyrank_with
from timing import Row, Setup, compare_turns
from turns import GUARDS_WARMUP_SECONDS, take_turns

BATCH_SIZE = 32


def measure(setup: Setup) -> Iterator[Row]:
    models: dict[str, tuple[list[object], int]] = {"snn": (setup.nmnist_flags, 50), "uvae": (["--size", 128], 3)}
    for model, (own_flags, steps) in models.items():
        flags = ["--model", model, *own_flags, "--threads", 1, "--val-fraction", 0, "--drop-last"]
        contenders = {
            "anyrank": anyrank_with(*flags, "--batch-size", BATCH_SIZE, processes=2),
            "two independent runs": anyrank_with(*flags, "--batch-size", BATCH_SIZE // 2, independent_runs=2),
        }
        seconds = take_turns(contenders, steps, setup.rounds, GUARDS_WARMUP_SECONDS)
        yield from compare_turns(f"`{model}`, 2 processes", seconds)
