"""Which parameters of a recipe's function are options, with their types, their defaults and their help."""

import inspect
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, get_type_hints

from anyrank.config.validation import check_value
from anyrank.config.values import alternatives, as_plain, is_supported, type_of
from anyrank.trainers import UsageError
from anyrank.trainers.options import ALIASES
from anyrank.trainers.recipe import signature_of

from .options import CustomOptions

EMPTY = inspect.Parameter.empty
TAKEN_NAMES = {*CustomOptions.model_fields, *ALIASES, "config", "help", "format_version"}


class Parameter(NamedTuple):
    annotation: Any
    default: Any  # It is written as config.yaml keeps it, or is EMPTY if the parameter is required.
    help: str


def option_parameters(function: Callable[..., Any]) -> dict[str, Parameter]:
    """Return the parameters that are options. All others keep their defaults."""
    inner = inspect.unwrap(function)
    while isinstance(inner, partial):
        inner = inspect.unwrap(inner.func)
    module = sys.modules.get(getattr(inner, "__module__", ""))
    namespace = getattr(inner, "__globals__", None) or getattr(module, "__dict__", {})
    helps = _argument_docs(inspect.getdoc(inner) or "")

    found = {}
    for name, parameter in signature_of(function).items():
        takes_keyword = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if not takes_keyword or name in TAKEN_NAMES or name.startswith("_"):
            continue
        annotation = _type_of_parameter(parameter, namespace)
        if annotation is None or not is_supported(annotation):
            continue
        default = parameter.default
        with suppress(UsageError):  # A default that contradicts its annotation could not be stored and read back.
            if default is not EMPTY:
                default = as_plain(check_value(name, default, annotation))
            found[name] = Parameter(annotation, default, helps.get(name, ""))
    return found


def _type_of_parameter(parameter: inspect.Parameter, namespace: dict[str, Any]) -> Any:
    """Return the parameter's annotation, or else its default's type, or None."""
    annotation = None
    if parameter.annotation is not EMPTY:
        # An annotation may be text. Each is evaluated alone, since another may name what only a type checker imports.
        holder = SimpleNamespace(__annotations__={parameter.name: parameter.annotation})
        with suppress(Exception):
            annotation = get_type_hints(holder, namespace, include_extras=True)[parameter.name]
    if annotation in (None, list, tuple):
        return type_of(parameter.default)
    if parameter.default is None and is_supported(annotation) and type(None) not in alternatives(annotation):
        return annotation | None  # People write `root: str = None`.
    return annotation


def _argument_docs(docstring: str) -> dict[str, str]:
    """Return what a docstring's `Args:` section says of each parameter. An entry goes on over indented lines."""
    section = re.search(r"^(?:Args|Arguments):\n((?: +.*\n?|\n)+)", docstring, re.MULTILINE)
    if not section:
        return {}
    entries = re.findall(r"^( +)(\w+)(?: \(.*?\))?:(.*(?:\n\1 +.*)*)", section[1], re.MULTILINE)
    return {name: " ".join(text.split()) for _, name, text in entries}
