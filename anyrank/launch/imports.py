"""Loading torch and the rest of a job quickly. This needs no torch."""

import gc
import sys
from importlib import import_module


def load_libraries() -> None:
    """Call this at the start of a process that is a job's own, before any of the user's code.

    Importing torch makes a million objects that are never freed. The garbage collector would look through them again
    and again, and once more at the exit, which takes about two seconds in all. So it is told to leave them alone.
    """
    if "torch" in sys.modules:
        return
    gc.disable()
    try:
        import_module("anyrank.job")
    finally:
        gc.freeze()
        gc.enable()
