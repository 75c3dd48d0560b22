"""What --shards costs: with a shard for each process, and when one process replays several.

The guards are off on both sides, since their first seconds would weigh on such short runs.
"""

from collections.abc import Iterator

import torch
from ours import WORKLOADS, anyrank_with
from timing import Row, Setup, compare_turns
from turns import take_turns

REPLAYED_SHARDS = 4


def measure(setup: Setup) -> Iterator[Row]:
    models: dict[str, tuple[list[object], int]] = {  # Each one's flags, and its steps in a turn.
        "MLP": (["--model", f"{WORKLOADS}:mlp"], 50),
        "transformer": (["--model", f"{WORKLOADS}:transformer"], 3),
        "ResNet-18": (["--model", f"{WORKLOADS}:resnet"], 3),
        "uvae": (["--model", "uvae", "--size", 128], 2),
        "snn": (["--model", "snn", *setup.nmnist_flags], 15),
    }
    layouts = [(1, REPLAYED_SHARDS)] if torch.cuda.device_count() == 1 else [(2, 2), (1, REPLAYED_SHARDS)]
    for processes, shards in layouts:
        for name, (own_flags, steps) in models.items():
            flags = [*own_flags, "--no-guards", "--val-fraction", 0, "--threads", 1, "--batch-size", 32, "--drop-last"]
            contenders = {
                "--shards": anyrank_with(*flags, "--shards", shards, processes=processes),
                "the default mode": anyrank_with(*flags, processes=processes),
            }
            seconds = take_turns(contenders, steps, setup.rounds // 3)
            yield from compare_turns(f"{name} step, {shards} shards on {processes} process(es)", seconds)
