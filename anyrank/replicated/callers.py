"""Who has called a replaced function? That decides whether the ranks must agree on it."""

import sys
from collections.abc import Iterator
from types import FrameType

from anyrank.trainers.locations import is_user_frame

# These keep caches, locks and helpers of their own, in another way on each rank. Every rank does their work itself.
SELF_SUFFICIENT = (
    *("torch._dynamo.convert_frame", "torch._inductor", "torch._functorch", "torch.utils.cpp_extension", "triton"),
    *("numba", "cupy", "multiprocessing", "filelock", "huggingface_hub", "datasets", "wandb"),
    *(
        "joblib.parallel",
        "joblib.externals",
        "joblib.memory",
        "matplotlib.font_manager",
        "matplotlib.texmanager",
        "importlib._bootstrap",
    ),
)
PLUMBING = ("anyrank.replicated.", "anyrank.scripts.patching")


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def frames_of_caller() -> Iterator[FrameType]:
    """Yield the frames from the caller outwards, up to the first of the user's."""
    frame: FrameType | None = sys._getframe(1)
    while frame and module_of(frame).startswith(PLUMBING):
        frame = frame.f_back
    while frame:
        yield frame
        frame = None if is_user_frame(frame) else frame.f_back


def is_called_through(packages: tuple[str, ...]) -> bool:
    return any(_is_in(frame, packages) for frame in frames_of_caller())


def _is_in(frame: FrameType, packages: tuple[str, ...]) -> bool:
    """A script may have a module of its own that is called `datasets`."""
    name = f"{module_of(frame)}."
    return not is_user_frame(frame) and any(name.startswith(f"{package}.") for package in packages)


def is_called_by_script(*helpers: str) -> bool:
    """Whether the user's own code has made the call, perhaps through one of these packages."""
    caller = next((frame for frame in frames_of_caller() if not _is_in(frame, helpers)), None)
    return caller is not None and (is_user_frame(caller) or module_of(caller) == "anyrank.scripts.running")
