"""The labelled lines that a job prints when it starts, and when it ends."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..batching.sampler import make_splitter
from ..batching.stream import length_of
from ..batching.stream_loader import StreamLoader
from ..checkpoint.run_folder import REPORT
from ..distributed.context import DistributedContext
from ..distributed.ranks import local_world_size
from ..trainer import Trainer
from .console import format_scores


def describe_job(trainer: Trainer, device_name: str, folder: Path) -> dict[str, str]:
    recipe = trainer.recipe
    options = trainer.options
    distributed = trainer.distributed
    splits = {"train": recipe.train, "val": recipe.val, "test": recipe.test}
    parameter_count = sum(parameter.numel() for parameter in recipe.model.parameters())
    epochs = {phase.name: phase.epochs or options.epochs for phase in trainer.phase.all}
    epochs_text = ", ".join(f"{count} {name}" if recipe.phases else str(count) for name, count in epochs.items())
    steps_per_epoch = trainer.phase.steps_per_epoch
    steps_text = f"{steps_per_epoch} steps each" if steps_per_epoch else "each to the end of the stream"
    resumed_text = f", resumed at step {trainer.progress.step}" if trainer.progress.step else ""
    parts = trainer.train_loader.num_parts if isinstance(trainer.train_loader, StreamLoader) else 1
    return {
        "model": f"{options.title}, {parameter_count:,} parameters",
        "data": recipe.description,
        "samples": ", ".join(f"{_size_text(dataset)} {name}" for name, dataset in splits.items() if dataset),
        "epochs": f"{epochs_text}; {steps_text}, in batches of {options.batch_size}",
        "ranks": f"{distributed.world_size} x {device_name}, {distributed.threads} thread(s) each, {options.precision}",
        "per rank": f"{_samples_text(trainer)}, {trainer.train_loader.workers} loader worker(s)",
        "stream": f"read in {parts} parts, which the ranks share out" if parts > 1 else "",
        "shards": _shards_text(options.shards, distributed),
        "folder": f"{folder}{resumed_text}",
    }


def describe_results(trainer: Trainer, summary: Mapping[str, Any], folder: Path) -> dict[str, str]:
    status = summary["status"]
    progress_text = f"at step {summary['steps']}, after {summary['seconds']:.0f} s"
    if summary["samples_per_s"]:
        progress_text += f", at {summary['samples_per_s']:.0f} samples/s"
    val_text = format_scores(summary["val"])
    if val_text and status == "done" and summary["best_epoch"]:
        when = f"step {summary['best_step']}" if trainer.options.val_every else f"epoch {summary['best_epoch']}"
        val_text += f" (best weights, {when}; {trainer.recipe.monitor} here chose them, so it is optimistic)"

    lines = {
        status: progress_text,
        "val": val_text,
        "test": format_scores(summary["test"]),
        "sha256": summary.get("weights_sha256", ""),
        "memory": f"peak {', '.join(f'{peak:.0f}' for peak in summary['peak_memory_mib'])} MiB",
        "report": str(folder / REPORT),
    }
    if status != "done":
        world_size = trainer.distributed.world_size
        machines = 1 if trainer.distributed.is_single_machine else max(2, world_size // local_world_size())
        lines["resume"] = trainer.options.how_to_resume(folder, world_size, machines)
    return lines


def _size_text(dataset: Any) -> str:
    length = length_of(dataset)
    return "streamed" if length is None else f"{length:,}"


def _samples_text(trainer: Trainer) -> str:
    """Say how many samples a rank runs at once."""
    options = trainer.options
    world_size = trainer.distributed.world_size
    splitter = make_splitter(options.batch_size, options.accumulate, options.shards, world_size)
    splitter = splitter.limited_to(trainer.savings.micro_batch_limit(training=True))
    samples = None if trainer.recipe._batching.sampler else length_of(trainer.recipe.train)
    rows = np.arange(min(options.batch_size, samples or options.batch_size))
    specs = list(splitter.split(rows, rows))
    sizes = [len(spec.indices) for spec in specs if not spec.is_padding]
    text = f"{min(sizes)} to {max(sizes)}" if min(sizes) < max(sizes) else str(max(sizes))
    idle = sum(all(spec.is_padding for spec in specs[rank::world_size]) for rank in range(world_size))
    idle_text = f" ({idle} of {world_size} ranks get none and are idle: raise --batch-size)" if idle else ""
    return f"{text} sample(s) at a time{idle_text}"


def _shards_text(shards: int | None, distributed: DistributedContext) -> str:
    if not shards:
        return ""
    processes = min(shards, distributed.cores * distributed.world_size)
    if distributed.device.type == "cpu" and processes > distributed.world_size:
        return f"{shards} in each batch; --processes {processes} would use more cores, and give the same bits"
    return f"{shards} in each batch"
