"""Whether two jobs, or two ranks of one job, are really training the same run."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import TensorDataset

from ..batching.loader import MicroBatchDataset
from ..batching.sampler import MicroBatchSpec, evenly_spaced
from ..errors import UsageError, warn
from ..options import Options, Tag, flag
from ..recipe import Recipe, all_phases
from .run_folder import RunFolder
from .serialization import Checkpoint, load_newest_checkpoint

FINGERPRINTED_SAMPLES = 8

RunDescription = Mapping[str, Any]  # Checkpoints store it, so its keys and its fingerprints are format.


def describe_run(recipe: Recipe, options: Options) -> RunDescription:
    """Return what decides a run's result: the options that matter, the phases, and each split's size and contents."""
    harmless = options.tagged(Tag.MAY_CHANGE)
    return {
        "options": {name: value for name, value in options.stored().items() if name not in harmless},
        "data": _describe_data(recipe),
        "phases": [phase.name for phase in all_phases(recipe)],
    }


def find_checkpoint(folder: RunFolder, description: RunDescription) -> Checkpoint | None:
    """Return the checkpoint to resume from, or None if the run has yet to start."""
    checkpoint = load_newest_checkpoint(folder)
    if checkpoint is None:
        if folder.is_finished():
            raise UsageError(f"{folder.path} holds a finished run but no checkpoint. Choose another --out.")
        return None

    progress = checkpoint["progress"]
    for change in _allowed_changes(checkpoint["run"], description):
        note = f"{change} at step {progress['step']}."
        progress["changes"].append(note)
        warn(note)
    return checkpoint


def require_same_run(descriptions: list[RunDescription]) -> None:
    """Each machine reads its own copy of the options and the data, and those copies must match."""
    main = descriptions[0]
    for rank, other in enumerate(descriptions):
        differences = [*_changed_options(main, other).values(), *_changed_data(main["data"], other["data"])]
        if differences:
            raise UsageError(
                f"Between rank 0 and rank {rank}, {'; '.join(differences)}. "
                "Give every machine the same options and data."
            )


def held_out_changes(stored_data: Mapping[str, Any], recipe: Recipe) -> list[str]:
    """Return how the recipe's validation and test splits differ from those that a run has stored."""
    held_out = {split: summary for split, summary in stored_data.items() if split != "training"}
    return _changed_data(held_out, _describe_data(recipe))


def _allowed_changes(stored: RunDescription, current: RunDescription) -> list[str]:
    """Return the differences that a resumed run may have, and refuse any other."""
    changed = _changed_options(stored, current)
    refused = [text for name, text in changed.items() if name not in Options.tagged(Tag.WARN_IF_CHANGED)]
    if stored.get("phases", current["phases"]) != current["phases"]:
        refused.append(f"the phases changed from {', '.join(stored['phases'])} to {', '.join(current['phases'])}")
    if not refused:  # A changed option, such as the seed, may change the data too. The option is then the cause.
        refused = _changed_data(stored["data"], current["data"])
    if refused:
        raise UsageError(
            f"Cannot resume, since this would be another run: {'; '.join(refused)}. "
            "Undo that, or start afresh with another --out."
        )
    return list(changed.values())


def _changed_options(old: RunDescription, new: RunDescription) -> dict[str, str]:
    changed = {}
    for name, old_value in old["options"].items():
        new_value = new["options"].get(name)
        if old_value != new_value:
            changed[name] = f"{flag(name)} changed from {old_value} to {new_value}"
    return changed


def _changed_data(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    differences = []
    for split, (old_size, old_fingerprint) in old.items():
        new_size, new_fingerprint = new[split]
        if old_size != new_size:
            differences.append(f"the {split} data changed from {old_size} to {new_size} samples")
        elif old_fingerprint != new_fingerprint:
            differences.append(f"the contents of the {split} data changed")
    return differences


def _describe_data(recipe: Recipe) -> dict[str, list[Any]]:
    description = {}
    for split, dataset in (("training", recipe.train), ("validation", recipe.val), ("test", recipe.test)):
        description[split] = [0, ""] if dataset is None else [len(dataset), _fingerprint(dataset)]
    return description


def _fingerprint(dataset: Any) -> str:
    """Return a dataset's own `fingerprint`, or a hash of a whole TensorDataset, or else a hash of a few samples."""
    if hasattr(dataset, "fingerprint"):
        return str(dataset.fingerprint)

    digest = hashlib.blake2b(digest_size=12)
    if type(dataset) is TensorDataset:
        for tensor in dataset.tensors:
            digest.update(tensor.detach().cpu().double().contiguous().numpy().data)
        return digest.hexdigest()

    spec = MicroBatchSpec.from_indices(evenly_spaced(len(dataset), FINGERPRINTED_SAMPLES))
    samples = MicroBatchDataset(dataset, torch.float32, collate=list).__getitems__(spec).data
    for leaf in tree_leaves(samples):
        with suppress(TypeError, ValueError, RuntimeError):  # The leaf is neither a number nor an array.
            magnitude = torch.as_tensor(leaf).double().abs().sum()
            # Only three digits count, since transforms round differently from one machine to the next.
            digest.update(f"{magnitude:.3g} ".encode())
    return digest.hexdigest()
