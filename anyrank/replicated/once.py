"""Running a function on rank 0 alone, and giving every rank its outcome."""

import io
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyrank.trainers.batching.rng import RNGState
from anyrank.trainers.distributed.joining import memory_order

from .drift import generator_positions
from .meetings import meetings
from .ranks import ranks
from .signals import signals

MAX_INLINE_BYTES = 2**20  # A larger tensor travels through the process group, and so does each that is on a GPU.


class _Answer(NamedTuple):
    outcome: bytes  # A pickle of the result, the exception, and the generators if the function has drawn from them.
    tensors: list[tuple[Any, ...]]  # The shape, order, dtype and device of each that follows by a broadcast.
    handled_signals: list[int]  # Rank 0 has run their handlers while it ran the function.
    new_signals: list[int]


def once(what: str, function: Callable[[], Any], *, may_draw: bool = True) -> Any:
    """The others wait meanwhile, so they have read a file before it changes, and find it whole afterwards."""
    meetings.arrive(what)
    if meetings.is_leader:
        result, error, answer = _lead(function, may_draw=may_draw)
    else:
        result, error, answer = _follow()
    if answer.new_signals:
        signals.handle(answer.new_signals)
    if error is not None:
        raise error
    return result


def _lead(function: Callable[[], Any], *, may_draw: bool) -> tuple[Any, BaseException | None, _Answer]:
    before = generator_positions() if may_draw else None
    result = error = None
    with meetings.alone():
        try:
            with signals.taken_at_once():
                result = function()
        except BaseException as caught:
            error = caught
        generators = RNGState.capture() if may_draw and generator_positions() != before else None
        pickler = _Pickler()
        try:
            pickler.dump((result, _that_can_travel(error), generators))
        except Exception as failure:
            meetings.abort(f"{meetings.describe_place()}: The result cannot be sent to the other ranks: {failure}.")

    specs = [(each.shape, memory_order(each), each.dtype, each.device) for each in pickler.large]
    answer = _Answer(pickler.stream.getvalue(), specs, signals.take_handled(), signals.take_pending())
    meetings.leave(answer)
    for tensor, (_, order, _, _) in zip(pickler.large, specs, strict=True):
        ranks.broadcast(tensor.permute(order).to(ranks.device, non_blocking=True).contiguous(), 0).wait()
    return result, error, answer


def _follow() -> tuple[Any, BaseException | None, _Answer]:
    answer = meetings.leave(None)
    unpickler = _Unpickler(io.BytesIO(answer.outcome))
    for shape, order, dtype, device in answer.tensors:
        tensor = torch.empty_permuted(shape, order, dtype=dtype, device=ranks.device)
        ranks.broadcast(tensor.permute(order), 0).wait()
        unpickler.large.append(tensor.to(device))
    with meetings.alone():
        signals.repeat(answer.handled_signals)
        result, error, generators = unpickler.load()
    if generators:
        generators.restore()
    return result, error, answer


def _that_can_travel(error: BaseException | None) -> BaseException | None:
    """The other ranks need an exception that the same `except` catches. Not every one survives a pickle."""
    if error is None:
        return None
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return _BareException(type(error), str(error))  # type: ignore[return-value]


class _BareException(NamedTuple):
    cls: type[BaseException]
    message: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _make_exception, tuple(self)


def _make_exception(cls: type[BaseException], message: str) -> BaseException:
    return cls.__new__(cls, message)


class _Pickler(pickle.Pickler):
    """A plain pickle would copy all of a dataset for one slice of it."""

    def __init__(self) -> None:
        self.stream = io.BytesIO()
        self.large: list[Tensor] = []
        super().__init__(self.stream)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor or value.layout != torch.strided or value.is_quantized:
            return NotImplemented
        tensor = value.detach().resolve_conj()
        if tensor.numel() and (not tensor.is_cpu or tensor.nbytes > MAX_INLINE_BYTES):
            self.large.append(tensor)
            return _large_tensor, (len(self.large) - 1, value.requires_grad)
        order = memory_order(tensor)
        data = tensor.cpu().permute(order).contiguous().view(-1).view(torch.uint8).numpy() if tensor.numel() else b""
        return _small_tensor, (bytearray(data), tensor.shape, order, tensor.dtype, tensor.device, value.requires_grad)


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.large: list[Tensor] = []

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _large_tensor.__name__):
            large = self.large
            return lambda number, requires_grad: large[number].requires_grad_(requires_grad)
        return super().find_class(module, name)


def _large_tensor(number: int, requires_grad: bool) -> Tensor:
    raise AssertionError("Only its name stands in the pickle.")


def _small_tensor(data: bytearray, shape: Any, order: Any, dtype: Any, device: Any, requires_grad: bool) -> Tensor:
    tensor = torch.empty_permuted(shape, order, dtype=dtype, device=device)
    if data:
        tensor.permute(order).view(-1).copy_(torch.frombuffer(data, dtype=dtype))
    return tensor.requires_grad_(requires_grad)
