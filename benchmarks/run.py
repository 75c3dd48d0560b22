"""Measures the zoo and the trainer's parts beside their rivals, on this machine's GPU if it has one.

Needs the extra `benchmarks`. Nothing else should be running. targets.py has the figures that anyrank is held to.
"""

import sys
from functools import partial
from importlib import import_module

from table import make_parser, write_table
from timing import prepare_process

BENCHMARKS = (
    "spiking",
    "krotov",
    "segmentation",
    "views",
    "memory",
    "overhead",
    "guards",
    "recovery",
    "shards",
    "coupled",
    "scripts",
    "growth",
)


def main() -> int:
    options = make_parser(__doc__, "parts", BENCHMARKS).parse_args()
    setup = prepare_process(options)
    parts = {name: partial(import_module(name).measure, setup) for name in options.only}
    return write_table(options.out, ["work", "anyrank", "beside", "takes", "ratio"], parts)


if __name__ == "__main__":
    sys.exit(main())
