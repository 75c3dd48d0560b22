"""Measures anyrank on code as users write it, through the interfaces that they call, beside plain loops and trainers.

Needs the extra `benchmarks`, Linux, and about 15 minutes on two cores. Nothing else should be running.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any
from unittest.mock import patch

import everyday
import limits
import own_spiking
import torch
from ours import EVERYDAY, WORKLOADS, anyrank_with
from table import JUDGED_COLUMNS, judged, make_parser, write_table
from timing import DEVICE, Row, Setup, compare, compare_turns, prepare_process, race, train_quietly
from torch.utils.data import DataLoader
from turns import GUARDS_WARMUP_SECONDS, Contender, take_turns

from anyrank.trainers.batching.stream_loader import StreamLoader

Rows = Iterator[list[str]]

PLAIN = "a plain loop"
TRAINERS = {"Lightning": "peers.lightning_trainer", "the Hugging Face Trainer": "peers.hugging_face_trainer"}
# Each workload's title, and about as many steps as a plain loop takes in ten seconds on two cores.
WORKS = {
    "table": ("an MLP on a table with `__getitem__`", 4900),
    "stream": ("the table as an IterableDataset", 4900),
    "transformed_images": ("a CNN with random transforms of PIL images", 420),
    "image_folder": ("the CNN on an ImageFolder", 420),
    "noisy_arrays": ("the MLP on NumPy rows with noise", 4900),
    "batched_table": ("the MLP on a table with `__getitems__`", 2800),
    "hugging_face": ("the MLP on a Hugging Face Dataset", 2800),
    "padded_text": ("an LSTM with dropout on padded text", 1200),
    "time_series": ("a 1D CNN on windows of a time series", 1500),
    "parquet_stream": ("the MLP on a Hugging Face stream of Parquet files", 700),
}
BESIDE_TRAINERS = ("table", "transformed_images")
SKIPPED_SAMPLES = 1_000_000
PREDICTED_ROWS = 500_000
IMPORTS = "import accelerate, torch; torch.optim.Adam([torch.zeros(1, requires_grad=True)])"


def training(workload: str, setup: Setup) -> Rows:
    """All is timed from the second step on, so the guards' first checks count."""
    title, steps = WORKS[workload]
    contenders = {"anyrank": anyrank_with("--model", f"{EVERYDAY}:{workload}")}
    contenders[PLAIN] = Contender("peers.loader_loop", (workload,))
    if workload in BESIDE_TRAINERS:
        contenders |= {name: Contender(function, (workload,)) for name, function in TRAINERS.items()}
    for row in compare_turns(title, take_turns(contenders, steps // setup.rounds, setup.rounds, from_start=True)):
        yield judged(row, "at least 0.9x", "1.2x") if row.rival == PLAIN else judged(row, "at least 1x", "2x")


def notebook(setup: Setup) -> Rows:
    contenders = {
        "anyrank": Contender("ours.train_in_python", (f"{EVERYDAY}:table",)),
        PLAIN: Contender("peers.loader_loop", ("table",)),
    }
    seconds = take_turns(contenders, WORKS["table"][1] // setup.rounds, setup.rounds, from_start=True)
    for row in compare_turns("the table through `anyrank.train`", seconds):
        yield judged(row, "at least 0.9x", "1.2x")


def validation(setup: Setup) -> Rows:
    contenders = {
        "anyrank": Contender("ours.validate", (f"{EVERYDAY}:validated_table",)),
        PLAIN: Contender("peers.validation_loop", ("validated_table",)),
    }
    for row in compare_turns("validation on the table", take_turns(contenders, 400, setup.rounds, from_start=True)):
        yield judged(row, "at least 0.9x", "1x")


def prediction(setup: Setup) -> Rows:
    """The whole call counts, in which anyrank also builds the recipe again and loads its weights."""
    run = train_quietly(everyday.table, rows=1000, epochs=1)
    model = run.model.to(DEVICE)
    dataset = everyday.Table(PREDICTED_ROWS)

    @torch.no_grad()
    def plain_loop() -> torch.Tensor:
        return torch.cat([model(inputs.to(DEVICE)).cpu() for inputs, _ in DataLoader(dataset, 256)])

    torch.testing.assert_close(run.predict(dataset), plain_loop())
    seconds = race({"anyrank": lambda: run.predict(dataset), PLAIN: plain_loop}, setup.rounds // 3)
    for row in compare(f"`predict` on {PREDICTED_ROWS:,} rows", seconds):
        yield judged(row, "at least 0.9x", "1x")


def decoding(setup: Setup) -> Rows:
    flags = ["--model", f"{EVERYDAY}:jpeg_shards"]
    contenders = {"anyrank": anyrank_with(*flags, processes=2), "1 process": anyrank_with(*flags)}
    for row in compare_turns("a stream of JPEGs, 2 processes", take_turns(contenders, 6, setup.rounds)):
        yield judged(row, "at least 1.6x", "1.9x")


def resuming(_setup: Setup) -> Rows:
    """This times the loader's part of resuming, since the rest does not depend on the place in the stream."""
    seconds: dict[str, list[float]] = {"anyrank": [], "reading them again": []}
    load_state_dict = StreamLoader.load_state_dict

    def timed(*args: Any) -> None:
        began = time.perf_counter()
        load_state_dict(*args)
        seconds["anyrank"].append(time.perf_counter() - began)

    loader = everyday.stateful_stream().train
    steps = SKIPPED_SAMPLES // loader.batch_size
    with tempfile.TemporaryDirectory() as out, patch.object(StreamLoader, "load_state_dict", timed):
        for more_steps in range(4):
            train_quietly(everyday.stateful_stream, out=out, resume=True, max_steps=steps + more_steps)
            loader.dataset.position = 0
            began = time.perf_counter()
            deque(islice(loader.dataset, SKIPPED_SAMPLES), maxlen=0)
            seconds["reading them again"].append(time.perf_counter() - began)
    for row in compare(f"resuming a stream after {SKIPPED_SAMPLES:,} samples", seconds):
        yield judged(row, "at least 10x", "no replay")


def resnet(setup: Setup) -> Rows:
    synced = "Lightning with synchronized BatchNorm"
    contenders = {
        "anyrank": anyrank_with("--model", f"{WORKLOADS}:resnet", processes=2),
        synced: Contender("peers.lightning_trainer", ("resnet", True), 2),
        "Lightning without it": Contender("peers.lightning_trainer", ("resnet",), 2),
    }
    for row in compare_turns("ResNet-18, 2 processes", take_turns(contenders, 3, setup.rounds, GUARDS_WARMUP_SECONDS)):
        yield judged(row, "at least 1x", "") if row.rival == synced else judged(row, "", "1x")


def one_step(setup: Setup) -> Rows:
    """Here the result is anyrank's time over the other's."""

    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # The first round compiles what pip has not.

    def python(*words: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([sys.executable, *words], cwd=folder, env=environment, check=True, capture_output=True)

    words = ["-m", "anyrank", "train", "--model", f"{EVERYDAY}:table", "--max-steps", "1", "--wandb", "offline"]
    seconds = race({"ours": partial(python, *words), "theirs": partial(python, "-c", IMPORTS)}, setup.rounds // 3)
    ours, theirs = map(statistics.median, seconds.values())
    row = Row(
        "a run of one step", f"{ours:.1f} s", "imports and an optimizer", f"{theirs:.1f} s", f"{ours / theirs:.2f}x"
    )
    yield judged(row, "at most 1.5x", "1.2x")


PARTS: dict[str, Callable[[Setup], Rows]] = {
    **{workload: partial(training, workload) for workload in WORKS},
    "notebook": notebook,
    "validation": validation,
    "predict": prediction,
    "decoding": decoding,
    "resuming": resuming,
    "snntorch": lambda setup: (judged(row, "at least 3x", "6x") for row in own_spiking.measure(setup)),
    "resnet": resnet,
    "one-step": one_step,
    "verify": lambda setup: (judged(row, "at most 10x", "") for row in limits.verify_disk(setup)),
}


def main() -> int:
    options = make_parser(__doc__, "untuned", PARTS).parse_args()
    setup = prepare_process(options)
    return write_table(options.out, JUDGED_COLUMNS, {name: partial(PARTS[name], setup) for name in options.only})


if __name__ == "__main__":
    sys.exit(main())
