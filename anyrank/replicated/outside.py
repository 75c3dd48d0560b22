"""What a script learns from outside of its process must be the same on all ranks: the clock, fresh seeds, answers."""

import io
import urllib.response
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from anyrank.trainers.batching.rng import make_key
from anyrank.trainers.invariance.splitting.call_probe import CannotSplit
from anyrank.trainers.locations import user_location

from .callers import SELF_SUFFICIENT, frames_of_caller, is_called_by_script, is_called_through, module_of
from .calls import calls
from .meetings import meetings
from .once import once
from .proxy import on_rank_0
from .ranks import ranks

HELPERS = ("os", "uuid", "random", "secrets", "subprocess", "platform")  # These pass a script's call on.
NAMING_FOLDERS = (
    "torch.utils.tensorboard.writer",
    "tensorboardX.writer",
    "hydra.core.utils",
)  # They do so by the date.

_seeds_given: Counter[Any] = Counter()


def ask(what: str, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a function such as `time.time`. A library that calls it, as for a progress bar, gets its own."""
    if not meetings.is_in_step() or calls.is_running or not is_called_by_script(*HELPERS):
        return real(*args, **kwargs)
    return once(what, partial(real, *args, **kwargs), may_draw=False)


def ask_for_the_date(what: str, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if meetings.is_in_step() and module_of(next(frames_of_caller())) in NAMING_FOLDERS:
        return once(what, partial(real, *args, **kwargs), may_draw=False)
    return ask(what, real, *args, **kwargs)


def command(what: str, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a function such as `subprocess.run`. Rank 0 does what the script asks for."""
    if meetings.is_in_step() and calls.is_running and is_called_by_script(*HELPERS):
        raise CannotSplit(f"it calls {what}")
    return ask(what, real, *args, **kwargs)


def log(real: Callable[..., None], logger: Any, record: Any) -> None:
    """Stands in for `Logger.handle`. A probe would repeat the script's message, and a piece would change it."""
    if calls.is_running and meetings.is_in_step() and is_called_by_script("logging"):
        raise CannotSplit("it logs")
    real(logger, record)


def handle(what: str, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a function that opens something which only one process may have."""
    if not meetings.is_in_step() or calls.is_running or not is_called_by_script():
        return real(*args, **kwargs)
    return on_rank_0(what, partial(real, *args, **kwargs))


def new_handle(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `__new__` of such a class. If it returns a proxy, Python does not call `__init__`."""
    is_read_only = cls.__name__ == "File" and (*args[1:], kwargs.get("mode", "r"))[0] == "r"  # Every rank reads HDF5.
    is_for_all = is_read_only or cls.__name__ == "ThreadPool"  # Threads may change each rank's own variables.
    if (
        not meetings.is_in_step()
        or calls.is_running
        or is_for_all
        or not is_called_by_script("multiprocessing.context")
    ):
        return object.__new__(cls)
    return on_rank_0(cls.__name__, partial(cls, *args, **kwargs))


def request(what: str, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a function that uses the network, whoever calls it."""
    if not meetings.is_in_step() or calls.is_running or is_called_through(SELF_SUFFICIENT):
        return real(*args, **kwargs)
    return once(what, partial(real, *args, **kwargs))


def open_url(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stands in for `urlopen`. A connection cannot be shared, so rank 0 reads all of the response."""
    if not meetings.is_in_step() or calls.is_running or is_called_through(SELF_SUFFICIENT):
        return real(*args, **kwargs)

    def download() -> tuple[Any, ...]:
        with real(*args, **kwargs) as response:
            return response.read(), response.headers, response.url, response.status

    body, headers, url, status = once("urlopen", download)
    response: Any = urllib.response.addinfourl(io.BytesIO(body), headers, url, status)
    response.getheader = headers.get
    response.length = len(body)
    return response


def fresh_bits(real: Callable[[int], int], count: int) -> int:
    """Stands in for the system's randomness where it seeds a generator, in the script or in a library.

    This needs no meeting. The bits follow from the job's own fresh seed, the line that asks, and how often it has.
    """
    if not meetings.is_in_step():
        return real(count)
    caller = next(frames_of_caller())
    location = user_location()
    place = (module_of(caller), caller.f_lineno, location.line if location else 0)
    _seeds_given[place] += 1
    words = [make_key(ranks.fresh_seed, *place, _seeds_given[place], word) % 2**64 for word in range(count // 64 + 1)]
    return sum(word << 64 * number for number, word in enumerate(words)) % 2**count
