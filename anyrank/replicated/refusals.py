"""The script sees one GPU and no other rank. One that wants to distribute its work itself is refused."""

from collections.abc import Callable
from typing import Any, NoReturn

from anyrank.trainers.errors import UsageError
from anyrank.trainers.locations import SourceLocation, user_location

from .callers import is_called_by_script
from .meetings import meetings

RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE")


def refuse(reason: str, *_args: Any, location: SourceLocation | None = None, **_kwargs: Any) -> NoReturn:
    meetings.abort(
        f"{location or user_location()}: The script is already distributed: it {reason}. `anyrank run` takes a script "
        "for one GPU. Start this one with its own launcher, and find its faults with `anyrank check`.",
        UsageError.status,
    )


def refuse_own_accelerator(real: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """A library such as transformers makes an Accelerator on one GPU too."""
    if is_called_by_script():
        refuse("uses Accelerate")
    real(*args, **kwargs)


def data_parallel_on_one_gpu(
    real: Callable[..., None],
    wrapper: Any,
    module: Any,
    device_ids: Any = None,
    output_device: Any = None,
    dim: int = 0,
) -> None:
    """With a single GPU, DataParallel just calls its module."""
    real(wrapper, module, dim=dim)


def keep_visible_gpu(real: Callable[..., None], environment: Any, name: str, value: str) -> None:
    if name != "CUDA_VISIBLE_DEVICES":
        real(environment, name, value)
