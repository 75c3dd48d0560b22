"""torchmetrics objects as metrics.

A metric such as AUROC is no mean over the samples, and some even look at each batch to tell logits from
probabilities. So the arguments of each `update` are gathered over the ranks, and every rank updates its own copy of the
metric with the whole global batch. The result is that of a plain loop on one process.
"""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..batching.batch import MicroBatch
from ..distributed.context import DistributedContext
from ..errors import UsageError
from ..patches import replacing

Call = tuple[tuple[Any, ...], dict[str, Any]]  # The positional and the keyword arguments of one `update`.


def is_metric_object(value: Any) -> bool:
    torchmetrics = sys.modules.get("torchmetrics")  # A recipe that uses it has imported it.
    return torchmetrics is not None and isinstance(value, torchmetrics.Metric | torchmetrics.MetricCollection)


class MetricCalls(NamedTuple):
    """What stands for a metric object in the result of `RecordingMetrics`."""

    number: int  # Its place in `RecordingMetrics.originals`.
    calls: list[Call]


class RecordingMetrics:
    """Wraps a recipe's `metrics`, and notes what that gives to the metric objects which it returns."""

    def __init__(self, function: Callable[..., Any], objects: Sequence[Any], dtype: torch.dtype) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self.objects = objects
        for metric in chain.from_iterable(each.modules() for each in objects):
            if hasattr(metric, "sync_on_compute"):  # torchmetrics must start no collective of its own.
                metric.sync_on_compute = False
                metric.dist_sync_on_step = False
                metric._to_sync = False
        self.originals = [deepcopy(metric) for metric in objects]
        if dtype == torch.float64:
            for metric in self.originals:
                metric.set_dtype(dtype)

    def __call__(self, *args: Any, keys: Tensor, **counters: Any) -> Any:
        for metric in self.objects:
            metric.to(keys.device)
        with _recording(self.objects) as calls:
            result = self.function(*args, keys=keys, **counters)

        if is_metric_object(result):
            result = {"" if isinstance(result, torch.nn.ModuleDict) else type(result).__name__: result}
        if not isinstance(result, Mapping):
            return result
        return {name: self._replace(name, value, calls) for name, value in result.items()}

    def _replace(self, name: str, value: Any, calls: Mapping[int, list[Call]]) -> Any:
        if not is_metric_object(value):
            return value
        numbers = [number for number, metric in enumerate(self.objects) if metric is value]
        if not numbers:
            raise UsageError(f"Make the metric {name!r} once, in the recipe's function, and not in each call.")
        own_calls = list(calls[id(value)])
        for member in value.values() if isinstance(value, torch.nn.ModuleDict) else ():
            if not own_calls and calls[id(member)]:
                raise UsageError(f"Update the collection {name!r} itself, or return its metrics one by one.")
        value.reset()
        return MetricCalls(numbers[0], own_calls)


@contextmanager
def _recording(objects: Sequence[Any]) -> Iterator[Mapping[int, list[Call]]]:
    """Yield each object's calls by its id. Calling a metric counts once, although that calls `update` in turn."""
    calls: dict[int, list[Call]] = defaultdict(list)
    running: set[int] = set()

    def recorded(metric_id: int, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if metric_id in running:
            return method(*args, **kwargs)
        calls[metric_id].append(tree_map_only(Tensor, _cpu_copy, (args, kwargs)))
        running.add(metric_id)
        try:
            return method(*args, **kwargs)
        finally:
            running.remove(metric_id)

    with ExitStack() as stack:
        for metric in objects:
            for name in ("update", "forward"):
                replacement = functools.partial(recorded, id(metric), getattr(metric, name))
                stack.enter_context(replacing(metric, name, replacement))
        yield calls


def _cpu_copy(tensor: Tensor) -> Tensor:
    is_half = tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.detach().to("cpu", torch.float32 if is_half else tensor.dtype, copy=True)


def split_off_metric_calls(result: Any) -> tuple[Any, dict[str, MetricCalls]]:
    """Return the ordinary terms of what `metrics` returned, and the calls to metric objects."""
    if not isinstance(result, Mapping):
        return result, {}
    calls = {name: value for name, value in result.items() if isinstance(value, MetricCalls)}
    return {name: value for name, value in result.items() if name not in calls}, calls


class MetricAccumulator:
    """Fresh copies of the metric objects, for one pass over a split. All ranks must call `end_batch` together."""

    def __init__(self, function: Any, distributed: DistributedContext) -> None:
        self.originals = function.originals if isinstance(function, RecordingMetrics) else []
        self.distributed = distributed
        self.metrics: dict[str, Any] = {}
        self._pending: list[tuple[int, dict[str, MetricCalls]]] = []

    def add(self, calls: dict[str, MetricCalls], micro_batch: MicroBatch) -> None:
        if calls and not micro_batch.is_padding:
            self._pending.append((micro_batch.offset, calls))

    def end_batch(self) -> None:
        if not self.originals:
            return
        gathered = chain.from_iterable(self.distributed.all_gather_object(self._pending))
        self._pending = []
        calls_by_name: dict[str, list[list[Call]]] = defaultdict(list)
        for _, micro_batch_calls in sorted(gathered, key=lambda item: item[0]):
            for name, (number, calls) in micro_batch_calls.items():
                if name not in self.metrics:
                    self.metrics[name] = deepcopy(self.originals[number]).to(self.distributed.device)
                calls_by_name[name].append(calls)

        for name, calls_by_micro_batch in calls_by_name.items():
            for call in _join_calls(calls_by_micro_batch):
                args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(self.distributed.device), call)
                self.metrics[name].update(*args, **kwargs)

    def compute(self) -> dict[str, Tensor]:
        scores: dict[str, Any] = {}
        for name, metric in self.metrics.items():
            value = metric.compute()
            if isinstance(value, Mapping):
                scores |= {f"{name}_{key}".lstrip("_"): item for key, item in value.items()}
            else:
                scores[name] = value
        return {name: value for name, value in scores.items() if isinstance(value, Tensor)}


def _join_calls(calls_by_micro_batch: list[list[Call]]) -> list[Call]:
    """Return the calls that the whole batch would have made. If they cannot be joined, they are made one by one."""
    try:
        joined = []
        for calls in zip(*calls_by_micro_batch, strict=True):
            args = tuple(_join(values) for values in zip(*(args for args, _ in calls), strict=True))
            kwargs = {name: _join([kwargs[name] for _, kwargs in calls]) for name in calls[0][1]}
            joined.append((args, kwargs))
    except (ValueError, KeyError, RuntimeError):  # For example, the micro-batches were padded to different lengths.
        return list(chain.from_iterable(calls_by_micro_batch))
    return joined


def _join(values: Sequence[Any]) -> Any:
    if isinstance(values[0], Tensor):
        return torch.cat(list(values))
    if isinstance(values[0], list | tuple):
        return list(chain.from_iterable(values))
    if any(value != values[0] for value in values):
        raise ValueError("The arguments differ, and have no rows to join.")
    return values[0]
