"""A run's folder, as Python objects."""

import inspect
import json
import math
import os
import sys
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import yaml
from torch import Tensor, nn

from .config.validation import check_options
from .configuration import options_for_using
from .custom.factory import as_factory
from .custom.options import split_recipe_name
from .custom.trust import require_consent
from .predicting import predict_dataset
from .recipes import RecipeSource, build_recipe, options_class
from .trainers import Options, UsageError, warn
from .trainers.batching.rng import seeded_for_building
from .trainers.checkpoint.config_file import read_options
from .trainers.checkpoint.recipe_source import read_source, remark_on_edits
from .trainers.checkpoint.run_folder import BEST_WEIGHTS, CONFIG, LAST_WEIGHTS, SUMMARY, read_metrics
from .trainers.checkpoint.weights import Weights, read_weights
from .trainers.distributed.context import weight_dtype
from .trainers.invariance.precision import cast_model, holds_half_weights
from .trainers.metrics.report import curves_by_chart
from .zoo import ZOO

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Run:
    """What `train` and `load` return. Its files are read at once, so a later job in the folder changes nothing."""

    folder: Path
    options: dict[str, Any]
    """The resolved options, as in config.yaml. Those of the recipe's function are among them."""
    history: list[dict[str, Any]]
    """The rows of metrics.jsonl."""
    summary: dict[str, Any]
    weights: dict[str, Tensor]
    """The last weights. They are empty until the run has saved."""
    best_weights: dict[str, Tensor]

    def __init__(self, folder: Path, recipe: RecipeSource = None) -> None:
        if not (folder / CONFIG).is_file():
            raise UsageError(f"{folder} holds no run: it has no {CONFIG}.")
        self._options = _read_config(folder / CONFIG)
        self._source = recipe
        self._secrets: dict[str, Any] = {}  # Those that `train` was given. The folder has none.
        self._stored_code = read_source(folder)
        self.folder = folder
        self.options = self._options.stored()
        self.history = read_metrics(folder)
        try:
            self.summary = json.loads((folder / SUMMARY).read_bytes())
            last = _read_weights_if_saved(folder / LAST_WEIGHTS)
            best = _read_weights_if_saved(folder / BEST_WEIGHTS)
        except (OSError, ValueError, RecursionError) as error:
            raise UsageError(f"Cannot read the run in {folder}: {error}") from None
        self.weights = last.tensors
        self.best_weights = best.tensors
        self._last = last
        self._best = best

    @cached_property
    def model(self) -> nn.Module:
        """The network with the last weights, on the CPU and in eval mode. For your own model, this runs its recipe."""
        if not self.weights:
            raise UsageError(f"The run in {self.folder} has not saved any weights.")
        with seeded_for_building(self._options.building_seed):
            model = self._build_model()
        dtype = weight_dtype(self._options.precision)
        cast_model(model, torch.device("cpu"), dtype, keep_frozen_half=holds_half_weights(self.weights))
        self._last.load_into(model, self.folder)
        return model.eval()

    def predict(self, dataset: Any, **options: Any) -> Any:
        """Return what the recipe's `predict` gives with the best weights, for all samples in order and on the CPU.

        `dataset` is anything that a recipe's `train` may be. `options` are those of `anyrank predict`, such as
        `batch_size=256, processes=2`. Under a launcher, every rank must call this, and each gets the whole result.
        """
        if self._options.model in ZOO:
            raise UsageError("A zoo model predicts from files: use `anyrank predict RUN INPUT...`, or `run.model`.")
        weights = self._best if self._best.tensors else self._last
        if not weights.tensors:
            raise UsageError(f"The run in {self.folder} has not saved any weights.")
        name, source = self._find_recipe()
        given = self._secrets | options | {"init": self.folder}
        if self._source:
            given["model"] = name
        resolved = options_for_using(self.options, given)
        return predict_dataset(partial(build_recipe, source=source), resolved, weights, dataset)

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

    def __getstate__(self) -> dict[str, Any]:
        """A run can be pickled, such as by a pool of processes, even if its recipe has lambdas and open files."""
        return vars(self) | {"_source": None, "_secrets": {}}

    def __repr__(self) -> str:
        return f"<Run {self.folder}: {self.summary['status']} at step {self.summary['steps']}>"

    def _build_model(self) -> nn.Module:
        name = self._options.model
        if name in ZOO:  # This needs no data, which may be gone.
            return ZOO[name].load().network(self._options, self._last.facts)
        name, source = self._find_recipe()
        options = self._options.model_copy(update={"model": name, **self._secrets}, deep=True)
        options.note_given_now(["model"] if self._source else [])
        recipe = build_recipe(options, source)
        remark = remark_on_edits(self.folder, self._stored_code, recipe._source, is_named=bool(self._source))
        if remark:
            warn(remark)
        return recipe.model

    def _find_recipe(self) -> tuple[str, RecipeSource]:
        """Return the recipe's name, and the recipe itself unless its file has to run."""
        if isinstance(self._source, str | os.PathLike):
            return os.fspath(self._source), None
        if self._source is None:
            require_consent(self._options.model, self.folder)
        source = self._source or _function_in_main_module(self._options.model)
        return self._options.model, source and as_factory(source)


def _read_config(file: Path) -> Options:
    """Only the recipe's function knows the types of its options. To leave its file alone, YAML's types are used."""
    stored = read_options(file)
    cls = options_class(str(stored.get("model")))
    typed = yaml.safe_load(file.read_bytes())
    for name in stored.keys() - cls.model_fields.keys():
        stored[name] = typed.get(name, stored[name])
    return check_options(cls, stored)


def _function_in_main_module(name: str) -> RecipeSource:
    """Look for a recipe without a file among the globals of the running notebook or script."""
    file, function_name = split_recipe_name(name)
    function = getattr(sys.modules["__main__"], function_name, None)
    return function if file is None and inspect.isfunction(function) else None


def _read_weights_if_saved(file: Path) -> Weights:
    if not file.exists():
        return Weights(tensors={}, facts={}, options={}, data={})
    return read_weights(file, strip_prefixes=False)
