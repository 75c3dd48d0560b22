"""Measures the zoo and the trainer's parts beside their rivals, on this machine's GPU if it has one.

Needs the extra `benchmarks`. Nothing else should be running. targets.py has the figures that anyrank is held to.
"""

import argparse
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

from table import default_file, write_table
from timing import add_setup_flags, prepare_process

BENCHMARKS = (
    "spiking",
    "krotov",
    "segmentation",
    "views",
    "memory",
    "overhead",
    "batchnorm",
    "guards",
    "shards",
    "growth",
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS)
    parser.add_argument("--out", type=Path, default=default_file("parts"))
    add_setup_flags(parser)
    options = parser.parse_args()
    setup = prepare_process(options)
    parts = {name: partial(import_module(name).measure, setup) for name in options.only}
    return write_table(options.out, ["work", "anyrank", "beside", "takes", "ratio"], parts)


if __name__ == "__main__":
    sys.exit(main())
