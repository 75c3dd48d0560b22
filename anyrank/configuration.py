"""Merging the sources of options. Each of these overrides the ones before it:

1. the common defaults
2. the model's defaults
3. a stored run that is resumed or used, or the weights of --init
4. a --config file
5. flags, or the keywords of `anyrank.train`
"""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from .config.validation import check_options, check_value
from .config.values import read_spelling
from .custom.options import CustomOptions, is_custom, split_recipe_name
from .custom.trust import remember_consent, require_consent
from .recipes import MODEL_CHOICES, options_class
from .trainers import Options, Tag, UsageError
from .trainers.checkpoint.config_file import read_options
from .trainers.checkpoint.migrations import with_added_options
from .trainers.checkpoint.run_folder import newest_default_folder, run_folder_of, stored_options
from .trainers.options import flag, replace_aliases
from .zoo import ZOO


def options_from_keywords(keywords: Mapping[str, Any]) -> Options:
    given = _read_keywords(keywords)
    return resolve_options(merge_for_training(given), given_now=given)


def options_for_using(stored: Mapping[str, Any], keywords: Mapping[str, Any]) -> Options:
    """Like `merge_over_trained_run`, for keywords and for a run whose options have been read already."""
    given = _read_keywords(keywords)
    return resolve_options(_without_training_options(stored, given) | given, given_now=given)


def _read_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in keywords.items()}
    return with_config_file(replace_aliases(given))


def resolve_options(given: Mapping[str, Any], given_now: Collection[str] = ()) -> Options:
    """Check the merged options, fill in the defaults, and make paths absolute.

    `given_now` names those of them that come from the user, and not from a stored run.
    """
    if given.get("model") is None:
        raise UsageError(f"Say what to train with --model {MODEL_CHOICES}, or resume a run with --out and --resume.")
    options = check_options(options_class(str(given["model"])), given)
    options.note_given_now(given_now)
    if isinstance(options, CustomOptions) and options.resume:
        options.note_resumed_options(_options_of_resumed_run(given))

    changes: dict[str, Any] = {}
    if options.out:
        changes["out"] = options.out.expanduser()
    for name in options.tagged(Tag.PATH):
        if getattr(options, name):
            changes[name] = _absolute_if_it_exists(getattr(options, name))
    changes["model"] = _absolute_recipe(options.model)
    return options.model_copy(update=changes)


def _absolute_if_it_exists(value: Any) -> Any:
    """Anything else may be the name of a dataset."""
    return str(_path(value).absolute()) if value and _path(value).exists() else value


def _absolute_recipe(model: str) -> str:
    if not is_custom(model):
        return model
    file, function = split_recipe_name(model)
    return f"{file}:{function}" if file else model


def _resumes(given: Mapping[str, Any]) -> bool:
    return check_value("resume", given.get("resume") or False, bool)


def with_config_file(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flags on top of the options in their --config file."""
    given = dict(flags)
    config_file = given.pop("config", None)
    if config_file:
        given = read_options(_path(config_file)) | given
    for name in given.keys() & {"init", "out"}:  # Merging follows these paths before the options are checked.
        given[name] = read_spelling(given[name], Path | None)
    return given


def merge_for_training(flags: dict[str, Any]) -> dict[str, Any]:
    given = _merge_over_resumed_run_or_weights(flags)
    return _split_of_initial_weights(given) | given


def _split_of_initial_weights(given: Mapping[str, Any]) -> dict[str, Any]:
    """A run with --init must not validate on what its weights were trained on, so it takes that run's split over."""
    earlier = options_beside(_path(given["init"])) if given.get("init") else {}
    if not earlier or (_resumes(given) and _options_of_resumed_run(given)):
        return {}
    split = {"split_seed": earlier.get("split_seed") or earlier.get("seed")}

    model = str(given.get("model"))
    sources = options_class(str(earlier.get("model"))).tagged(Tag.PATH) - {"init"}
    has_same_data = _absolute_recipe(model) == earlier.get("model")
    has_same_data &= all(_absolute_if_it_exists(given.get(name)) == earlier.get(name) for name in sources)
    if has_same_data and not given.keys() & {"val_fraction", "fold"}:
        split |= {name: earlier[name] for name in ("val_fraction", "fold", "group") if name in earlier}
    return split


def _merge_over_resumed_run_or_weights(flags: dict[str, Any]) -> dict[str, Any]:
    given = with_config_file(flags)
    stored = {}
    if _resumes(given):
        if given.get("model") and not given.get("out"):
            model = str(given["model"])
            given["out"] = newest_default_folder(options_class(model)(model=model).name)
        stored = _options_of_resumed_run(given)
    if given.get("out") and given.get("model"):
        remember_consent(_absolute_recipe(str(given["model"])), _path(given["out"]))
    elif stored:
        require_consent(str(stored.get("model")), _path(given["out"]))
    return (stored or _options_implied_by_weights(given)) | given


def merge_over_trained_run(flags: dict[str, Any]) -> dict[str, Any]:
    """For the commands that use trained weights. The run's options are the defaults, except those of its training."""
    given = _merge_over_resumed_run_or_weights(flags)
    stored = options_beside(_path(given.get("init")))
    model = given.get("model")
    if model is not None and model != stored.get("model") and not is_custom(str(model)):
        stored = {}
    if model is None and stored:
        require_consent(str(stored.get("model")), run_folder_of(_path(given["init"])) or Path())
    return _without_training_options(stored, given) | given


def _without_training_options(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    stored = dict(stored)
    model = given.get("model") or stored.get("model")
    cls = ZOO[model].options_class if model in ZOO else Options
    dropped = cls.tagged(Tag.TRAINING_ONLY)
    if stored.get("precision") != "fp64":
        stored["precision"] = "fp32"
    if cls.names_other_data(given):
        dropped |= cls.tagged(Tag.DATA_SPECIFIC)
        if not cls.splits_other_data(stored | dict(given)):
            stored["val_fraction"] = 0
    return {name: value for name, value in stored.items() if name not in dropped}


def options_beside(weights: Path) -> dict[str, Any]:
    """Return the options of the run that a folder, or one of a run's own files of weights, belongs to."""
    folder = run_folder_of(weights)
    return stored_options(folder) if folder else {}


def _options_of_resumed_run(given: Mapping[str, Any]) -> dict[str, Any]:
    if not given.get("out"):
        return {}
    stored = stored_options(_path(given["out"]))
    if stored and given.get("model"):
        # A recipe's file may move, so only the names of the functions are compared.
        _, given_name = split_recipe_name(str(given["model"]))
        _, stored_name = split_recipe_name(str(stored.get("model")))
        if given_name != stored_name:
            raise UsageError(
                f"Cannot resume: {given['out']} holds a run of {stored.get('model')}, not {given['model']}."
            )
    return stored


def _options_implied_by_weights(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that shaped the weights of --init, from their header or else from their shapes."""
    if not given.get("init"):
        return {}
    from .trainers.checkpoint.weights import read_weights  # This loads torch, which --help does without.

    weights = read_weights(_path(given["init"]))
    model = given.get("model") or weights.options.get("model")
    if model not in ZOO:
        return {}
    trained_model = weights.options.get("model", model)
    if trained_model != model:
        raise UsageError(f"{given['init']} holds the weights of {trained_model}, not {model}. Leave out --model.")

    cls = ZOO[model].options_class
    stored = with_added_options(weights.options)
    implied = {name: value for name, value in stored.items() if name in cls.tagged(Tag.SHAPES_NETWORK)}
    if not implied:
        with suppress(KeyError, IndexError):  # These are another model's weights, as loading them will say.
            implied = ZOO[model].load().options_from_weights(weights.tensors)
    implied |= cls.implied_by_facts(weights.facts)

    for name in cls.tagged(Tag.IN_STATE_DICT) & implied.keys() & given.keys():
        asked = getattr(check_options(cls, {"model": model, name: given[name]}), name)
        if asked != implied[name]:
            raise UsageError(
                f"{flag(name)} is {implied[name]} in {given['init']}, whose weights hold it. Leave it out."
            )
    return implied


def _path(value: object) -> Path:
    return Path(str(value)).expanduser()
