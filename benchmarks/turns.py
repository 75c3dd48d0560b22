"""Timing whole training programs side by side.

Each contender trains in processes of its own, with whatever settings it makes for itself. It runs a few steps, and
then waits while the others run theirs. So a busy moment of the machine hits all contenders alike.
"""

import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

AfterStep = Callable[..., None]  # It may be given a context manager, which it enters while it waits for its turn.

DEADLINE_SECONDS = 600
# The guards check often at the start of a job. That would weigh on a contest that is over in ten seconds.
GUARDS_WARMUP_SECONDS = 10


class Contender(NamedTuple):
    """`function(after_step, *args)` trains without end. It is named as text, so that it loads torch by itself."""

    function: str  # Such as "peers.plain_loop".
    args: tuple[Any, ...]
    processes: int = 1
    independent_runs: int = 1  # So many copies train at the same time.
    sees_one_gpu: bool = False  # Each rank then takes its own for "cuda:0".


def take_turns(
    contenders: Mapping[str, Contender], steps: int, rounds: int, warmup_seconds: float = 0, *, from_start: bool = False
) -> dict[str, list[float]]:
    """Return each contender's seconds for a step, in each of its turns of `steps` steps.

    Each one first warms up for one turn, and then for `warmup_seconds`. With `from_start`, that turn is one step.
    """
    first_steps = 1 if from_start else steps
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    with ExitStack() as stack:
        turns = {name: stack.enter_context(_started(each, first_steps, steps)) for name, each in contenders.items()}
        for take_turn in turns.values():
            warm_at = time.perf_counter() + warmup_seconds
            while time.perf_counter() < warm_at:
                take_turn()
        for _ in range(rounds):
            for name, take_turn in turns.items():
                seconds[name].append(take_turn() / steps)
    return seconds


@contextmanager
def _started(contender: Contender, first_steps: int, steps: int) -> Iterator[Callable[[], float]]:
    """Start a contender and let it warm up. Yields a function that gives it a turn, and returns the seconds."""
    connections = []
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        log = stack.enter_context((folder / "output.txt").open("a+", errors="replace"))
        for run in range(contender.independent_runs):
            run_folder = folder / f"run-{run}"
            run_folder.mkdir()
            for rank_environment in _environments(contender.processes):
                if contender.sees_one_gpu:
                    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
                    rank_environment["CUDA_VISIBLE_DEVICES"] = gpus[int(rank_environment["RANK"]) % len(gpus)]
                connection, other_end = multiprocessing.Pipe()
                process = subprocess.Popen(
                    [sys.executable, __file__, str(other_end.fileno())],
                    cwd=run_folder,
                    env={**os.environ, **rank_environment, "WANDB_MODE": "offline"},
                    pass_fds=[other_end.fileno()],
                    stdout=log,
                    stderr=log,
                )
                stack.enter_context(process)
                stack.callback(process.kill)
                other_end.close()
                connection.send((contender.function, contender.args, first_steps, steps))
                connections.append(connection)

        def wait_for_turn_to_end() -> float:
            try:
                seconds = [_receive(connection) for connection in connections]
            except (EOFError, OSError):
                log.seek(0)
                raise RuntimeError(f"{contender.function} has failed:\n{log.read()}") from None
            return len(seconds) / sum(1 / each for each in seconds)  # Independent runs add their speeds.

        def take_turn() -> float:
            for connection in connections:
                connection.send(None)
            return wait_for_turn_to_end()

        wait_for_turn_to_end()
        yield take_turn


def _receive(connection: Connection) -> float:
    if not connection.poll(DEADLINE_SECONDS):
        raise TimeoutError
    return connection.recv()


def _environments(processes: int) -> list[dict[str, str]]:
    """Return what torchrun would tell each rank."""
    if processes == 1:
        return [{}]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "OMP_NUM_THREADS": "1"}
    shared |= {"WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(processes), "GROUP_RANK": "0"}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(processes)]


def _train(connection: Connection) -> None:
    """This is a contender's process."""
    function, args, first_steps, steps = connection.recv()
    steps_done = -first_steps
    began = time.perf_counter()

    def after_step(while_waiting: Callable[[], AbstractContextManager[Any]] = nullcontext) -> None:
        nonlocal steps_done, began
        steps_done += 1
        if steps_done % steps == 0:
            cuda = sys.modules["torch"].cuda
            if cuda.is_initialized():
                cuda.synchronize()
            seconds = time.perf_counter() - began
            with while_waiting():
                connection.send(seconds)
                connection.recv()
            began = time.perf_counter()

    module, name = function.split(".")
    getattr(import_module(module), name)(after_step, *args)


if __name__ == "__main__":
    _train(Connection(int(sys.argv[1])))
