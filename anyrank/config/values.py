"""How the values of options are written: in flags, in YAML files and by wandb's sweeps."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import yaml
from pydantic import TypeAdapter

SCALAR_TYPES = (bool, int, float, str, Path)  # bool comes before int, since a bool is an int too.
SEQUENCE_TYPES = (list, tuple, Sequence)
WORDS_FOR_NONE = ("None", "null")


def alternatives(annotation: Any) -> list[Any]:
    """Return the members of a union, or else the type itself, without any `Annotated` around them."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return alternatives(get_args(annotation)[0])
    if origin in (Union, UnionType):
        return [member for inner in get_args(annotation) for member in alternatives(inner)]
    return [annotation]


def is_supported(annotation: Any) -> bool:
    """Whether a value of this type can be written as a flag: it is one plain value, or a flat sequence of such."""
    for member in alternatives(annotation):
        if _is_sequence(member):
            if not get_args(member) or not all(map(_is_scalar, _item_types(member))):
                return False
        elif not _is_scalar(member):
            return False
    return True


def takes_many(annotation: Any) -> bool:
    return any(map(_is_sequence, alternatives(annotation)))


def type_of(value: Any) -> Any:
    """Return the annotation that a simple default implies, or None."""
    if isinstance(value, Enum):
        return type(value)
    if type(value) in (list, tuple):
        item_types = {type_of(item) for item in value}
        if item_types == {int, float}:
            item_types = {float}
        if len(item_types) != 1 or None in item_types:
            return None
        item_type = item_types.pop()
        return list[item_type] if isinstance(value, list) else tuple[item_type, ...]  # type: ignore[valid-type]
    return next((scalar for scalar in SCALAR_TYPES if isinstance(value, scalar)), None)


def choices(annotation: Any) -> dict[str, Any]:
    """Return the values that a Literal or an Enum allows, by the way they are written."""
    found: dict[str, Any] = {}
    for member in alternatives(annotation):
        if get_origin(member) is Literal:
            found |= {str(as_plain(choice)): choice for choice in get_args(member)}
        elif _is_enum(member):
            found |= {str(as_plain(choice)): choice for choice in member}
        elif _is_sequence(member):
            for item_type in _item_types(member):
                found |= choices(item_type)
    return found


def read_spelling(value: Any, annotation: Any) -> Any:
    """Return `value`, which may be text, in a form that pydantic can check against `annotation`.

    A list may be given as its only item. A wandb sweep writes a list as "[12, 32]", and no value as "None".
    """
    members = alternatives(annotation)
    sequences = [member for member in members if _is_sequence(member)]
    value = _read_word(value, annotation)
    if not sequences:
        return value
    if isinstance(value, str):
        value = _read_list(value)

    allows_scalars = any(member not in (*sequences, NoneType) for member in members)
    if isinstance(value, (*SCALAR_TYPES, Enum)) and not allows_scalars:
        value = [value]
    if not isinstance(value, list | tuple):
        return value
    item_types = _item_types(sequences[0]) or [Any]
    item_types += item_types[-1:] * len(value)  # The last type stands for all further items.
    return [_read_word(item, item_type) for item, item_type in zip(value, item_types, strict=False)]


def as_plain(value: Any) -> Any:
    """Return `value` as config.yaml keeps it. `read_spelling` reads that back."""
    if isinstance(value, Enum):
        return as_plain(value.value) if isinstance(value.value, str | int | float) else value.name
    if isinstance(value, list | tuple):
        return [as_plain(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)  # JSON has no infinity.
    if isinstance(value, Path | str):
        return str(value)
    return value


def _read_list(text: str) -> list[Any] | str:
    """Turn "[12, 32]" into its items. Any other text stays as it is."""
    stripped = text.strip()
    if stripped.startswith(("[", "(")) and stripped.endswith(("]", ")")):
        with suppress(yaml.YAMLError, RecursionError):
            return yaml.load(f"[{stripped[1:-1]}]", yaml.BaseLoader)  # This loader leaves each item as text.
    return text


def _read_word(value: Any, annotation: Any) -> Any:
    """Read what pydantic would not: a choice that is no string, None, and a number where several types are allowed."""
    if not isinstance(value, str) or isinstance(value, Enum):
        return value
    members = alternatives(annotation)
    named = choices(annotation)
    for member in filter(_is_enum, members):
        named = dict(member.__members__) | named
    if value in named:
        return named[value]
    if value in WORDS_FOR_NONE and NoneType in members:
        return None
    if named or sum(member is not NoneType for member in members) > 1:
        with suppress(ValueError, RecursionError):
            number = json.loads(value.lower())
            if isinstance(number, int | float):
                return TypeAdapter(annotation).validate_python(number, strict=True)
    return value


def _is_scalar(annotation: Any) -> bool:
    for member in alternatives(annotation):
        if not (member in (*SCALAR_TYPES, NoneType) or get_origin(member) is Literal or _is_enum(member)):
            return False
    return True


def _is_enum(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Enum)


def _is_sequence(annotation: Any) -> bool:
    return (get_origin(annotation) or annotation) in SEQUENCE_TYPES


def _item_types(sequence: Any) -> list[Any]:
    return [item_type for item_type in get_args(sequence) if item_type is not Ellipsis]
