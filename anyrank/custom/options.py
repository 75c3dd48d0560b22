"""The options of a user's recipe, which is named FILE.py:FUNCTION, or python:NAME if it has no file."""

import inspect
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from anyrank.trainers import Options, Tag
from anyrank.trainers.options import OptimizerName, Schedule

NO_FILE = "python"


class CustomOptions(Options):
    """Your own model: FUNCTION returns an anyrank.Recipe. It gets --data and --seed if it has such parameters.

    Its other parameters are options too, if they have simple types.
    """

    # Any other name is meant for the recipe's function. `RecipeFactory` checks those once the recipe's file has run.
    model_config = ConfigDict(extra="allow")

    _resumed_options: frozenset[str] = frozenset()

    model: Annotated[str, Tag.MAY_CHANGE]  # The recipe's file may move.
    """What to train."""
    data: Annotated[str | None, Tag.MAY_CHANGE, Tag.PATH] = None
    """Passed to the function's parameter `data`."""
    val_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of training samples to validate on, if the recipe has no `val`."""
    lr: Annotated[PositiveFloat | None, Tag.WARN_IF_CHANGED] = None  # type: ignore[assignment]
    """The learning rate (default: the recipe's optimizer's, or 0.001). Never scale it by the number of processes."""
    # Where the recipe decides one of these itself, a run stores None. Anywhere else, None stands for the default.
    epochs: Annotated[PositiveInt | None, Tag.WARN_IF_CHANGED] = 10  # type: ignore[assignment]
    """Passes over the training samples."""
    optimizer: OptimizerName | None = "adam"  # type: ignore[assignment]
    """The optimizer, unless the recipe has its own. sgd has momentum 0.9."""
    weight_decay: NonNegativeFloat | None = 0.0  # type: ignore[assignment]
    """The optimizer's weight decay, unless the recipe has its own optimizer."""
    schedule: Schedule | None = "constant"  # type: ignore[assignment]
    """How the learning rate falls, unless the recipe has its own schedule: cosine each step, and linear each epoch."""

    @property
    def recipe_options(self) -> dict[str, Any]:
        """The options of the recipe's function. Building the recipe checks and completes this dict in place."""
        assert self.model_extra is not None
        return self.model_extra

    @property
    def resumed_options(self) -> frozenset[str]:
        """The names of the options that the resumed run has stored. There are none if the run is new."""
        return self._resumed_options

    def note_resumed_options(self, names: Collection[str]) -> None:
        self._resumed_options = frozenset(names)

    @property
    def name(self) -> str:
        file, function = split_recipe_name(self.model)
        return function if file is None else file.stem

    @property
    def public_name(self) -> str:
        file, function = split_recipe_name(self.model)
        return function if file is None else f"{file.stem}:{function}"

    @property
    def checks_batches(self) -> bool:
        """--no-rehearse says that nobody wants to know whether the result depends on how a batch is split."""
        return self.guards and self.rehearse

    def how_to_resume(self, folder: Path, processes: int = 1, machines: int = 1) -> str:
        file, _ = split_recipe_name(self.model)
        if file:
            return super().how_to_resume(folder, processes, machines)
        launch = f", processes={processes}" if processes > 1 and machines == 1 else ""
        return f"anyrank.train(..., out={str(folder)!r}, resume=True{launch})"


def is_custom(model: str) -> bool:
    return ":" in model or model.endswith(".py")


def split_recipe_name(model: str) -> tuple[Path | None, str]:
    """Return the file and the function. A bare FILE.py stands for FILE.py:recipe."""
    if model.endswith(".py"):
        model += ":recipe"
    file, _, function = model.rpartition(":")
    if file == NO_FILE:
        return None, function
    return Path(file).expanduser().absolute(), function


def recipe_name(source: object) -> str:
    """Return a name for a recipe, or for a function that returns one. If it has a file, the name finds it again."""
    if not inspect.isfunction(source):
        model = getattr(source, "model", source)
        return f"{NO_FILE}:{type(model).__name__}"

    module = sys.modules.get(source.__module__)
    file = getattr(module, "__file__", None)
    is_importable = source.__module__ != "__main__" and getattr(module, source.__name__, None) is source
    if file and is_importable:
        return f"{file}:{source.__name__}"
    return f"{NO_FILE}:{source.__name__.strip('<>')}"  # A lambda is called "<lambda>".
