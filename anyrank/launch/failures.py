"""What to tell the user when a job fails."""

import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

import torch.distributed as dist

from anyrank.trainers.distributed.ranks import launched_world_size, local_rank
from anyrank.trainers.errors import RunError
from anyrank.trainers.locations import is_recipe_call, is_user_frame
from anyrank.trainers.memory.advice import MemoryUse
from anyrank.trainers.out_of_memory import is_memory_of_gpu, is_out_of_memory

JOIN_GRACE_SECONDS = 3  # The ranks start at slightly different times.
LOST_CONTACT = re.compile(r"(closed|reset) by (remote )?peer|Broken pipe|ncclRemoteError")
NETWORK_ERROR = re.compile(r"gloo|nccl|connect|socket|address", re.IGNORECASE)
LIBRARY_FILE = re.compile(r"[/\\](torch|accelerate)[/\\]|python[\d.]+[/\\](?!site-packages)")


@contextmanager
def join_deadline(timeout: float, report_failure: Callable[[str], None]) -> Iterator[None]:
    """Join the other ranks inside this context. If that takes too long, this process exits."""
    if launched_world_size() == 1:
        yield
        return

    def give_up() -> None:
        if local_rank() == 0:
            report_failure(_cannot_join(f"They did not all arrive within {timeout:g} s (--timeout)."))
        else:
            threading.Event().wait(1)  # A launcher ends all ranks when one exits, perhaps before the first has printed.
        os._exit(1)

    timer = threading.Timer(timeout + JOIN_GRACE_SECONDS, give_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, RunError) or not (isinstance(error, dist.DistError) or NETWORK_ERROR.search(str(error))):
            raise
        raise RunError(_cannot_join(f"torch says: {str(error).strip().splitlines()[0]}")) from None
    finally:
        timer.cancel()


def _cannot_join(cause: str) -> str:
    address = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
    return (
        f"The {launched_world_size()} ranks could not join each other through {address}. {cause}\n"
        "Check that every machine has been started and can reach that address. If a machine's host name does not "
        "resolve to the network that they share, name the interface in GLOO_SOCKET_IFNAME, or on GPUs in "
        "NCCL_SOCKET_IFNAME."
    )


def is_lost_contact(error: BaseException) -> bool:
    """Whether an exception is only a consequence of another rank's end."""
    if isinstance(error, RunError) or not isinstance(error, RuntimeError | ConnectionError):
        return False
    return bool(LOST_CONTACT.search(str(error)))


def explain_exception(error: BaseException, rank: int | None, memory: MemoryUse) -> tuple[int, str]:
    """Return the exit status and the message for an exception. `rank` is None if there is only one."""
    on_rank = "" if rank is None else f" on rank {rank}"
    if isinstance(error, RunError):
        return error.status, str(error)
    if isinstance(error, KeyboardInterrupt):
        return 130, "Interrupted."
    if is_out_of_memory(error):
        return 1, f"Out of memory{on_rank}. {memory.advice(is_on_gpu=is_memory_of_gpu(error))}\n{error}"
    if rank is not None and is_lost_contact(error):
        return 1, f"Rank {rank} lost contact with another, which has died or been cut off."
    return 1, f"Training failed{on_rank}.\n{_format_user_traceback(error)}"


def _format_user_traceback(error: BaseException) -> str:
    """Format a traceback from the first line of the user's code on. The way there through the loop is left out."""
    start = error.__traceback__
    while start and not is_user_frame(start.tb_frame):
        start = start.tb_next
    return "".join(traceback.format_exception(type(error), error, start or error.__traceback__)).rstrip()


def running_sample_call() -> FrameType | None:
    """Return the outermost frame in which the main thread loads samples, or runs a recipe's function on them."""
    innermost = sys._current_frames()[threading.main_thread().ident or 0]
    outermost = None
    for frame, _ in traceback.walk_stack(innermost):
        is_loading = frame.f_globals.get("__name__", "").startswith("anyrank.trainers.batching.")
        if is_loading or is_recipe_call(frame.f_code.co_filename, frame.f_code.co_name):
            outermost = frame
    return outermost


def main_thread_location() -> str:
    """Return the innermost line of the main thread that is the user's, or else that is outside of the libraries."""
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    innermost_first = list(traceback.walk_stack(frame))
    outside_libraries = [pair for pair in innermost_first if not LIBRARY_FILE.search(pair[0].f_code.co_filename)]
    # The user's script has also started the job. Only the frames inside the job are of interest.
    in_job = []
    for frame, line in outside_libraries:
        if frame.f_globals.get("__name__") == "anyrank.job":
            break
        in_job.append((frame, line))
    in_user_code = [pair for pair in in_job if is_user_frame(pair[0])]
    frame, line = (in_user_code or outside_libraries or innermost_first)[0]
    return f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
