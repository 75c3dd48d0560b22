"""What `anyrank run` says at the end: how much was split, each rank's peak memory, and what would be faster."""

from collections.abc import Sequence

from anyrank.trainers.metrics.memory import MAX_DATA_WAIT_SHARE, RankStats

from .calls import calls
from .loaders import loading
from .ranks import ranks

MIN_WAIT_SECONDS = 2


def summarize(stats: Sequence[RankStats], seconds: float) -> str:
    work = calls.meter.work
    kind = "GPU" if ranks.device.type == "cuda" else "process"
    lines = [f"{ranks.world_size} processes ran the script, and about {work.split_share():.0%} of its work was split."]
    lines.append(f"split        {work.name_split()}")
    if work.unsplit_names:
        lines.append(f"not split    {work.name_unsplit()}")
    lines.append(
        "peak memory  " + ", ".join(f"{kind} {rank}: {each.peak_mib:,.0f} MiB" for rank, each in enumerate(stats))
    )

    advice = [work.advice()] if work.advice() else []
    waited = sum(loading.seconds.values())
    if waited > max(MIN_WAIT_SECONDS, MAX_DATA_WAIT_SHARE * seconds):
        location = max(loading.seconds, key=loading.seconds.__getitem__)
        advice.append(
            f"{location}: {waited / seconds:.0%} of the time went into waiting for batches. Raise num_workers"
        )
    if not work.split_names and not advice:
        place = f"before {calls.meter.first_backward}" if calls.meter.first_backward else "in the script"
        advice.append(f"No module is called with a batch {place}. Write `model(x)`, and not `model.forward(x)`")
    lines += [f"more speed   {each}" for each in advice]
    return "\n  ".join(lines)
