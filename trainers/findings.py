"""A fault that was found in a recipe, and the line of the user's code that it belongs to."""

import dis
import inspect
import linecache
import re
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

from .recipe import RecipeFunction

LIBRARY_PATHS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), "<frozen")
OFFER_SHARDS = "To keep the code as it is, train with --shards K, which runs the same K shards on any number of ranks."
# The zoo, its networks and its readers are checked like any user's code.
MODULES_CHECKED_AS_USER_CODE = re.compile(r"anyrank\.(zoo|models|data)")


class SourceLocation(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        file = Path(self.file)
        if file.is_relative_to(Path.cwd()):
            file = file.relative_to(Path.cwd())
        return f"{file}:{self.line}"

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()


class Finding(NamedTuple):
    kind: str
    location: SourceLocation | None
    problem: str
    fix: str
    is_error: bool = True

    def offering_shards(self) -> "Finding":
        """For a fault that --shards does away with."""
        return self._replace(fix=f"{self.fix} {OFFER_SHARDS}")

    def __str__(self) -> str:
        text = f"{self.problem} {self.fix}"
        return f"{self.location}: {text}" if self.location else text


def recipe_frames() -> Iterator[FrameType]:
    """Yield the running frames, from the innermost out to where the loop called one of the recipe's functions."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_recipe_call(frame.f_code.co_filename, frame.f_code.co_name):
        yield frame
        frame = frame.f_back


def is_recipe_call(file: str, function_name: str) -> bool:
    """This goes by names, since `torch.compile` replaces a function's code object."""
    return function_name == "__call__" and file == RecipeFunction.__call__.__code__.co_filename


def is_user_frame(frame: FrameType) -> bool:
    """Whether a frame runs the code of a recipe or a model, as opposed to a library's or the trainer's."""
    module = frame.f_globals.get("__name__", "")
    if module.startswith("anyrank."):
        return bool(MODULES_CHECKED_AS_USER_CODE.match(module))
    if module.startswith("namedtuple_"):  # Python generates a named tuple's constructor, which has no file.
        return False
    if module.startswith("torch._inductor."):  # Its generated code lies in a cache folder.
        return False
    return not frame.f_code.co_filename.startswith(LIBRARY_PATHS)


def user_location() -> SourceLocation | None:
    """Return the innermost line of the user's code that is now running."""
    return _first_user_line((frame, frame.f_lineno) for frame in recipe_frames())


def error_location(error: BaseException) -> SourceLocation | None:
    """Return the innermost line of the user's code in the traceback of `error`."""
    outermost_first = list(traceback.walk_tb(error.__traceback__))
    return _first_user_line(reversed(outermost_first))


def _first_user_line(frames: Iterable[tuple[FrameType, int]]) -> SourceLocation | None:
    for frame, line in frames:
        if is_user_frame(frame):
            return SourceLocation(frame.f_code.co_filename, line)
    return None


def definition_location(function: Any) -> SourceLocation | None:
    function = getattr(function, "func", function)  # Looks inside a `functools.partial`.
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return None
    return SourceLocation(code.co_filename, code.co_firstlineno)


def attribute_location(owner: object, name: str, *, in_constructor: bool) -> SourceLocation | None:
    """Return where the methods of `owner` last assign the attribute `name`, or else where they last use it."""
    candidates = []
    for code in _user_methods(type(owner), constructors=in_constructor):
        for instruction in dis.get_instructions(code):
            if instruction.opname.endswith("_ATTR") and instruction.argval == name and instruction.positions:
                is_assignment = instruction.opname == "STORE_ATTR"
                is_in_forward = code.co_name == "forward"
                location = SourceLocation(code.co_filename, instruction.positions.lineno or 0)
                candidates.append((is_assignment, is_in_forward, location))
    if not candidates:
        return None
    _, _, location = max(candidates)
    return location


def _user_methods(cls: type, *, constructors: bool) -> Iterator[CodeType]:
    for base in cls.__mro__:
        for name, method in vars(base).items():
            if inspect.isfunction(method) and (name == "__init__") == constructors:
                code = inspect.unwrap(method).__code__
                if not code.co_filename.startswith(LIBRARY_PATHS):
                    yield code
