"""Running a script once on the pretend GPUs."""

import importlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from anyrank.scripts.processes import Run, run_processes
from anyrank.scripts.sandbox.plan import Plan

from ..pretend.nvidia_smi import GPU_COUNT
from . import RUNTIME
from .records import Launcher, Record, Settings


@dataclass
class Attempt(Run[Record]):
    settings: Settings

    @property
    def steps(self) -> int:
        return max((record.steps for record in self.records), default=0)


def run_once(settings: Settings, scratch: Path, deadline: float) -> Attempt:
    count = GPU_COUNT if settings.launcher is Launcher.TORCHRUN else 1
    main = partial(_run_main, settings)
    run = run_processes(main, count, Record, scratch, settings.permissions, settings.outputs, deadline)
    return Attempt(**vars(run), settings=settings)


def _run_main(settings: Settings, rank: int, plan: Plan) -> None:
    """Only the script's processes import the runtime."""
    importlib.import_module(RUNTIME).main(settings, rank, plan)
