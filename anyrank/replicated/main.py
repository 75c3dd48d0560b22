"""One rank of a script, from joining the others to its exit."""

import gc
import os
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

import torch

from anyrank.launch.process_state import avoid_unsupported_nccl_transports, keep_freed_memory, threads_per_process
from anyrank.scripts.running import run_as_python_would, without_plumbing
from anyrank.trainers.batching.rng import seed_all_rngs
from anyrank.trainers.invariance.splitting.call_probe import Obstacle
from anyrank.trainers.locations import error_location
from anyrank.trainers.metrics.memory import read_rank_stats

from . import patches, refusals
from .calls import calls
from .drift import drift
from .gradients import gradients
from .meetings import END, Failed, meetings
from .ranks import ranks
from .signals import signals
from .start import own_followers
from .summary import summarize
from .watch import watch


def run_rank(script: Path, arguments: Sequence[str]) -> None:
    """Rank 0 returns, or raises what the script has raised."""
    _set_up()
    started = time.monotonic()
    try:
        run_as_python_would(script, arguments)
    except BaseException as error:
        _end(error, time.monotonic() - started)
        raise
    _end(None, time.monotonic() - started)


def _set_up() -> None:
    watch.followers = own_followers()
    if os.environ["RANK"] != "0" and "ANYRANK_LAUNCHER" not in os.environ:
        _discard_output()
    threads = threads_per_process()
    os.environ["OMP_NUM_THREADS"] = str(threads)
    torch.set_num_threads(threads)
    keep_freed_memory()
    if torch.cuda.is_available():
        avoid_unsupported_nccl_transports()

    meetings.abort = watch.abort
    meetings.take_signals = signals.take_pending
    meetings.handle_signals = signals.handle
    signals.is_busy = lambda: calls.is_running or gradients.is_running
    signals.go_on_alone = _go_on_alone
    calls.on_late_obstacle = _warn_of_late_obstacle

    with watch.during_the_start():
        ranks.join()
    watch.start()
    calls.context.begin()
    seed_all_rngs(ranks.fresh_seed)
    patches.install()
    gc.freeze()  # A collection need not look through all of torch, while the other ranks wait.


def _discard_output() -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nothing, descriptor)


def _go_on_alone() -> None:
    watch.dismiss()
    calls.meter.switch(is_wanted=False)


def _warn_of_late_obstacle(name: str, obstacle: Obstacle) -> None:
    if meetings.is_leader and not obstacle.is_failure:
        watch.say(
            f"warning: {obstacle.location}: {name} is not split from here on, since {obstacle.reason}. That did not "
            "show in earlier probes, so the latest steps may differ from those of one GPU."
        )


def _end(error: BaseException | None, seconds: float) -> None:
    if meetings.has_ended:  # This is a child that the script has forked, or rank 0 has gone on alone.
        return
    calls.meter.switch(is_wanted=False)
    if isinstance(error, KeyError) and error.args and error.args[0] in refusals.RANK_VARIABLES:
        refusals.refuse(f"reads {error.args[0]}", location=error_location(error))

    has_failed = error is not None and not (isinstance(error, SystemExit) and error.code in (0, None))
    if error is not None and has_failed:
        if not meetings.is_leader:
            meetings.meet(END, Failed("".join(traceback.format_exception(without_plumbing(error)))))
            watch.exit_with_children()
        watch.dismiss()
        return

    meetings.meet(END)
    drift.compare()
    stats = meetings.arrive(END, read_rank_stats(ranks.device))
    if not meetings.is_leader:
        meetings.leave(None)  # No answer comes. The watch ends this process.
    watch.dismiss()
    ranks.leave()
    watch.say(summarize(stats, seconds))
