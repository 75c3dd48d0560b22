"""Each rank's memory and its wait for data, with warnings for the problems that would not crash a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

MIB = 2**20
# A problem has to last for this many rows of metrics, and this many seconds, before it gets a warning.
LASTING_ROWS = 5
LASTING_SECONDS = 10
IMBALANCE_RATIO = 1.5
IMBALANCE_MIB = 256
MAX_DATA_WAIT_SHARE = 0.35


@dataclass(frozen=True)
class RankStats:
    """One rank's readings. Memory is what torch has allocated on a GPU, or the resident memory on a CPU."""

    memory_mib: float
    peak_mib: float
    reserved_mib: float | None = None
    data_seconds: float = 0.0  # Spent waiting for data since the last row of metrics.
    foreign_gpus: tuple[int, ...] = ()  # Other ranks' GPUs on which this rank has a CUDA context.


def read_rank_stats(device: torch.device, data_seconds: float = 0.0) -> RankStats:
    if device.type != "cuda":
        resident_mib = psutil.Process().memory_info().rss / MIB
        return RankStats(resident_mib, max(resident_mib, _peak_resident_mib()), data_seconds=data_seconds)

    has_context = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined]
    other_gpus = [index for index in range(torch.cuda.device_count()) if index != torch.cuda.current_device()]
    return RankStats(
        memory_mib=torch.cuda.memory_allocated(device) / MIB,
        peak_mib=torch.cuda.max_memory_allocated(device) / MIB,
        reserved_mib=torch.cuda.memory_reserved(device) / MIB,
        data_seconds=data_seconds,
        foreign_gpus=tuple(filter(has_context, other_gpus)),
    )


def memory_columns(all_stats: Sequence[RankStats]) -> dict[str, float]:
    columns = {}
    for rank, stats in enumerate(all_stats):
        columns[f"memory/rank{rank}_mib"] = stats.memory_mib
        if stats.reserved_mib is not None:
            columns[f"memory/rank{rank}_reserved_mib"] = stats.reserved_mib
        columns[f"memory/rank{rank}_peak_mib"] = stats.peak_mib

    memory = [stats.memory_mib for stats in all_stats]
    columns["memory/imbalance"] = max(memory) / max(min(memory), 1e-3)
    return columns


def stats_columns(all_stats: Sequence[RankStats], seconds: float) -> dict[str, float]:
    """Return the columns for a row of metrics that covers `seconds` of training."""
    columns = memory_columns(all_stats)
    columns["data/wait_s"] = _longest_wait(all_stats)
    columns["data/wait_share"] = min(1.0, columns["data/wait_s"] / seconds) if seconds else 0.0
    return columns


class ResourceWarnings:
    """Looks at the ranks' readings over a window of several rows, and gives each kind of warning once."""

    def __init__(self) -> None:
        self._window: list[Sequence[RankStats]] = []
        self._window_seconds = 0.0
        self._given: set[str] = set()

    def check(self, all_stats: Sequence[RankStats], seconds: float) -> dict[str, str]:
        """Take the readings of one more row, and return any new warnings by their ids."""
        self._window.append(all_stats)
        self._window_seconds += seconds
        warnings = {"foreign-gpu": _foreign_gpu_warning(all_stats)}
        if len(self._window) >= LASTING_ROWS and self._window_seconds >= LASTING_SECONDS:
            warnings["memory-imbalance"] = _imbalance_warning(self._window)
            warnings["slow-data"] = _slow_data_warning(self._window, self._window_seconds)
            self._window = []
            self._window_seconds = 0.0

        new_warnings = {kind: text for kind, text in warnings.items() if text and kind not in self._given}
        self._given.update(new_warnings)
        return new_warnings


def _foreign_gpu_warning(all_stats: Sequence[RankStats]) -> str | None:
    for rank, stats in enumerate(all_stats):
        if stats.foreign_gpus:
            return (
                f"Rank {rank} has started CUDA on GPU {stats.foreign_gpus[0]}, which is not its own, and "
                "takes memory there. Look for 'cuda:0', .cuda(0), and torch.load without map_location='cpu'."
            )
    return None


def _imbalance_warning(window: Sequence[Sequence[RankStats]]) -> str | None:
    for all_stats in window:
        memory = [stats.memory_mib for stats in all_stats]
        most = max(memory)
        least = min(memory)
        if most <= IMBALANCE_RATIO * least or most <= least + IMBALANCE_MIB:
            return None
    return (
        f"Rank {memory.index(most)} keeps {most:.0f} MiB, against {least:.0f} on rank {memory.index(least)}. "
        "Look for tensors that only one rank makes or keeps, and for torch.load without map_location='cpu'."
    )


def _slow_data_warning(window: Sequence[Sequence[RankStats]], seconds: float) -> str | None:
    share = min(1.0, sum(map(_longest_wait, window)) / seconds)
    if share <= MAX_DATA_WAIT_SHARE:
        return None
    return (
        f"Training spends {share:.0%} of its time waiting for data. "
        "Raise --workers (for a stream, see --stream-parts), or move costly transforms from the dataset to the device."
    )


def _longest_wait(all_stats: Sequence[RankStats]) -> float:
    return max(stats.data_seconds for stats in all_stats)


def _peak_resident_mib() -> float:
    """Return Linux's high-water mark. `getrusage` would report the launcher's, if that was higher."""
    try:
        after_label = Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1]
    except (OSError, IndexError):
        return 0.0
    return int(after_label.split()[0]) / 1024
