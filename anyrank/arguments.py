"""From a command line to checked options. The flags are made from the fields of the model's `Options` class."""

import argparse
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn, get_origin

from .config.validation import check_options, check_value
from .config.values import choices, takes_many
from .configuration import merge_for_training, merge_over_trained_run, resolve_options, with_config_file
from .custom.options import is_custom
from .recipes import MODEL_CHOICES, options_class
from .trainers import Options, UsageError
from .trainers.options import ALIASES, flag
from .zoo import ZOO

RUN_HELP = (
    "In place of RUN: a run's folder for its best weights, or any file of weights, with --model if it is not a run's."
)


class Parser(argparse.ArgumentParser):
    """Leaves out the flags that were not given, and raises an error instead of exiting."""

    def __init__(self, prog: str, **kwargs: Any) -> None:
        super().__init__(prog, argument_default=argparse.SUPPRESS, allow_abbrev=False, **kwargs)
        # Before Python 3.14, argparse takes values such as -1e-3 and -1000:400 for flags.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def parse_training(args: Sequence[str], command: str = "train") -> Options:
    def make_parser(model: str | None) -> Parser:
        usage = f"%(prog)s --model {model if model in ZOO else MODEL_CHOICES} [options]"
        if model:
            description = inspect.getdoc(options_class(model))
        else:
            description = "With --model, --help shows that model's own options too."
        parser = Parser(f"anyrank {command}", usage=usage, description=description)
        _add_option_flags(parser, model, helps={})
        if model and is_custom(model) and {"--help", "-h"} & set(args):
            _add_help_of_recipe(parser, model)
        return parser

    options, _ = _parse(args, make_parser, merge_for_training, extra_names=[])
    return options


def parse_model_first(parser: Parser, command: str, args: Sequence[str]) -> Options:
    """The model may come first, without --model, and the options of `train` may follow."""
    if not args:
        parser.error(f"Say what to {command}")
    if not args[0].startswith("-"):
        args = ["--model", *args]
    return parse_training(args, command)


def parse_command(
    args: Sequence[str],
    *,
    command: str,
    description: str | None,
    usage: str,
    shown: Mapping[str, str | None],
    extra: Mapping[str, Mapping[str, Any]],
) -> tuple[Options, argparse.Namespace]:
    """Parse a command other than `train`. Returns the options, and the values of the command's `extra` arguments.
    Beside those, `given_flags` has the names of the options that were on the command line.

    All of training's options are accepted, but the help lists only the `shown` ones, with the given text or their
    own. If `usage` begins with RUN, that is short for --init RUN, and the run's options are the defaults.
    """
    takes_run = usage.startswith("RUN")
    helps: dict[str, str | None] = dict.fromkeys(Options.model_fields, argparse.SUPPRESS)
    helps |= {"model": f"One of {', '.join(ZOO)}.", **shown}
    if takes_run:
        helps["init"] = RUN_HELP

    def make_parser(model: str | None) -> Parser:
        parser = Parser(f"anyrank {command}", usage=f"%(prog)s {usage} [options]", description=description)
        for name, kwargs in extra.items():
            parser.add_argument(name, **kwargs)
        _add_option_flags(parser, model, helps)
        return parser

    given_flags = {arg.partition("=")[0] for arg in args}
    if takes_run and not given_flags & {"--init", "--help", "-h"}:
        if not args or args[0].startswith("-"):
            raise UsageError(f"Name a run's folder or a file of weights first: anyrank {command} {usage}")
        args = ["--init", *args]
    merge = merge_over_trained_run if takes_run else merge_for_training
    return _parse(args, make_parser, merge, extra_names=[name.lstrip("-") for name in extra])


def _parse(
    args: Sequence[str],
    make_parser: Callable[[str | None], Parser],
    merge: Callable[[dict[str, Any]], dict[str, Any]],
    extra_names: Sequence[str],
) -> tuple[Options, argparse.Namespace]:
    args = [_with_hyphens(arg) for arg in args]
    model = _find_model(_with_plain_switches(args, Options), merge)
    args = _with_plain_switches(args, options_class(model) if model else Options)
    parser = make_parser(model)
    if model and is_custom(model):
        _accept_other_flags(parser, args)
    parsed, unknown = parser.parse_known_intermixed_args(args)

    # Unknown flags go on to `Options`, which refuses them and suggests a similar name.
    unknown_flags = [arg.partition("=")[0] for arg in unknown if arg.startswith("--")]
    if unknown and not unknown_flags:
        raise UsageError(f"Did not expect {' '.join(unknown)!r}. Each value needs its option before it.")
    unknown_options = {name.lstrip("-").replace("-", "_"): None for name in unknown_flags}

    flags = vars(parsed)
    extra_values = argparse.Namespace(**{name: flags.pop(name) for name in extra_names})
    extra_values.given_flags = set(flags)
    for name, value in flags.items():
        if isinstance(value, list) and len(value) == 1:
            flags[name] = value[0]  # The option's type decides whether this is a value, an item or a whole list.
    given = with_config_file(flags)
    return resolve_options(merge(given) | unknown_options, given_now=[*given, *unknown_options]), extra_values


def _with_hyphens(arg: str) -> str:
    """Turn --batch_size into --batch-size, and leave a value after `=` as it is."""
    return re.sub(r"^--[\w-]+", lambda match: match[0].replace("_", "-"), arg)


def _with_plain_switches(args: Sequence[str], cls: type[Options]) -> list[str]:
    """Turn --compile=True into --compile and --compile=False into --no-compile. A wandb sweep writes them so."""
    names = [name for name, field in cls.model_fields.items() if field.annotation is bool]
    switches = {spelling for name in names for spelling in _spellings(name)}
    plain = []
    for arg in args:
        switch, equals, text = arg.partition("=")
        if switch in switches and equals:
            is_on = check_value(switch.removeprefix("--"), text, bool)
            arg = switch if is_on else switch.replace("--", "--no-", 1)
        plain.append(arg)
    return plain


def _accept_other_flags(parser: Parser, args: Sequence[str]) -> None:
    """Any other flag may belong to the recipe's function, whose file has not run yet. It takes any number of values."""
    for arg in args:
        name = arg.partition("=")[0]
        if re.fullmatch(r"--\w[\w-]*", name):
            with suppress(argparse.ArgumentError):  # The parser has this flag already.
                parser.add_argument(name, nargs="*", help=argparse.SUPPRESS)


def _add_help_of_recipe(parser: Parser, model: str) -> None:
    """List the options of the recipe's function. This runs its file, so it is done only for --help."""
    from .custom.factory import RecipeFactory
    from .custom.loading import find_source
    from .custom.parameters import EMPTY

    group = parser.add_argument_group(f"options of {model}")
    try:
        parameters = RecipeFactory(find_source(model)).parameters
    except Exception as error:
        group.description = f"They cannot be listed. {type(error).__name__}: {error}".replace("%(", "%%(")
        return
    for name, (annotation, default, help_text) in parameters.items():
        if default is EMPTY:
            help_text += " Required."
        elif default not in (None, "", []):
            help_text += f" Default: {default}."
        kwargs: dict[str, Any] = {"help": help_text.strip().replace("%", "%%")}
        if annotation is bool:
            kwargs["action"] = argparse.BooleanOptionalAction
        else:
            kwargs["metavar"] = _metavar(name, annotation)
            kwargs["nargs"] = "*" if takes_many(annotation) else None
        with suppress(argparse.ArgumentError):  # A switch has taken this name for its --no- form.
            group.add_argument(flag(name), **kwargs)


def _find_model(args: Sequence[str], merge: Callable[[dict[str, Any]], dict[str, Any]]) -> str | None:
    """The flags depend on the model, which may be named by --model, a config file, a stored run or weights."""
    parser = Parser("anyrank", add_help=False)
    for name in ("model", "config", "out", "init"):
        parser.add_argument(*_spellings(name))
    parser.add_argument("--resume", action=argparse.BooleanOptionalAction)
    known, _ = parser.parse_known_args(args)
    model = merge(vars(known)).get("model")
    return str(model) if model else None


def _spellings(name: str) -> list[str]:
    """Return an option's own flag, and then its aliases."""
    return [flag(name), *(flag(alias) for alias, target in ALIASES.items() if target == name)]


def _add_option_flags(parser: Parser, model: str | None, helps: Mapping[str, str | None]) -> None:
    """Add a flag for each option. `helps` replaces some of the options' own texts."""
    parser.add_argument("--config", metavar="FILE.yaml", help="Read options from a file. Flags override it.")
    model_group = parser.add_argument_group(f"options of {model}")
    cls = options_class(model) if model else Options
    # With some data given, the defaults are not those of the demo set.
    defaults = check_options(cls, {"model": model or "", "data": "any"}).model_dump(mode="json") | {"data": None}

    for name, field in cls.model_fields.items():
        help_text = helps.get(name) or field.description or ""
        if not helps and defaults[name] not in (None, "", []):
            help_text += f" Default: {defaults[name]}."
        kwargs: dict[str, Any] = {"help": help_text.replace("%", "%%")}  # argparse formats it with `%`.
        if field.annotation is bool:
            kwargs["action"] = argparse.BooleanOptionalAction
        else:
            kwargs["metavar"] = _metavar(name, field.annotation)
            kwargs["nargs"] = "*" if get_origin(field.annotation) is list else None
        group = parser if name in Options.model_fields else model_group
        group.add_argument(*_spellings(name), **kwargs)


def _metavar(name: str, annotation: Any) -> str:
    return "|".join(choices(annotation)) or name.rpartition("_")[2].upper()
