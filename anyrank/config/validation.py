"""Checking options with pydantic, and turning its errors into sentences about flags."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from anyrank.trainers import Options, UsageError
from anyrank.trainers.options import ALIASES, flag

from .values import choices, read_spelling

OptionsT = TypeVar("OptionsT", bound=Options)


def check_options(cls: type[OptionsT], given: Mapping[str, Any]) -> OptionsT:
    """Check the `given` values, and fill in the model's `defaults` and then those of the fields."""
    try:
        defaults = cls.defaults(_build(cls, given))
        options = _build(cls, defaults | dict(given))
    except ValidationError as error:
        raise UsageError("\n".join(_explain(cls, given, detail) for detail in error.errors())) from None
    options.model_fields_set.intersection_update(given)  # Nobody has chosen the model's defaults.
    return options


def check_value(name: str, value: Any, annotation: Any) -> Any:
    """Return the value of one option, such as a parameter of a recipe's function, as the type of its `annotation`."""
    try:
        return TypeAdapter(annotation).validate_python(read_spelling(value, annotation))
    except ValidationError as error:
        # pydantic would list the members of an Enum as Python shows them, and not as a flag spells them.
        raise UsageError(_explain_value(name, value, error.errors()[0], choices(annotation))) from None


def explain_unknown(name: str, known: Iterable[str]) -> str:
    similar = difflib.get_close_matches(name, [*known, *ALIASES], n=1)
    if similar:
        return f"There is no option {name!r}. Did you mean {flag(similar[0])}?"
    return f"There is no option {name!r}. --help lists the model's options."


def _build(cls: type[OptionsT], given: Mapping[str, Any]) -> OptionsT:
    values = dict(given)
    for name in given.keys() & cls.model_fields.keys():
        values[name] = read_spelling(given[name], cls.model_fields[name].annotation)
    return cls(**values)


def _explain(cls: type[Options], given: Mapping[str, Any], detail: Mapping[str, Any]) -> str:
    if not detail["loc"]:  # Several options do not fit together, and their validator has written a whole sentence.
        return _reason(detail)
    name = str(detail["loc"][0])
    if detail["type"] == "extra_forbidden":
        return explain_unknown(name, cls.model_fields)
    return _explain_value(name, given.get(name, detail["input"]), detail)


def _explain_value(name: str, value: Any, detail: Mapping[str, Any], words: Collection[str] = ()) -> str:
    if isinstance(value, list) and isinstance(detail["input"], str):
        value = detail["input"]  # Only this item is wrong.
    reason = _reason(detail)
    if words and detail["type"] in ("enum", "literal_error"):
        reason = f"choose from {', '.join(words)}"
    elif detail["type"] == "missing":
        reason = "it needs more values"
    return f"{flag(name)} cannot be {value!r}: {reason[:1].lower()}{reason[1:]}."


def _reason(detail: Mapping[str, Any]) -> str:
    return detail["msg"].removeprefix("Value error, ")
