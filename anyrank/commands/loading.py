"""Building a zoo model with the weights that a command was given, without its training data."""

from typing import Any

from anyrank.inference.trained import Trained
from anyrank.trainers import Options, UsageError
from anyrank.trainers.checkpoint.weights import load_weights, read_weights
from anyrank.trainers.distributed.context import weight_dtype
from anyrank.zoo import ZOO
from anyrank.zoo.model import ZooModel


def require_zoo_model(options: Options, purpose: str) -> ZooModel[Any, Any]:
    if options.model not in ZOO:
        raise UsageError(f"Only the zoo's models can {purpose}. For your own, use anyrank.load(RUN).model.")
    return ZOO[options.model].load()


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
    load_weights(network, weights.tensors, options.init)
    return Trained(network.eval(), options, facts)
