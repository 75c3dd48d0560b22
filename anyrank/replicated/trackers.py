"""wandb runs on rank 0 alone, and also gets the memory of each rank."""

from collections.abc import Callable
from typing import Any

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
    if meetings.is_leader:
        return runs[0]
    folder = facts.pop("dir")
    with meetings.alone():
        run = real(**facts, mode="disabled")
    type(run).dir = property(lambda _run: folder)
    return run


def log_with_memory(real: Callable[..., Any], run: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `wandb.log`. The other ranks' readings are those of their latest reports to the watch."""
    stats = [read_rank_stats(ranks.device), *(report.stats for rank, report in sorted(watch.reports.items()) if rank)]
    is_complete = isinstance(data, dict) and len(stats) == ranks.world_size and not meetings.has_ended
    return real(run, memory_columns(stats) | data if is_complete else data, *args, **kwargs)
