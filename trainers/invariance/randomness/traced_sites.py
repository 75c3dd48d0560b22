"""Call sites under `torch.compile`.

A compiled graph has no Python frames for the functions that were traced into it, and the frames around it run
rewritten code. But files and line numbers stay the same, so a site is recognized by those.
"""

import json
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

from torch._dynamo.utils import get_current_node
from torch._guards import TracingContext
from torch.fx import Node

from ...locations import is_recipe_call, recipe_frames
from .call_sites import IGNORED_MODULES, CallSite, is_part_of_site
from .noise import FROM_UNIFORM, distribution_of

Lines = tuple[tuple[str, int], ...]  # The file and the line of each call, from the innermost outwards.

MARKER = "# anyrank call site: "
RESUME_PREFIX = "torch_dynamo_resume_in"  # After a graph break, a function goes on in a new one of this name.


class TracedSite(NamedTuple):
    """The part of a call site that lies inside one graph."""

    lines: Lines
    compiled_file: str | None  # The file of the function that was compiled, unless `lines` is the whole site.


def is_being_traced() -> bool:
    return TracingContext.try_get() is not None


def note_traced_site() -> None:
    """Keep the calls that are now being traced with the graph's node. Its own stack trace leaves out torch.nn."""
    node = get_current_node()
    if node is None:
        return
    stack = TracingContext.extract_stack()
    ignored_files = {sys.modules[name].__file__ for name in IGNORED_MODULES if name in sys.modules}

    lines = []
    compiled_file: str | None = stack[0].filename
    for frame in reversed(stack):
        if is_recipe_call(frame.filename, frame.name):
            compiled_file = None
            break
        if frame.filename not in ignored_files and frame.name != "__torch_function__":
            lines.append((frame.filename, frame.lineno))
    # The stack trace is the one note that torch hands on to the nodes that it makes of this one.
    node.meta["stack_trace"] = f"{node.meta.get('stack_trace', '')}{MARKER}{json.dumps([lines, compiled_file])}\n"


def noted_site(node: Node) -> str:
    """Return what `note_traced_site` has kept, as text that can be an argument in a graph."""
    _, _, note = node.meta.get("stack_trace", "").rpartition(MARKER)
    return note.strip() if note.startswith("[") else json.dumps([[], None])


def closest_site(operator: Any, lines: Lines, known_sites: Iterable[CallSite]) -> CallSite | None:
    """Return the site that the dry run, which was not compiled, has seen for a draw.

    Tracing adds and drops frames, for example for `sum` and `functools.reduce`. So one of the two chains of calls only
    has to lie within the other. If several do, such as for two draws on one line, the operator decides.
    """
    if distribution_of(operator) not in FROM_UNIFORM:  # It takes no keys, so it does not matter which of its sites.
        return next((site for site in known_sites if site[0] is operator), None)

    distances = {}
    for site in known_sites:
        known_operator, *calls = site
        known_lines = tuple((code.co_filename, line) for code, line in calls)
        shorter, longer = sorted([lines, known_lines], key=len)
        if shorter and _family_of(known_operator) == _family_of(operator) and _lies_within(shorter, longer):
            has_other_name = _name_of(known_operator) != _name_of(operator)
            distances[site] = (len(longer) - len(shorter), has_other_name, known_operator is not operator)
    return min(distances, key=distances.__getitem__, default=None)


def _family_of(operator: Any) -> str:
    return distribution_of(operator).replace("native_dropout", "bernoulli")


def _name_of(operator: Any) -> str:
    """A graph has no operators that work in place."""
    return operator.overloadpacket.__name__.removesuffix("_").removesuffix("_functional")


def _lies_within(shorter: Lines, longer: Lines) -> bool:
    remaining = iter(longer)
    return all(line in remaining for line in shorter)  # Each `in` goes on from where the last one stopped.


def running_lines(noted: str | None) -> Lines:
    """Return the lines of the draw that is now running, either between two graphs or at a `noted` site in one."""
    frames = _without_resumed_frames(recipe_frames())
    lines: Lines = ()
    if noted is not None:
        lines, compiled_file = _parse(noted)
        if compiled_file is None:
            return lines
        for frame in frames:
            if frame.f_code.co_filename == compiled_file:
                break  # The frames up to this one only run the graph.
    return lines + tuple((frame.f_code.co_filename, frame.f_lineno) for frame in filter(is_part_of_site, frames))


@cache
def _parse(noted: str) -> TracedSite:
    lines, compiled_file = json.loads(noted)
    return TracedSite(tuple(map(tuple, lines)), compiled_file)


def _without_resumed_frames(frames: Iterable[FrameType]) -> Iterator[FrameType]:
    """A function that has resumed after a graph break has two frames. Only the inner one is at the right line."""
    has_resumed = False
    for frame in frames:
        if not has_resumed:
            yield frame
        has_resumed = frame.f_code.co_name.startswith(RESUME_PREFIX)
