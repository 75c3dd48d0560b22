"""Measures what anyrank costs beside plain loops and other trainers, and holds each figure against its target.

Needs the extra `benchmarks`, Linux, and 20 to 30 minutes on two cores. Nothing else should be running.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial

import busy
import limits
import scaling
import spiking
import users_models
from table import JUDGED_COLUMNS, judged, make_parser, write_table
from timing import Row, Setup, prepare_process

Measure = Callable[[Setup], Iterator[Row]]

# Each part has a function that measures it, and the target and the aim for its rows.
PARTS: dict[str, tuple[Measure, str, str]] = {
    "transformer": (users_models.transformer, "at least 0.95x", "1.2x"),
    "compiled": (users_models.compiled_transformer, "at least 0.9x", "1x"),
    "trainers": (users_models.measure, "at least 1x", "1x"),
    "busy": (busy.on_busy_cores, "at least 0.7x", "1x"),
    "quiet": (busy.on_quiet_cores, "at least 0.95x", "1x"),
    "checkpoints": (limits.checkpoint_memory, "at most 9x", "7x"),
    "start-time": (limits.seconds_to_start, "at most 10 s more", "0"),
    "start-memory": (limits.memory_to_start, "at most 954 MiB more", "0"),
    "snn": (spiking.short_recordings, "at least 4x", "6x"),
    "scaling": (scaling.measure, "at least 0.85x", "0.95x"),
}
TARGETS_BY_RIVAL = dict.fromkeys([users_models.ACCELERATE_LOOP, users_models.TUNED_LOOP], "at least 0.9x")


def with_targets(measure: Measure, target: str, aim: str, setup: Setup) -> Iterator[list[str]]:
    for row in measure(setup):
        yield judged(row, TARGETS_BY_RIVAL.get(row.rival, target), aim)


def main() -> int:
    options = make_parser(__doc__, "targets", PARTS).parse_args()
    setup = prepare_process(options)
    parts = {name: partial(with_targets, *PARTS[name], setup) for name in options.only}
    return write_table(options.out, JUDGED_COLUMNS, parts)


if __name__ == "__main__":
    sys.exit(main())
