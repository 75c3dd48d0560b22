"""`anyrank estimate-memory`: its report, as text or as JSON."""

import json
import os
import shlex
import sys
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from itertools import islice
from typing import Any

from ..estimating.advice import Advisor, Way, allowance, needed_bytes
from ..estimating.estimator import Estimator
from ..recipes import bad_input_as_usage_error
from ..trainers import Options, RunError, UsageError
from ..trainers.locations import error_location
from ..trainers.memory.advice import format_bytes
from ..trainers.options import ALIASES, flag

Report = dict[str, Any]

SHOWN_LAYERS = 5
TITLES = {
    "optimizer_state": "optimizer state",
    "anyrank_copies": "anyrank's own copies",
    "cuda_context": "the CUDA context",
    "cublas_workspaces": "cuBLAS's workspaces",
    "nccl": "NCCL's buffers",
}
UNKNOWN = (
    "It cannot know cuDNN's workspaces, the true fragmentation, or the size of the CUDA context on your card. "
    "The allowance is an assumption, and the estimate has not been compared with a real card."
)


def estimate_memory(options: Options, args: Sequence[str], memory: int | None, *, as_json: bool) -> int:
    """`args` are the command's own, from which the advice is made. Returns the exit status."""
    with _printing_to_stderr(), _explaining_failures():
        report = _make_report(options, args, memory)
    print(json.dumps(report, indent=2) if as_json else "\n".join(_lines_of(report)))
    return int(memory is not None and report["command"] is None)


def _make_report(options: Options, args: Sequence[str], memory: int | None) -> Report:
    estimator = Estimator(options)
    estimate = estimator.estimate()
    peak = estimate.peak
    notes = list(estimate.remarks)
    samples = len(estimator.recipe.train)
    if samples < estimate.options.batch_size:
        notes.append(f"The training split has only {samples} samples, so no batch is larger than that.")
    layers = islice(peak.layers.items(), SHOWN_LAYERS)
    report = {
        "peak_bytes": peak.total,
        "peak_at": peak.moment,
        "parts": peak.parts,
        "layers": [{"name": name or "(the model itself)", "bytes": size} for name, size in layers],
        "allowance": allowance(estimate),
        "needed_bytes": needed_bytes(estimate),
        "processes": options.processes or 1,
        "batch_size": estimate.options.batch_size,
        "precision": options.precision or "fp32",
    }
    if memory is not None:
        advisor = Advisor(estimator, estimate, memory)
        ways = [_describe(way, args) for way in advisor.ways_to_fit()]
        largest = advisor.largest_batch()
        if largest == advisor.largest_batch_tried:
            reason = "is the whole training split" if largest == samples else "fits, and no larger one was tried"
            notes.append(f"A batch of {largest} {reason}.")
        report |= {
            "memory_bytes": memory,
            "fits": needed_bytes(estimate) <= memory,
            "command": ways[0]["command"] if ways else None,
            "ways": ways,
            "largest_batch_size": largest or None,
        }
    return report | {"notes": [*notes, UNKNOWN]}


def _describe(way: Way, args: Sequence[str]) -> Report:
    added = []
    for name, value in way.changes.items():
        added += [flag(name if value else f"no_{name}")] if isinstance(value, bool) else [flag(name), str(value)]
    kept = _without_flags(args, ["memory", "format", *way.changes])
    return {
        "command": shlex.join(["anyrank", "train", *kept, *added]),
        "changes": way.changes,
        "keeps_result": way.keeps_result,
        "peak_bytes": way.estimate.peak.total,
        "needed_bytes": needed_bytes(way.estimate),
    }


def _without_flags(args: Sequence[str], names: Sequence[str]) -> Iterator[str]:
    """Leave out these options in any spelling, each with its value."""
    is_left_out = False
    for arg in args:
        if arg.startswith("--"):
            name = arg[2:].partition("=")[0].replace("-", "_").removeprefix("no_")
            is_left_out = ALIASES.get(name, name) in names
        if not is_left_out:
            yield arg


def _lines_of(report: Report) -> Iterator[str]:
    def rows(sizes: dict[str, int]) -> Iterator[str]:
        for name, size in sizes.items():
            yield f"  {format_bytes(size):>11}  {name}"

    def titled(sizes: dict[str, int]) -> dict[str, int]:
        return {TITLES.get(name, name): size for name, size in sizes.items()}

    yield f"A global batch of {report['batch_size']} in {report['precision']}, on {report['processes']} GPU(s)."
    yield f"\nEach GPU's peak is {format_bytes(report['peak_bytes'])}, during {report['peak_at']}:"
    yield from rows(titled(report["parts"]))
    yield "\nThese layers hold the most at that moment:"
    yield from rows({layer["name"]: layer["bytes"] for layer in report["layers"]})
    yield f"\nEach GPU needs {format_bytes(report['needed_bytes'])}, with this allowance:"
    yield from rows(titled({name: size for name, size in report["allowance"].items() if size}))
    if "memory_bytes" in report:
        yield from _advice_of(report)
    yield ""
    for note in report["notes"]:
        yield textwrap.fill(note, 100, break_long_words=False, break_on_hyphens=False)


def _advice_of(report: Report) -> Iterator[str]:
    memory = format_bytes(report["memory_bytes"])
    ways = report["ways"]
    yield f"\nThat fits in {memory}." if report["fits"] else f"\nThat does not fit in {memory}."
    if report["memory_bytes"] <= sum(report["allowance"].values()) - report["allowance"]["fragmentation"]:
        yield "The allowance alone fills such a card, whatever the model is."
    elif not ways:
        yield "No way to make it fit was found. Choose a smaller model, smaller samples or a larger card."
    elif not ways[0]["keeps_result"] or "processes" in ways[0]["changes"]:
        yield "No flag makes it fit on these GPUs with the same result."
    for way in ways:
        effect = "keeps the result" if way["keeps_result"] else "changes the result"
        yield f"This needs {format_bytes(way['needed_bytes'])}, and {effect}:\n  {way['command']}"
    largest = report["largest_batch_size"]
    yield f"With the options as given, {f'the largest --batch-size is {largest}' if largest else 'no batch fits'}."


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """A recipe may print, even from C or from another process."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


@contextmanager
def _explaining_failures() -> Iterator[None]:
    try:
        with bad_input_as_usage_error():
            yield
    except RunError:
        raise
    except Exception as error:
        location = error_location(error)
        raise UsageError(
            f"{f'{location}: ' if location else ''}The recipe has failed with {type(error).__name__}: {error}\n"
            "It has to run on a CPU to be estimated. `anyrank train` with --max-steps 1 shows the traceback."
        ) from error
