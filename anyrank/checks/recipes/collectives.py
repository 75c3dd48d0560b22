"""Finding a recipe's own uses of torch.distributed that cannot work.

A loss sees a group of one rank, so its collectives do no harm there. But one process has no group at all, and a stream
or a sampler sees the real one. So the code is told that there is a group, and its questions are noted.
"""

import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch.distributed as dist

from anyrank.scripts.patching import caller_of_wrapped, wrap
from anyrank.trainers.batching.stream_part import StreamPart
from anyrank.trainers.batching.user_sampler import UserSampler
from anyrank.trainers.locations import SourceLocation, is_user_frame, recipe_frames, user_location

from ..findings import Findings

ANSWERS = {"is_initialized": True, "get_world_size": 2, "get_rank": 0}
ANSWERS_ALONE = {"is_initialized": False, "get_world_size": 1, "get_rank": 0}
READING_IN_ORDER = (StreamPart._take.__code__, UserSampler._draw.__code__)


class PretendGroup:
    """Tells the user's streams and samplers that they are on the first of two ranks."""

    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self._is_watching = False
        self._questions: dict[str, SourceLocation | None] = {}  # The line that first asked each one.

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Import the recipe's file inside this context, since it may import these functions by name."""
        with ExitStack() as stack:
            for name in ANSWERS:
                stack.enter_context(wrap(dist, name, partial(self._answer, name)))
            yield

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Run the recipe's functions inside this context. The first collective is reported, and ends the context.

        Build the recipe outside of it. Code that believed in a group there might wrap its model in DDP.
        """
        self._is_watching = True
        try:
            yield
        except Exception as error:
            location = _call_into_distributed(error)
            if location is None:
                raise
            self.findings.report("needs-process-group", location)
        else:
            if "is_initialized" not in self._questions:
                for location in self._questions.values():
                    self.findings.report("needs-process-group", location)
        finally:
            self._is_watching = False

    def _answer(self, name: str, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (self._is_watching and is_user_frame(caller_of_wrapped())):
            return real(*args, **kwargs)
        self._questions.setdefault(name, user_location())
        if not any(frame.f_code in READING_IN_ORDER for frame in recipe_frames()):
            return ANSWERS_ALONE[name]
        if name == "get_world_size":
            self.findings.report("sharded-by-rank", user_location())
        return ANSWERS[name]


def _call_into_distributed(error: Exception) -> SourceLocation | None:
    """Return the user's last line before the traceback enters torch.distributed, or None if it never does.

    Lines further in are not to blame. A collective hands a subclass of Tensor to that class's `__torch_function__`.
    """
    location = None
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").startswith("torch.distributed."):
            return location
        if is_user_frame(frame):
            location = SourceLocation(frame.f_code.co_filename, line)
    return None
