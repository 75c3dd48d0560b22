"""A run's folder, as Python objects."""

import inspect
import json
import math
import sys
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .custom.options import split_recipe_name
from .recipes import RecipeSource, build_recipe, options_class
from .trainers import UsageError
from .trainers.batching.rng import seeded_for_building
from .trainers.checkpoint.run_folder import BEST_WEIGHTS, CONFIG, LAST_WEIGHTS, SUMMARY, read_metrics
from .trainers.checkpoint.weights import Weights, load_weights, read_weights
from .trainers.distributed.context import weight_dtype
from .trainers.invariance.precision import cast_model, holds_half_weights
from .trainers.metrics.report import curves_by_chart
from .trainers.options import read_options
from .zoo import ZOO

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Run:
    """What `train` and `load` return. Its files are read at once, so a later job in the folder changes nothing."""

    folder: Path
    options: dict[str, Any]
    """The resolved options, as in config.yaml."""
    history: list[dict[str, Any]]
    """The rows of metrics.jsonl."""
    summary: dict[str, Any]
    weights: dict[str, Tensor]
    """The last weights. They are empty until the run has saved."""
    best_weights: dict[str, Tensor]

    def __init__(self, folder: Path, recipe: RecipeSource = None) -> None:
        if not (folder / CONFIG).is_file():
            raise UsageError(f"{folder} holds no run: it has no {CONFIG}.")
        stored = read_options(folder / CONFIG)
        self._options = options_class(str(stored.get("model"))).resolve(stored)
        self._source = recipe
        self.folder = folder
        self.options = self._options.stored()
        self.history = read_metrics(folder)
        try:
            self.summary = json.loads((folder / SUMMARY).read_bytes())
            last = _read_weights_if_saved(folder / LAST_WEIGHTS)
            best = _read_weights_if_saved(folder / BEST_WEIGHTS)
        except (OSError, ValueError) as error:
            raise UsageError(f"Cannot read the run in {folder}: {error}") from None
        self.weights = last.tensors
        self.best_weights = best.tensors
        self._facts = last.facts

    @cached_property
    def model(self) -> nn.Module:
        """The network with the last weights, on the CPU and in eval mode. For your own model, this runs its recipe."""
        if not self.weights:
            raise UsageError(f"The run in {self.folder} has not saved any weights.")
        with seeded_for_building(self._options.seed):
            model = self._build_model()
        dtype = weight_dtype(self._options.precision)
        cast_model(model, torch.device("cpu"), dtype, keep_frozen_half=holds_half_weights(self.weights))
        load_weights(model, self.weights, self.folder)
        return model.eval()

    def plot(self) -> "Figure":
        """Return the curves as a matplotlib figure. A notebook shows it."""
        try:
            from matplotlib import pyplot
        except ImportError:
            raise UsageError("Plotting needs matplotlib: pip install 'anyrank[notebook]'.") from None
        charts = curves_by_chart(self.history)
        columns = max(1, min(3, len(charts)))
        rows = max(1, math.ceil(len(charts) / columns))
        figure = pyplot.figure(figsize=(4 * columns, 2.8 * rows), layout="constrained")
        for number, (title, curves) in enumerate(charts.items(), start=1):
            axes = figure.add_subplot(rows, columns, number, title=title, xlabel="step")
            for label, points in curves.items():
                steps, values = zip(*points, strict=True)
                axes.plot(steps, values, ".-" if len(points) < 30 else "-", label=label)
            if any(curves):
                axes.legend()

        if "inline" in pyplot.get_backend():
            # A notebook would show a returned figure twice. So it is shown now, and then made to show nothing.
            from IPython.display import display

            pyplot.close(figure)
            display(figure)
            figure._ipython_display_ = lambda: None  # type: ignore[attr-defined]
        return figure

    def __repr__(self) -> str:
        return f"<Run {self.folder}: {self.summary['status']} at step {self.summary['steps']}>"

    def _build_model(self) -> nn.Module:
        name = self._options.model
        if name in ZOO:  # This needs no data, which may be gone.
            return ZOO[name].load().network(self._options, self._facts)
        if isinstance(self._source, str):
            return build_recipe(self._options.model_copy(update={"model": self._source})).model
        return build_recipe(self._options, self._source or _function_in_main_module(name)).model


def _function_in_main_module(name: str) -> RecipeSource:
    """Look for a recipe without a file among the globals of the running notebook or script."""
    file, function_name = split_recipe_name(name)
    function = getattr(sys.modules["__main__"], function_name, None)
    return function if file is None and inspect.isfunction(function) else None


def _read_weights_if_saved(file: Path) -> Weights:
    if not file.exists():
        return Weights(tensors={}, facts={}, options={}, data={})
    return read_weights(file, strip_prefixes=False)
