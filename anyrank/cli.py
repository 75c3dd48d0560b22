"""The `anyrank` command line: each command's flags. The work is done in `commands/`.

A command's module is imported only after its flags have been read, so that --help and mistakes do not wait for torch.
"""

import io
import os
import re
import signal
import sys
from argparse import ArgumentTypeError
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from . import __version__
from .arguments import Parser, parse_command, parse_model_first, parse_training
from .custom.options import is_custom
from .launch.imports import load_libraries
from .launch.launchers import exit_with_error, exit_with_launcher, processes_to_start, require_same_accumulation
from .launch.spawn import start_processes
from .recipes import MODEL_CHOICES, bad_input_as_usage_error, build_recipe
from .trainers import RunError

OVERWRITE: dict[str, Any] = {"action": "store_true", "default": False, "help": "Replace files that exist."}


def train(args: Sequence[str]) -> int:
    """Train a model, or resume a run."""
    options = parse_training(args)
    require_same_accumulation(options.accumulate)
    world_size = processes_to_start(options.processes)
    if world_size > 1:
        return start_processes(["-P", "-m", "anyrank", "train", *args], world_size)
    load_libraries()
    from .job import run_job

    return run_job(build_recipe, options).exit_status


def estimate_memory(args: Sequence[str]) -> int:
    """Estimate each GPU's peak memory for a run, without a GPU, and say what would fit on a card."""
    shown = ["data", "batch_size", "precision", "accumulate", "shards", "max_micro_batch", "recompute", "ema"]
    options, extra = parse_command(
        args,
        command="estimate-memory",
        description=f"{estimate_memory.__doc__} It takes all options of `anyrank train`.",
        usage="--model MODEL [--processes N] [--memory 40G] [--format json]",
        shown=dict.fromkeys(shown) | {"model": f"{MODEL_CHOICES}.", "processes": "The number of GPUs (default: 1)."},
        extra={
            "--memory": {
                "type": _bytes,
                "default": None,
                "metavar": "SIZE",
                "help": "The size of each card, such as 40G. Adds the command that fits, and the largest batch.",
            },
            "--format": {"choices": ["text", "json"], "default": "text", "help": "Default: text."},
        },
    )
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The answer must not depend on this machine's GPUs.
    load_libraries()
    from .commands import estimate_memory as command

    return command.estimate_memory(options, args, extra.memory, as_json=extra.format == "json")


def inspect(args: Sequence[str]) -> int:
    """Show what a model would read from its data, list the files that cannot be used, and draw some samples."""
    options, extra = parse_command(
        args,
        command="inspect",
        description=inspect.__doc__,
        usage="--model MODEL --data PATH",
        shown={
            "data": None,
            "val_fraction": None,
            "fold": None,
            "seed": None,
            "out": "The picture (default: MODEL-samples.png).",
        },
        extra={"--overwrite": OVERWRITE},
    )
    from .commands.inspect import inspect_data

    return inspect_data(options, overwrite=extra.overwrite)


def evaluate(args: Sequence[str]) -> int:
    """Score a run's best weights, or a file of weights, and print the scores as JSON."""
    shown = dict.fromkeys(["batch_size", "shards", "precision", "processes", "threads", "workers", "skip_bad"])
    options, extra = parse_command(
        args,
        command="eval",
        description=evaluate.__doc__,
        usage="RUN [--data PATH]",
        shown=shown | {"data": "What to score (default: the run's own data, with its split)."},
        extra={
            "--part": {
                "choices": ["test", "val", "train"],
                "default": None,
                "help": "The split to score (default: the first of these that the data has).",
            },
            "--cases": {"type": Path, "default": None, "metavar": "FILE.csv", "help": "Write each sample's scores."},
            "--overwrite": OVERWRITE,
        },
    )
    world_size = processes_to_start(options.processes)
    if world_size > 1:
        return start_processes(["-P", "-m", "anyrank", "eval", *args], world_size)
    load_libraries()
    from .commands.evaluate import print_scores

    print_scores(options, split=extra.part, cases_file=extra.cases, overwrite=extra.overwrite)
    return 0


def predict(args: Sequence[str]) -> int:
    """Run inference, and write masks, classes, embeddings, or what your own recipe's `predict` returns."""
    options, extra = parse_command(
        args,
        command="predict",
        description=predict.__doc__,
        usage="RUN [INPUT...] --out FOLDER",
        shown={
            "out": "The folder for the results.",
            "data": "For your own recipe: other data to give to its function.",
            "processes": "For your own recipe: share the samples among this many processes.",
            "batch_size": None,
            "shards": None,
            "skip_bad": None,
        },
        extra={
            "inputs": {
                "nargs": "*",
                "default": [],
                "metavar": "INPUT",
                "help": "Files, folders or archives. For your own recipe: its `data`, or files of arrays.",
            },
            "--part": {
                "choices": ["test", "val", "train"],
                "default": None,
                "help": "For your own recipe: the split to predict (default: the first of these that the data has).",
            },
            "--overlays": {"action": "store_true", "default": False, "help": "Also draw each mask on its image."},
            "--postprocess": {
                "type": _positive_int,
                "nargs": "?",
                "const": 2,
                "default": 0,
                "metavar": "N",
                "help": "In each mask, keep every class's N largest pieces (default: 2), and close their gaps.",
            },
            "--overwrite": OVERWRITE,
        },
    )
    world_size = processes_to_start(options.processes) if is_custom(options.model) else 1
    if world_size > 1:
        return start_processes(["-P", "-m", "anyrank", "predict", *args], world_size)
    load_libraries()
    from .commands.predict import write_predictions

    message = write_predictions(options, **vars(extra))
    if message:
        print(message)
    return 0


def export(args: Sequence[str]) -> int:
    """Write a run's best weights as a file that works without anyrank: ONNX, or the model's own format."""
    options, extra = parse_command(
        args,
        command="export",
        description=export.__doc__,
        usage="RUN",
        shown={"out": "The file (default: one in the run's folder, such as model.onnx)."},
        extra={
            "--format": {
                "default": None,
                "help": "For an snn: snntorch, or nir for neuromorphic hardware. Other models have only onnx.",
            },
            "--overwrite": OVERWRITE,
        },
    )
    from .commands.export import export_model

    print(export_model(options, overwrite=extra.overwrite, file_format=extra.format))
    return 0


def report(args: Sequence[str]) -> int:
    """Write a run's report.html again, even while it trains or after it has failed."""
    parser = Parser("anyrank report", description=report.__doc__)
    parser.add_argument("run", metavar="RUN", type=Path)
    folder = parser.parse_args(args).run.expanduser()
    from .commands.report import write_report

    print(f"Wrote {write_report(folder)}")
    return 0


def compare(args: Sequence[str]) -> int:
    """Show the options in which runs differ beside their scores, and write one page with their curves."""
    parser = Parser("anyrank compare", description=compare.__doc__)
    parser.add_argument("runs", metavar="RUN", type=Path, nargs="+", help="A run's folder.")
    parser.add_argument("--out", type=Path, default=Path("compare.html"), help="The page (default: compare.html).")
    parsed = parser.parse_args(args)
    from .commands.compare import compare_runs

    print(compare_runs([folder.expanduser() for folder in parsed.runs], parsed.out.expanduser()))
    return 0


def run(args: Sequence[str]) -> Callable[[], None]:
    """Run a script that was written for one GPU on all of them, unchanged and with the same result."""
    from .commands.run_script import prepare_run

    return prepare_run(args, run.__doc__, _positive_int)


def check(args: Sequence[str]) -> int:
    """Find the multi-GPU faults of a training script, a notebook or a recipe, without a GPU."""
    from .commands.check import run_check

    return run_check(args, check.__doc__)


def verify(args: Sequence[str]) -> int:
    """Train a few steps on several numbers of processes and through a stop, and compare the results or their hashes."""
    usage = f"%(prog)s {MODEL_CHOICES} [options of anyrank train]"
    parser = Parser("anyrank verify", usage=usage, description=verify.__doc__)
    parser.add_argument(
        "--processes", type=int, nargs="+", default=[], metavar="N", help="Default: 1 2 3, or as far as there are GPUs."
    )
    known, rest = parser.parse_known_args(args)
    options = parse_model_first(parser, "verify", rest)
    load_libraries()
    from .verifying.comparison import find_mismatch
    from .verifying.gaps import TOLERANCE

    mismatch = find_mismatch(options, known.processes)
    agreement = "All runs have the same bits." if options.shards else f"All runs agree within {TOLERANCE:g}."
    print(mismatch or agreement)
    return int(mismatch is not None)


def _positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise ArgumentTypeError(f"expected a positive number, not {text!r}")
    return int(text)


def _bytes(text: str) -> int:
    """A card of "40 GB" has 40 GiB, so every unit counts in powers of 1024."""
    match = re.fullmatch(r"(\d+\.?\d*) ?(?:([KMGT])I?)?B?", text.upper())
    size = int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " ")) if match else 0
    if size < 2**20:
        raise ArgumentTypeError(f"expected a size such as 40G or 500M, not {text!r}")
    return size


COMMANDS: dict[str, Callable[[Sequence[str]], int | Callable[[], None]]] = {
    "run": run,
    "train": train,
    "estimate-memory": estimate_memory,
    "inspect": inspect,
    "eval": evaluate,
    "predict": predict,
    "export": export,
    "report": report,
    "compare": compare,
    "check": check,
    "verify": verify,
}


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    args = sys.argv[1:] if arguments is None else arguments
    parser = Parser("anyrank", description="One run, any number of processes.")
    parser.add_argument("--version", action="version", version=f"anyrank {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, parser_class=Parser)
    for name, command in COMMANDS.items():
        subparsers.add_parser(name, help=command.__doc__)

    exit_with_launcher()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A path that the locale cannot encode must not end a run.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # Otherwise every rank would echo another's failure.
    try:
        command = COMMANDS[parser.parse_args(args[:1]).command]
        with bad_input_as_usage_error():
            status = command(args[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # The output goes to a program that has read enough, such as `head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except RunError as error:
        exit_with_error(str(error), error.status)
    except KeyboardInterrupt:
        sys.exit(130)
    if callable(status):  # This is a user's script. However it ends, it ends as it would under Python.
        status()
        sys.exit(0)
    sys.exit(status)


def train_command() -> NoReturn:
    """The entry point of train.py."""
    main(["train", *sys.argv[1:]])
