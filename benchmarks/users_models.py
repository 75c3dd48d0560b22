"""`anyrank train` with its defaults, which include the guards and offline wandb, beside the programs in peers.py."""

from collections.abc import Iterator

import torch
from ours import WORKLOADS, anyrank_with
from timing import DEVICE, Row, Setup, compare_turns
from turns import GUARDS_WARMUP_SECONDS, Contender, take_turns

ACCELERATE_LOOP = "a plain Accelerate loop"
TUNED_LOOP = "the same, with anyrank's allocator"
PEERS: dict[str, tuple[str, list[bool]]] = {  # Each one's function, and its arguments after the workload.
    ACCELERATE_LOOP: ("peers.accelerate_loop", []),
    TUNED_LOOP: ("peers.accelerate_loop", [True]),
    "Lightning": ("peers.lightning_trainer", []),
    "the Hugging Face Trainer": ("peers.hugging_face_trainer", []),
}


def transformer(setup: Setup, *, compiled: bool = False) -> Iterator[Row]:
    rival = "a plain loop, compiled" if compiled else "a plain loop"
    contenders = {
        "anyrank": anyrank_with("--model", f"{WORKLOADS}:transformer", f"--compile={compiled}"),
        rival: Contender("peers.plain_loop", ("transformer", compiled)),
    }
    steps = 5 if DEVICE.type == "cpu" else 100
    work = "transformer, `--compile`" if compiled else "transformer"
    yield from compare_turns(work, take_turns(contenders, steps, setup.rounds))


def compiled_transformer(setup: Setup) -> Iterator[Row]:
    return transformer(setup, compiled=True)


def measure(setup: Setup) -> Iterator[Row]:
    for title, workload, steps in (("MLP", "mlp", 120), ("ResNet-18", "resnet", 3)):
        for processes in (1,) if torch.cuda.device_count() == 1 else (1, 2):
            work = f"{title}, 1 process" if processes == 1 else f"{title}, {processes} processes"
            flags = ["--model", f"{WORKLOADS}:{workload}"]
            ours = {work: anyrank_with(*flags, processes=processes)}
            if workload == "resnet" and processes == 2:
                # With shards, each rank has its own BatchNorm statistics, as it does in the peers.
                ours["the same with `--shards 2`"] = anyrank_with(*flags, "--shards", 2, processes=2)
            peers = {}
            for name, (function, args) in PEERS.items():
                peers[name] = Contender(function, (workload, *args), processes)

            seconds = take_turns(ours | peers, steps, setup.rounds, GUARDS_WARMUP_SECONDS)
            for own_work in ours:
                yield from compare_turns(own_work, {name: seconds[name] for name in (own_work, *peers)})
