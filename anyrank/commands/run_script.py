"""`anyrank run`: its flags, and how many processes it takes. The work is done in `replicated/`."""

import shlex
import sys
from collections.abc import Callable, Sequence
from itertools import takewhile
from pathlib import Path

from anyrank.arguments import Parser
from anyrank.replicated.start import become_a_rank, choose_world_size
from anyrank.scripts.running import run_as_python_would, showing_only_the_script
from anyrank.scripts.source import read_cells


def prepare_run(args: Sequence[str], description: str | None, positive_int: Callable[[str], int]) -> Callable[[], None]:
    """Return a function that runs the script. What that raises is the script's own, and Python shows it."""
    own_args = list(takewhile(lambda arg: arg != "--", args))
    script_args = args[len(own_args) + 1 :]
    usage = "%(prog)s SCRIPT.py [--processes N] [-- arguments of the script]"
    parser = Parser("anyrank run", usage=usage, description=description)
    parser.add_argument("script", metavar="SCRIPT.py", type=Path, help="A script for one GPU, or a notebook.")
    parser.add_argument("--processes", type=positive_int, default=None, metavar="N", help="Default: one for each GPU.")
    flags, rest = parser.parse_known_args(own_args)
    if rest:
        parser.error(f"Put the script's own arguments after --, as in: {shlex.join([str(flags.script), '--', *rest])}")
    script = flags.script.expanduser()
    read_cells(script)  # A file that cannot be read is refused before any process starts.

    world_size = choose_world_size(flags.processes)
    if world_size > 1:
        become_a_rank(args, world_size)
        from anyrank.replicated.main import run_rank as run
    else:
        run = run_as_python_would

    def run_script() -> None:
        sys.excepthook = showing_only_the_script
        run(script, script_args)

    return run_script
