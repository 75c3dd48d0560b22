"""Shortening the script's own loops, so that a few steps lead to its last line.

Every loop of the user's code is compiled as `for item in shorten(iterable)`. Most loops run as they are. One that turns
out to train ends early, so `for epoch in range(200)` yields 0 and then 199.
"""

import ast
import builtins
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from importlib.machinery import SourceFileLoader
from itertools import islice, repeat
from types import CodeType
from typing import Any

from anyrank.checking.scripts.records import Loop, Shorten
from anyrank.trainers.findings import LIBRARY_PATHS, user_location

from .patching import wrap
from .recorder import recorder
from .second_gpu import second_gpu
from .training import training

SHORTEN = "__anyrank_shorten__"
STEPS_OF_A_LOOP = 4  # A loop over batches takes this many steps, and then its last one.
SECONDS_OF_VALIDATION = 2.0  # A validation loop without a DataLoader ends after this time.
LONGEST_SKIP = 10**6

finished_training_loops: list[Loop] = []  # With the passes over DataLoaders.


def install() -> None:
    setattr(builtins, SHORTEN, shorten)
    wrap(SourceFileLoader, "get_code", _get_code)


def compile_with_short_loops(source: str | bytes, filename: str) -> CodeType:
    tree = _LoopRewriter().visit(ast.parse(source, filename))
    return compile(ast.fix_missing_locations(tree), filename, "exec", dont_inherit=True)


def _get_code(real: Any, loader: SourceFileLoader, name: str) -> CodeType:
    """The training loop may be in a module that the script imports."""
    if loader.path.startswith(LIBRARY_PATHS) or name.startswith("anyrank."):
        return real(loader, name)
    return compile_with_short_loops(loader.get_data(loader.path), loader.path)


class _LoopRewriter(ast.NodeTransformer):
    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        """numba and Triton compile a function themselves, and would not know `shorten`."""
        is_compiled = any("jit" in ast.unparse(decorator) for decorator in node.decorator_list)
        return node if is_compiled else self.generic_visit(node)

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        if _may_train(node):
            node.iter = ast.copy_location(ast.Call(ast.Name(SHORTEN, ast.Load()), [node.iter], []), node.iter)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        """`while test: body` becomes `for _ in shorten(): if not test: break; body`."""
        self.generic_visit(node)
        if node.orelse or not _may_train(node):
            return node
        forever = ast.Call(ast.Name(SHORTEN, ast.Load()), [], [])
        leave = ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Break()], [])
        body = [ast.copy_location(leave, node.test), *node.body]
        return ast.copy_location(ast.For(ast.Name("__anyrank_turn__", ast.Store()), forever, body, []), node)


def _may_train(loop: ast.For | ast.While) -> bool:
    """A loop that yields belongs to a generator, such as one that cycles over a loader. It must not run dry."""
    return not any(isinstance(node, ast.Yield | ast.YieldFrom) for node in ast.walk(loop))


def shorten(iterable: Iterable[Any] = repeat(None)) -> Iterable[Any]:
    is_inside_a_step = second_gpu.outermost_module is not None or training.is_loading_data
    is_short = isinstance(iterable, list | tuple | dict) and len(iterable) <= STEPS_OF_A_LOOP
    if is_inside_a_step or is_short or recorder.settings.shorten != Shorten.ALL_LOOPS:
        return iterable
    return _shortened(iterable)


def _shortened(iterable: Iterable[Any]) -> Iterator[Any]:
    loops_before = len(finished_training_loops)
    loaders_before = len(recorder.record.loops)
    backwards_before = training.backwards
    collectives_before = training.collectives
    started = time.monotonic()
    steps = 0
    evaluations = 0

    iterator = iter(iterable)
    for item in iterator:
        steps_before = training.steps
        layer_calls_before = training.layer_calls
        yield item
        if training.layer_calls == layer_calls_before:
            continue

        if training.steps > steps_before:
            steps += 1
            is_over_epochs = len(finished_training_loops) > loops_before
            if is_over_epochs or steps == STEPS_OF_A_LOOP:
                recorder.record.was_shortened = True
                yield from _last_item(iterable, iterator, item)
                break
        elif steps == 0 and training.backwards == backwards_before and training.steps > 0:
            evaluations += 1
            is_slow = time.monotonic() - started > SECONDS_OF_VALIDATION
            # The ranks would not agree on the time, so they may leave only a loop in which they do not wait.
            if is_slow and evaluations > STEPS_OF_A_LOOP and training.collectives == collectives_before:
                recorder.record.was_shortened = True
                break

    is_over_batches = steps > 0 and len(finished_training_loops) == loops_before
    if is_over_batches and len(recorder.record.loops) == loaders_before:
        loop = Loop(user_location(), _length_of(iterable), trains=True)
        loop.communicates = training.collectives > collectives_before
        recorder.record.loops.append(loop)
        finish_training_loop(loop)


def finish_training_loop(loop: Loop) -> None:
    finished_training_loops.append(loop)
    recorder.record.finished_epochs += 1


def _last_item(iterable: Iterable[Any], iterator: Iterator[Any], previous: Any) -> Iterable[Any]:
    """Jump to the last of a row of numbers, since scripts validate and save there. Otherwise take the next item."""
    if isinstance(iterable, range):
        return [] if previous == iterable[-1] else [iterable[-1]]
    length = _length_of(iterable)
    if isinstance(previous, int) and length is not None and length <= LONGEST_SKIP:
        return deque(iterator, maxlen=1)  # This may be tqdm(range(n)).
    return islice(iterator, 1)


def _length_of(iterable: Iterable[Any]) -> int | None:
    try:
        return len(iterable) if isinstance(iterable, Sized) else None
    except (TypeError, OverflowError):  # A DataLoader has the method even if its dataset is a stream.
        return None
