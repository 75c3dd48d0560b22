"""Calling a recipe's function with the options that are meant for it.

Which options a function has is known only once its file has run. That happens inside the job, where the random
numbers are seeded and the device is chosen, and it happens only once. So the command line passes on every name that
it does not know, and the names and their values are checked here.
"""

import os
import warnings
from pathlib import Path
from typing import Any

from anyrank.config.validation import check_value, explain_unknown
from anyrank.config.values import alternatives, as_plain, takes_many
from anyrank.trainers import Recipe, RecipeWarning, UsageError
from anyrank.trainers.errors import another_run
from anyrank.trainers.options import ALIASES, flag
from anyrank.trainers.privacy import HIDDEN, is_secret
from anyrank.trainers.recipe import required_arguments, signature_of

from .options import CustomOptions
from .parameters import EMPTY, TAKEN_NAMES, option_parameters

PASSED_OPTIONS = ("data", "seed")  # The built-in options that a function gets if it has parameters of these names.


class RecipeFactory:
    """A function that returns a recipe, or a recipe itself, together with the parameters that are options.

    The parameters are read at once. A notebook's function reaches other processes without the names that its
    annotations refer to.
    """

    def __init__(self, source: Any) -> None:
        self.source = source
        self.parameters = option_parameters(source) if callable(source) else {}

    def has_parameter(self, name: str) -> bool:
        return callable(self.source) and name in signature_of(self.source)

    def build(self, options: CustomOptions) -> Recipe:
        """Return the recipe. Afterwards `options` holds the value of each of the function's own options."""
        if options.data is not None and not self.has_parameter("data"):
            raise UsageError("This recipe brings its own data. To use --data, give its function a parameter `data`.")
        if options.data == HIDDEN:
            raise UsageError("The run's --data holds a secret, and was not stored. Give it again.")
        self.complete(options)

        recipe = self.source
        if callable(self.source):
            self._warn_of_options_that_do_not_arrive(options)
            recipe = self.source(**self._kwargs(options))
        if not isinstance(recipe, Recipe):
            raise UsageError(
                f"Expected a function that returns anyrank.Recipe(model=..., train=..., loss=...), "
                f"but {options.model} gives {type(recipe).__name__}."
            )
        return recipe

    def complete(self, options: CustomOptions) -> None:
        """Check `options.recipe_options`, and fill in the defaults, so that the run stores them all."""
        values = {name: parameter.default for name, parameter in self.parameters.items()}
        for name, value in options.recipe_options.items():
            negated = name.removeprefix("no_")
            if name in self.parameters and value == HIDDEN:
                values[name] = self._secret_from_environment(name)
            elif name in self.parameters:
                values[name] = self._checked(name, value, is_new=name in options.given_now)
            elif value == [] and self._is_switch(negated):
                values[negated] = False
            elif name in options.given_now:
                raise UsageError(self._explain_unknown(name))
            else:
                _warn(f"The run was trained with {flag(name)} {value}, but its function no longer has that option.")

        for name, value in values.items():
            if value is EMPTY:
                raise UsageError(f"The recipe's function needs {name!r}. Say {flag(name)}.")
            default = self.parameters[name].default
            is_new = options.resumed_options and name not in options.resumed_options
            if is_new and default not in (value, EMPTY) and not is_secret(name, value):
                raise another_run([f"{flag(name)} changed from {default} to {value}"])
        options.recipe_options.clear()
        options.recipe_options.update(values)

    def _secret_from_environment(self, name: str) -> Any:
        """A run stores no secret. Without the flag, the variable of the same name gives it, such as HF_TOKEN."""
        if os.environ.get(name.upper()):
            return self._checked(name, os.environ[name.upper()], is_new=False)
        how = f"Say {flag(name)}, or set {name.upper()}."
        default = self.parameters[name].default
        if default is EMPTY:
            raise UsageError(f"The recipe's function needs {name!r}, which is a secret and was not stored. {how}")
        if default:
            return default
        _warn(f"{flag(name)} is a secret and was not stored, so the recipe gets its default. If it needs more: {how}")
        return HIDDEN

    def _checked(self, name: str, value: Any, *, is_new: bool) -> Any:
        """Return the value as config.yaml keeps it. A flag without a value arrives as an empty list."""
        annotation, default, _ = self.parameters[name]
        if isinstance(value, list) and not value and not takes_many(annotation):
            if not self._is_switch(name):
                raise UsageError(f"{flag(name)} needs a value.")
            return True
        converted = check_value(name, value, annotation)
        if is_new and as_plain(converted) != default:
            converted = _with_absolute_paths(converted)  # The run can then resume from any working directory.
        return as_plain(converted)

    def _is_switch(self, name: str) -> bool:
        return name in self.parameters and bool in alternatives(self.parameters[name].annotation)

    def _kwargs(self, options: CustomOptions) -> dict[str, Any]:
        kwargs = {}
        for name in PASSED_OPTIONS:
            if self.has_parameter(name) and getattr(options, name) is not None:
                kwargs[name] = options.building_seed if name == "seed" else getattr(options, name)
        for name, value in options.recipe_options.items():
            annotation, default, _ = self.parameters[name]
            if value not in (default, HIDDEN):  # Otherwise the function gets its very own default.
                kwargs[name] = check_value(name, value, annotation)

        for name in required_arguments(self.source):
            if name not in kwargs:
                raise UsageError(f"The recipe's function needs {name!r}. {_how_to_fill(name)}")
        return kwargs

    def _warn_of_options_that_do_not_arrive(self, options: CustomOptions) -> None:
        for name, parameter in signature_of(self.source).items():
            option = ALIASES.get(name, name)
            is_built_in = option in CustomOptions.model_fields and option not in (*PASSED_OPTIONS, "model")
            if is_built_in and option in options.given_now and parameter.default is not EMPTY:
                value = as_plain(getattr(options, option))
                if value != as_plain(parameter.default):
                    _warn(
                        f"{flag(option)} {value} is anyrank's own option, and does not reach the recipe's function, "
                        f"whose `{name}` stays {parameter.default!r}. Rename the parameter to make it an option."
                    )

    def _explain_unknown(self, name: str) -> str:
        if self.has_parameter(name):
            return (
                f"The function's parameter {name!r} is not an option. Annotate it as a number, str, bool, Path, "
                "Literal or Enum, or as a list or tuple of those. Or else bind it with functools.partial."
            )
        return explain_unknown(name, [*self.parameters, *CustomOptions.model_fields])


def as_factory(source: Any) -> RecipeFactory:
    return source if isinstance(source, RecipeFactory) else RecipeFactory(source)


def _how_to_fill(name: str) -> str:
    if name == "data":
        return "Say --data."
    if name in TAKEN_NAMES:
        return f"{flag(name)} is anyrank's own option and is not passed on, so rename it or give it a default."
    return f"Give it a default, or a type such as `{name}: int`, which makes it the option {flag(name)}."


def _with_absolute_paths(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_with_absolute_paths(item) for item in value]
    return value.expanduser().absolute() if isinstance(value, Path) else value


def _warn(text: str) -> None:
    warnings.warn(text, RecipeWarning, stacklevel=2)
