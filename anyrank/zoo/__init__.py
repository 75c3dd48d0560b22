"""The zoo: the models that `--model NAME` can train.

To add one, write a module in this folder that defines `MODEL = ZooModel(...)`, and give it a line in `ZOO`.
`model.py` describes that object, and docs/contributing/adding-a-model.md has a whole example.
"""

from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

from anyrank.trainers import Options

from .options import BarlowOptions, HebbianOptions, SNNOptions, UVAEOptions

if TYPE_CHECKING:
    from .model import ZooModel


@dataclass(frozen=True)
class ZooEntry:
    """Where to find a zoo model. Its module imports torch, so it is loaded only when it is needed."""

    module: str
    options: type[Options] | None = None
    """This is optional. If the model's options class is named here too, `--help` does not have to wait for torch."""

    def load(self) -> "ZooModel[Any, Any]":
        return import_module(self.module, __name__).MODEL

    @property
    def options_class(self) -> type[Options]:
        return self.options or self.load().options


ZOO = {
    "uvae": ZooEntry(".uvae", UVAEOptions),
    "snn": ZooEntry(".snn", SNNOptions),
    "hebbian": ZooEntry(".hebbian", HebbianOptions),
    "barlow": ZooEntry(".barlow", BarlowOptions),
}
