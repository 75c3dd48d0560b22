"""Whether two jobs, or two ranks of one job, are really training the same run."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..batching.loader import SAME_ON_ALL_RANKS
from ..batching.loaders import count_steps_per_epoch
from ..batching.samples import rough_checksum
from ..batching.splits import streams_of
from ..distributed.context import DistributedContext
from ..errors import UsageError, another_run, warn
from ..options import Options, Tag, flag
from ..privacy import HIDDEN
from ..progress import Progress
from ..recipe import Phase, Recipe, all_phases
from .environment import environment_changes
from .fingerprints import DataDescription, data_changes, describe_splits
from .migrations import migrate_checkpoint
from .recipe_source import describe_edits, read_source
from .run_folder import BEST_WEIGHTS, CHECKPOINTS, LAST_WEIGHTS, RunFolder, stored_options
from .serialization import Checkpoint, load_newest_checkpoint

RunDescription = Mapping[str, Any]  # Checkpoints store it, so its keys and its fingerprints are format.


class Resumption(NamedTuple):
    checkpoint: Checkpoint
    kept_options: dict[str, Any]  # These stay as the run has stored them, whatever was given now.
    changed_options: dict[str, str]  # A few words on each, by its name.
    notes: list[str]  # What else has changed.
    is_done: bool


def describe_run(
    recipe: Recipe, options: Options, data: DataDescription, environment: Mapping[str, str]
) -> RunDescription:
    """Return what decides a run's result: the options that matter, the phases, and each split's size and contents."""
    sampler = recipe._batching.sampler
    harmless = options.tagged(Tag.MAY_CHANGE)
    return {
        "options": {name: value for name, value in options.stored().items() if name not in harmless},
        **data,
        "phases": [_describe_phase(phase) for phase in all_phases(recipe)],
        "sampler": sampler.order(0).checksum if sampler else None,
        "environment": dict(environment),  # It is empty without --shards.
    }


def _describe_phase(phase: Phase) -> str:
    if not phase.updates:
        return phase.name
    return f"{phase.name} ({' and '.join(update.name for update in phase.updates)})"


def find_checkpoint(
    folder: RunFolder, recipe: Recipe, description: RunDescription, options: Options
) -> Resumption | None:
    """Return the checkpoint to resume from and what has changed since, or None if the run has yet to start."""
    checkpoint, damaged = load_newest_checkpoint(folder)
    if checkpoint is None:
        _require_nothing_to_lose(folder, damaged)
        return None
    init = stored_options(folder.path).get("init")
    steps_per_epoch = count_steps_per_epoch(recipe, options)
    notes = migrate_checkpoint(
        checkpoint, recipe, options, description, steps_per_epoch=steps_per_epoch, has_init=bool(init)
    )
    stored = checkpoint["run"]
    changed_options = _allowed_changes(stored, description)
    for file, cause in damaged.items():  # They are renamed, so that they cannot crowd intact ones out.
        renamed = file.rename(file.with_suffix(".damaged"))
        warn(f"The checkpoint {file} is damaged ({cause}). It is now {renamed.name}; trying the one before.")

    new_environment = " and ".join(environment_changes(stored["environment"], description["environment"]))
    step = checkpoint["progress"]["step"]
    if new_environment:
        notes.append(f"The bits may differ from those of an unbroken run, since {new_environment} at step {step}.")

    kept_options = {"init": init}  # Another --init would not be read.
    epochs = [phase.epochs or options.epochs for phase in all_phases(recipe)]
    if Progress(**checkpoint["progress"]).is_done(epochs, options.patience):
        if changed_options:
            warn(
                f"The run is done, so it keeps its options, although {'; '.join(changed_options.values())}. To train "
                "on, give it more --epochs, or start another run from its weights with --init."
            )
        kept_options |= {name: stored["options"][name] for name in changed_options}
        return Resumption(checkpoint, kept_options, {}, notes, is_done=True)

    edits = describe_edits(read_source(folder.path), recipe._source)
    if edits:
        notes.append(f"The recipe was edited at step {step}: {edits}.")
    return Resumption(checkpoint, kept_options, changed_options, notes, is_done=False)


def _require_nothing_to_lose(folder: RunFolder, damaged: Mapping[Path, str]) -> None:
    """Without a checkpoint the run would start at step 0. That is right only if it has never saved anything."""
    weights = [folder.path / name for name in (LAST_WEIGHTS, BEST_WEIGHTS) if (folder.path / name).exists()]
    has_checkpoint_files = any((folder.path / CHECKPOINTS).glob("step-*"))
    if not weights and not has_checkpoint_files and folder.status() not in ("done", "paused", "stopped"):
        return

    run = "a finished run" if folder.status() == "done" else "a run"
    message = f"{folder.path} holds {run} but no checkpoint that is intact, so it cannot resume. Nothing was changed."
    for file, cause in damaged.items():
        message += f"\n  {file} is damaged ({cause})."
    source = shlex.quote(str(weights[0])) if weights else "WEIGHTS"
    raise UsageError(
        f"{message}\nTo train on from saved weights, start a new run with --init {source} and another --out. "
        "To start afresh, choose another --out."
    )


def require_same_run(
    description: RunDescription, recipe: Recipe, options: Options, distributed: DistributedContext
) -> None:
    """Each rank builds its own copy of the options and the data, and those copies must match."""
    # A fingerprint leaves text out, since a file's name may change on resuming. Between the ranks, text counts too.
    heads = [rough_checksum(stream.examples.samples) for stream in streams_of(recipe)]
    gathered = distributed.all_gather_object((description, heads))

    # The default of a recipe function's parameter may differ for good reason, as a temporary folder does.
    compared = type(options).model_fields.keys() | options.model_fields_set
    main, main_heads = gathered[0]
    for rank, (other, other_heads) in enumerate(gathered):
        changed_options = [text for name, text in _changed_options(main, other).items() if name in compared]
        differences = changed_options + _changed_samples(main, other)
        if not differences and other_heads != main_heads:
            differences.append("the first samples of a stream changed")
        if not differences:
            continue

        message = f"Between rank 0 and rank {rank}, {'; '.join(differences)}."
        message += " Give every machine the same options and data."
        if heads or main["sampler"] or not changed_options:
            message += f" {SAME_ON_ALL_RANKS}"
        location = distributed.collectives.rank_asked_at
        if location and not changed_options:
            message += f"\nThe split may begin at {location}: {location.source}"
        raise UsageError(message)


def require_same_samples(dataset: Any, distributed: DistributedContext) -> None:
    """For a dataset that is not the recipe's, and that each rank has made for itself."""
    if distributed.world_size > 1:
        main, *others = distributed.all_gather_object(describe_splits({"given": dataset}))
        if any(data_changes(main, other) for other in others):
            raise UsageError(f"The ranks were given different samples. {SAME_ON_ALL_RANKS}")


def held_out_changes(stored_data: Mapping[str, Any], data: DataDescription) -> list[str]:
    """Return how the validation and test splits differ from those that a run has stored with its weights."""
    held_out = {split: summary for split, summary in stored_data.items() if split != "training"}
    return data_changes({"data": held_out}, data)


def _allowed_changes(stored: RunDescription, current: RunDescription) -> dict[str, str]:
    """Return the options that have changed, if a resumed run may differ in those. Refuse any other difference."""
    changed = _changed_options(stored, current)
    refused = [text for name, text in changed.items() if name not in Options.tagged(Tag.WARN_IF_CHANGED)]
    if stored["phases"] != current["phases"]:
        refused.append(f"the phases changed from {', '.join(stored['phases'])} to {', '.join(current['phases'])}")
    if not refused:  # A changed option, such as the seed, may change the data too. The option is then the cause.
        refused = _changed_samples(stored, current)
    if refused:
        raise another_run(refused)
    return changed


def _changed_options(old: RunDescription, new: RunDescription) -> dict[str, str]:
    changed = {}
    for name, old_value in old["options"].items():
        new_value = new["options"].get(name)
        if old_value != new_value and HIDDEN not in (old_value, new_value):
            changed[name] = f"{flag(name)} changed from {old_value} to {new_value}"
    return changed


def _changed_samples(old: RunDescription, new: RunDescription) -> list[str]:
    differences = data_changes(old, new)
    if not differences and old["sampler"] != new["sampler"]:
        differences.append("the order that the sampler gives changed")
    return differences
