"""`anyrank check`: its flags, and whether it has been given a script or a recipe. The work is done in `checking/`."""

import math
import shlex
import signal
import sys
from argparse import ArgumentTypeError
from collections.abc import Sequence
from contextlib import redirect_stdout
from itertools import takewhile
from pathlib import Path

from anyrank.arguments import Parser, parse_model_first
from anyrank.checking.scripts.source import is_script
from anyrank.recipes import MODEL_CHOICES

FORMATS = ("text", "json")
DEFAULT_TIMEOUT = 120
NO_SANDBOX = (
    "The check runs your code, and is no sandbox. A script's writes go to a scratch folder, but native code can get "
    "around that, and the network stays open."
)


def run_check(args: Sequence[str], description: str | None) -> int:
    own_args = list(takewhile(lambda arg: arg != "--", args))
    script_args = args[len(own_args) + 1 :]
    output_format, own_args = _take_format(own_args)
    parser = _make_parser(description)

    script = _find_script(own_args, has_arguments="--" in args)
    if script is not None:
        return _check_script(parser, script, own_args, script_args, output_format)
    if {"-h", "--help"} & set(own_args):
        parser.parse_args(["--help"])
    return _check_recipe(parser, [*own_args, *script_args], output_format)


def _take_format(args: list[str]) -> tuple[str, list[str]]:
    """A recipe may have a --format of its own, so only the values that `check` knows are taken."""
    for index, arg in enumerate(args):
        for name in FORMATS:
            if arg == f"--format={name}":
                return name, args[:index] + args[index + 1 :]
            if args[index : index + 2] == ["--format", name]:
                return name, args[:index] + args[index + 2 :]
    return "text", args


def _make_parser(description: str | None) -> Parser:
    usage = (
        "%(prog)s SCRIPT.py [options] [-- arguments of the script]\n"
        f"       %(prog)s {MODEL_CHOICES} [--format json] [options of anyrank train]"
    )
    parser = Parser("anyrank check", usage=usage, description=description, epilog=NO_SANDBOX)
    parser.add_argument("--format", choices=FORMATS, help="JSON serves editors and CI (default: text).")
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help=f"Stop the script after this time (default: {DEFAULT_TIMEOUT}).",
    )
    parser.add_argument(
        "--launcher",
        choices=["python", "torchrun"],
        default="unknown",
        help="Start the script in one process, or in two with torchrun's variables (default: as it expects).",
    )
    return parser


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ArgumentTypeError(f"expected a positive number, not {text!r}")
    return float(text)


def _find_script(args: list[str], *, has_arguments: bool) -> str | None:
    """The script comes first, or after the flags of `check` itself."""
    parser = Parser("anyrank check", add_help=False)
    for flag in ("--format", "--timeout", "--launcher"):
        parser.add_argument(flag, nargs="?")
    _, rest = parser.parse_known_args(args)
    return rest[0] if rest and is_script(rest[0], has_arguments=has_arguments) else None


def _check_script(
    parser: Parser, script: str, own_args: list[str], script_args: Sequence[str], output_format: str
) -> int:
    flags, rest = parser.parse_known_args(own_args)
    if rest != [script]:
        parser.error(f"Put the script's own arguments after --, as in: {shlex.join([script, '--', *rest[1:]])}")
    from anyrank.checking.report import format_json, format_result
    from anyrank.checking.scripts.checker import check_script
    from anyrank.checking.scripts.records import Launcher

    # Exit through an exception, so that the script's processes and the scratch folder are cleaned up.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    path = Path(script).expanduser().absolute()
    result = check_script(path, script_args, flags.timeout, Launcher[flags.launcher.upper()])
    print(format_json(result) if output_format == "json" else format_result(result))
    return result.status


def _check_recipe(parser: Parser, args: list[str], output_format: str) -> int:
    options = parse_model_first(parser, "check", args)
    from anyrank.checking.recipes import find_faults
    from anyrank.checking.report import format_findings, format_json
    from anyrank.checking.scripts.result import Result

    with redirect_stdout(sys.stderr if output_format == "json" else sys.stdout):  # The recipe may print.
        result = Result(find_faults(options))
    print(format_json(result) if output_format == "json" else format_findings(result.findings))
    return result.status
