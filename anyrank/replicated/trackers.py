"""wandb runs on rank 0 alone, and also gets the memory of each rank."""

import sys
from collections.abc import Callable
from typing import Any

from torch.utils._pytree import tree_map_only

from anyrank.scripts.patching import replace, wrap
from anyrank.trainers.invariance.splitting.deferred import Deferred
from anyrank.trainers.metrics.memory import memory_columns, read_rank_stats

from .meetings import meetings
from .once import once
from .ranks import ranks
from .watch import watch


def start_wandb(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stands in for `wandb.init`. The other ranks get a disabled run with the same name, folder and config."""
    if not meetings.is_in_step():
        return real(*args, **kwargs) if meetings.is_leader else real(mode="disabled")
    runs = []

    def start() -> dict[str, Any]:
        run = real(*args, **kwargs)
        runs.append(run)
        return {"id": run.id, "name": run.name, "project": run.project, "config": dict(run.config), "dir": run.dir}

    facts = once("wandb.init", start)
    if not meetings.is_leader:
        folder = facts.pop("dir")
        with meetings.alone():
            runs.append(real(**facts, mode="disabled"))
        type(runs[0]).dir = property(lambda _run: folder)
    (run,) = runs
    wrap(run, "log", _log_with_memory)
    replace(sys.modules["wandb"], log=run.log)
    return run


def _log_with_memory(real: Callable[..., Any], data: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `wandb.log`. The other ranks' readings are those of their latest reports to the watch."""
    data = tree_map_only(Deferred, Deferred.joined, data)
    stats = [read_rank_stats(ranks.device), *(report.stats for rank, report in sorted(watch.reports.items()) if rank)]
    is_complete = isinstance(data, dict) and len(stats) == ranks.world_size and not meetings.has_ended
    return real(memory_columns(stats) | data if is_complete else data, *args, **kwargs)
