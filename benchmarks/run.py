"""Measures anyrank beside its rivals on this machine, on its GPU if it has one, and prints and saves the table.

Needs the extra `benchmarks`. Nothing else should be running.
"""

import argparse
import time
from importlib import import_module
from pathlib import Path

import torch
from timing import Setup, hardware

from anyrank.trainers.distributed.process_state import keep_freed_memory

BENCHMARKS = (
    "spiking",
    "krotov",
    "segmentation",
    "views",
    "memory",
    "overhead",
    "scaling",
    "batchnorm",
    "guards",
    "shards",
    "growth",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS)
    parser.add_argument("--nmnist", default="nmnist", metavar="FOLDER", help="Default: download the set.")
    parser.add_argument("--mnist", default="mnist", metavar="FOLDER", help="Default: download the set.")
    parser.add_argument("--rounds", type=int, default=21, help="Of quick contests. Slow ones get a third or a seventh.")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--out", type=Path, default=Path(time.strftime("runs/benchmarks/%Y-%m-%d-%H%M%S.md")))
    options = parser.parse_args()
    if options.rounds < 14:
        parser.error("--rounds must be at least 14, so that each contest has a spread.")

    # For all contenders alike, what the trainer sets for itself.
    keep_freed_memory()
    torch.set_flush_denormal(True)
    torch.set_num_threads(options.threads)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    with options.out.open("w", encoding="utf-8") as file:

        def say(line: str) -> None:
            print(line, flush=True)
            print(line, file=file, flush=True)

        say(f"{hardware()}\n\n| work | anyrank | beside | takes | ratio |\n|---|---|---|---|---|")
        for name in options.only:
            torch.manual_seed(0)
            for row in import_module(name).measure(Setup(options.rounds, options.nmnist, options.mnist)):
                say(f"| {' | '.join(row)} |")
    print(f"\nSaved in {options.out}")


if __name__ == "__main__":
    main()
