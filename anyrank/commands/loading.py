"""What a command works on: a split of the data, or a zoo model with the given weights and without its data."""

from typing import Any

from anyrank.inference.trained import Trained
from anyrank.trainers import Options, Recipe, UsageError
from anyrank.trainers.checkpoint.weights import read_weights
from anyrank.trainers.distributed.context import weight_dtype
from anyrank.zoo import ZOO


def choose_split(recipe: Recipe, asked: str | None) -> str:
    available = [name for name in ("test", "val", "train") if getattr(recipe, name)]
    if asked and asked not in available:
        raise UsageError(f"The data has no {asked} split. It has {' and '.join(available)}.")
    return asked or available[0]


def load_trained(options: Options) -> Trained[Any]:
    """Return the network with the weights of `options.init`, on the CPU and in eval mode."""
    zoo_model = ZOO[options.model].load()
    weights = read_weights(options.init or "")
    try:
        facts = weights.facts or zoo_model.facts_from_weights(options, weights.tensors)
        network = zoo_model.network(options, facts)
    except KeyError as error:
        names = ", ".join(weights.tensors)
        raise UsageError(f"{options.init} has no {error}, so it is not of a {options.model}. It has {names}.") from None
    network.to(weight_dtype(options.precision))
    weights.load_into(network, options.init)
    return Trained(network.eval(), options, facts)
