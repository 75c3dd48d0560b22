"""Opening what an earlier release has stored. No other file knows of older runs.

Format version 2 differs from version 1 in these ways:

- A run holds no secret, and an option that had no effect is stored as null.
- It holds its recipe's source, its optimizers' settings, and checksums of its weights and of its data's columns.
- Version 1 trained, split or scored some recipes and some data wrongly. Such a run goes on in the corrected way, and
  says so once.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..options import Options, Tag
from ..privacy import without_secrets

if TYPE_CHECKING:  # Reading a config.yaml must not wait for torch.
    from torch import nn

    from ..recipe import Recipe

# What a zoo model did before it had an option. A run or a file of weights that lacks the option gets this value.
# An option needs no entry if its default always does what the model did without it.
ADDED_OPTIONS: dict[str, dict[str, Any]] = {
    "barlow": {"itk": False},
    "hebbian": {
        "preset": "quick",
        "layers": [],
        "dropout": 0.0,
        "freeze_batchnorm": False,
        "probe_every": 10,
        "hebbian_schedule": "linear",
        "min_hebbian_steps": 0,
        "min_readout_steps": 0,
    },
    "snn": {"coding": "events"},
    "uvae": {"depth": 4, "equalize_deep": True, "ignore_index": ["none"], "mixture": 0},
}
REMOVED_OPTIONS = ("skip_absent_classes",)
# Version 1 stored these defaults even for a recipe that brings its own optimizer, schedule or epochs.
DEFAULTS_STORED_UNUSED = {"optimizer": "adam", "weight_decay": "0.0", "schedule": "constant", "epochs": "10"}
# Its findings had a kind and no id. Words of the message tell the rules of a kind apart, and "" stands for any other.
IDS_OF_KINDS = {
    "coupling": {
        "With class weights": "weighted-mean",
        "The collate draws": "coupled-collate",
        "Padding, or another": "unmasked-padding",
        "not plain sums": "coupled-statistics",
        "": "coupling",
    },
    "randomness": {
        "A fused GPU kernel": "fused-dropout",
        "did not come up": "late-draw",
        "loads differently": "unrepeatable-data",
        "": "unkeyed-draw",
    },
    "state": {"between shards": "shard-changes-parameter", "drift apart": "changed-by-forward", "": "carried-state"},
    "randomness or state": {
        "with every shard": "shard-changes-variable",
        "A shard's result": "shard-order",
        "": "unrepeatable-result",
    },
    "batch size": {"": "single-sample"},
    "collective": {"": "shard-collective"},
    "crash": {"": "crash"},
}


def with_added_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Complete the options that are stored in a config.yaml, in a checkpoint or with weights."""
    return ADDED_OPTIONS.get(str(options.get("model")), {}) | dict(options)


def migrate_summary(summary: dict[str, Any]) -> dict[str, Any]:
    return {"changes": []} | summary


def migrate_config(options: Mapping[str, Any], version: int) -> dict[str, Any]:
    """Return the options of a config.yaml, which are still text, as this release would have stored them."""
    options = _with_calibrate(with_added_options(options))
    if version > 1:
        return options
    for name in REMOVED_OPTIONS:
        options.pop(name, None)
    is_own_recipe = ":" in str(options.get("model"))
    if is_own_recipe:
        options.setdefault("drop_last", "false")
        for name, default in DEFAULTS_STORED_UNUSED.items():
            if options.get(name) == default:
                options[name] = None  # Where the option has an effect, null stands for its default.
    return options


def _with_calibrate(options: Mapping[str, Any]) -> dict[str, Any]:
    """--rehearse used to turn on the calibration too."""
    return {"calibrate": options.get("rehearse", False), **options}


def migrate_checkpoint(
    checkpoint: dict[str, Any],
    recipe: "Recipe",
    options: Options,
    description: Mapping[str, Any],
    *,
    steps_per_epoch: int | None,
    has_init: bool,
) -> list[str]:
    """Change a checkpoint in place, so that the run with these `options` and this `description` can go on from it.

    Returns what to tell the user.
    """
    run = checkpoint["run"]
    notes = []
    if checkpoint["format_version"] == 1:
        _fill_in_missing(checkpoint, description, steps_per_epoch)
        notes += _migrate_options(run, recipe)
        notes += _correct(checkpoint, recipe, description, has_init=has_init)
    _migrate_stream(checkpoint["loader"])
    run["options"] = _decisive_options(run["options"], options)
    return notes


def _migrate_stream(state: dict[str, Any]) -> None:
    """A stream used to be read undivided, with a seed for every sample. Such a run goes on in that way."""
    if "python_state" in state:
        state["python_states"] = [state.pop("python_state")]
        state["always_seeds"] = True
        state["bookmark"] = {"round": 0, "position": 0, "marks": []}


def _decisive_options(stored: Mapping[str, Any], options: Options) -> dict[str, Any]:
    """Return the options that now decide a result. The run may lack some of them, and may have counted others."""
    fields = type(options).model_fields | Options.model_fields
    defaults = {name: field.default for name, field in fields.items()}
    complete = defaults | _with_calibrate(with_added_options(stored))
    harmless = options.tagged(Tag.MAY_CHANGE) | options.tagged(Tag.NOT_STORED)
    return {name: value for name, value in complete.items() if name not in harmless}


def _correct(
    checkpoint: dict[str, Any], recipe: "Recipe", description: Mapping[str, Any], *, has_init: bool
) -> list[str]:
    of_data = _corrections_of_data(recipe)
    if of_data:
        checkpoint["run"]["data"] = description["data"]  # Its old fingerprints no longer apply.
    corrections = of_data + _corrections_of_training(checkpoint, recipe, has_init=has_init)
    if not corrections:
        return []
    progress = checkpoint["progress"]
    progress["has_outdated_scores"] = True
    return [
        f"An earlier release began this run, which goes on from step {progress['step']} with corrections. "
        + " ".join(corrections)
    ]


def _fill_in_missing(checkpoint: dict[str, Any], description: Mapping[str, Any], steps_per_epoch: int | None) -> None:
    """Version 1 gained these entries one by one."""
    for name in ("loader", "datasets", "schedules", "python_state", "optimizer_settings", "later_optimizers", "frozen"):
        checkpoint.setdefault(name, {})
    checkpoint.setdefault("callbacks", [])
    checkpoint.setdefault("hooks", {})
    checkpoint["schedules"].setdefault("plateau_scores", [])
    if "optimizer" in checkpoint:
        checkpoint.setdefault("groups", [])
        for name in ("optimizer_fields", "optimizer_attributes", "wrapped_optimizers"):
            checkpoint.setdefault(name, {})
    checkpoint["run"].setdefault("phases", description["phases"])
    checkpoint["run"].setdefault("sampler", None)
    checkpoint["run"].setdefault("environment", {})

    progress = checkpoint["progress"]
    findings = progress.get("findings", {}).items()
    progress["findings"] = {_key_with_id(key, text): text for key, text in findings}
    if progress.get("phase_start") is None:
        phase_steps = progress["phase_epoch"] * (steps_per_epoch or 0) + progress["batch"]
        progress["phase_start"] = progress["step"] - phase_steps
    if progress.get("validations_since_best") is None and progress["best_epoch"] is not None:
        progress["validations_since_best"] = progress["epoch"] - progress["best_epoch"]  # It validated once an epoch.


def _key_with_id(key: str, text: str) -> str:
    """Version 1 kept a finding under "KIND at LOCATION", or under the name of a tensor that differs between ranks."""
    kind, is_located, location = key.partition(" at ")
    if not is_located:
        return f"replicas at {key}"
    rule = next(rule for words, rule in IDS_OF_KINDS[kind].items() if words in text)
    return f"{rule} at {location}"


def _migrate_options(run: dict[str, Any], recipe: "Recipe") -> list[str]:
    stored = {name: value for name, value in run["options"].items() if name not in REMOVED_OPTIONS}
    run["options"] = without_secrets(stored) | dict(recipe._unused_options)

    notes = []
    if without_secrets(stored) != stored:
        notes.append(
            "An earlier release has stored a secret with this run. It is left out from now on, but older checkpoints "
            "and wandb's files still hold it, so revoke it."
        )
    ignored = [
        f"{name} {stored[name]}"
        for name, unused in recipe._unused_options.items()
        if stored.get(name) not in (None, unused) and str(stored[name]) != DEFAULTS_STORED_UNUSED.get(name)
    ]
    if ignored:
        notes.append(f"An earlier release has recorded options that never had an effect: {', '.join(ignored)}.")
    return notes


def _corrections_of_data(recipe: "Recipe") -> list[str]:
    corrections = list(recipe._corrections)
    batching = recipe._batching
    if not batching.shuffle:
        corrections.append("The training samples keep the order of their DataLoader, which does not shuffle.")
    if batching.validates_like_test:
        corrections.append("The validation samples are no longer augmented.")
    return corrections


def _corrections_of_training(checkpoint: dict[str, Any], recipe: "Recipe", *, has_init: bool) -> list[str]:
    corrections = list(recipe._corrections_of_rules)
    if any(collate != recipe.collate for collate in recipe._batching.held_out_collates.values()):
        corrections.append("Each split has the collate function of its own DataLoader.")
    if recipe.monitor == "final_loss":
        corrections.append("The best weights are chosen by the loss as it is at the end of its schedule.")

    woken = {name: part for name, part in recipe._modes.frozen.items() if _depends_on_mode(part)}
    if woken:
        corrections.append(f"The frozen {' and '.join(woken)} stays in eval mode.")
    if not has_init:  # Otherwise the statistics came from a file, and not from the recipe.
        _restore_statistics(checkpoint, woken)
    return corrections


def _depends_on_mode(part: "nn.Module") -> bool:
    names = [type(module).__name__ for module in part.modules()]
    return any("Drop" in name or "BatchNorm" in name or "InstanceNorm" in name for name in names)


def _restore_statistics(checkpoint: dict[str, Any], parts: Mapping[str, "nn.Module"]) -> None:
    """Version 1 has overwritten the running statistics of these parts. The recipe has just built them afresh."""
    for prefix, part in parts.items():
        for name, buffer in part.named_buffers(prefix):
            for weights in (checkpoint["model"], checkpoint.get("best"), checkpoint.get("ema")):
                if weights and name in weights and name.endswith(("running_mean", "running_var", "batches_tracked")):
                    weights[name] = buffer.to("cpu", copy=True)
