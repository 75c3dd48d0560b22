"""Hebbian nets: the features learn in a phase without gradients, and then a readout learns by backpropagation."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from anyrank.data import Parts, load_images
from anyrank.inference.classification import classify_images
from anyrank.models import (
    HebbianBlock,
    HebbianNet,
    HebbianRule,
    HebbianStack,
    KrotovRule,
    Layerwise,
    OjaRule,
    SoftHebbRule,
    linear_probe,
)
from anyrank.models.hebbian import output_shape
from anyrank.models.winners import has_collapsed, summarize_wins
from anyrank.trainers import Cases, LocalRule, Phase, Pictures, Probe, Recipe, Terms, UsageError, rand

from .common import (
    Batch,
    Facts,
    StateDict,
    classification_terms,
    data_fields,
    draw_confusion_matrix,
    numbered_classes,
    reader_kwargs,
    value_ranges,
)
from .feature_cache import FeatureCache
from .layers import Layer, parse_layers
from .model import ZooModel
from .options import HebbianOptions

Net = HebbianNet | HebbianStack

PROBED_SAMPLES = 2000
PROBED_FEATURES = 1024
DRAWN_UNITS = 98
MEASURED_SAMPLES = 256
MAX_EPOCHS_FOR_MIN_STEPS = 50
SMALLEST_SIDE = 8  # The preset "general" halves each side three times.
# The initial norm of a unit's weights. Oja's rule diverges from a larger one.
INITIAL_NORM = {"softhebb": 25, "frozen": 25, "krotov": 5, "oja": 1}


class FeatureLearning(NamedTuple):
    rule: LocalRule | None
    converged: Callable[[Any], Terms]  # It takes the model, and returns each layer's share of converged units.
    wins: Callable[[Any, Batch], Terms] | None = None  # It returns each layer's wins, as (batch, units).


def load_data(options: HebbianOptions, facts: Facts) -> Parts:
    load = partial(
        load_images,
        options.data,
        channels=facts["shape"][0] if facts else options.channels,
        classes=facts.get("classes"),
        label=options.label,
        transforms=options.transforms,
        value_ranges=value_ranges(options, facts),
        **reader_kwargs(options),
    )
    size = tuple(facts["shape"][1:]) if facts else options.size
    data = load(size=size)
    _, height, width = data.shape
    if size is None and options.preset == "general" and min(height, width) < SMALLEST_SIDE:
        return load(size=(max(height, SMALLEST_SIDE), max(width, SMALLEST_SIDE)))
    return data


def network(options: HebbianOptions, facts: Facts) -> Net:
    net: Net
    if options.layers:
        net = _make_stack(options, facts)
    else:
        net = HebbianNet(math.prod(facts["shape"]), options.hidden, len(facts["classes"]), power=options.power)
    if options.twin:
        twin = copy.deepcopy(net)  # No rule is given its layers, so its features stay as they are now.
        if isinstance(twin, HebbianNet):
            twin.power = 1  # A high power suits only learned features, and would make the baseline too easy to beat.
        net.add_module("twin", twin)
    return net


def _make_stack(options: HebbianOptions, facts: Facts) -> HebbianStack:
    if min(facts["shape"][1:]) < SMALLEST_SIDE and options.preset == "general":
        raise UsageError(f"The convolutions need a --size of at least {SMALLEST_SIDE}. Or use --preset quick.")
    blocks = nn.Sequential()
    for number, layer in enumerate(parse_layers(options.layers), start=1):
        synapses = _make_synapses(layer, output_shape(blocks, facts["shape"]))
        if not options.is_supervised(number):
            fan_in = synapses.weight[0].numel()
            synapses.weight.requires_grad_(False)
            nn.init.normal_(synapses.weight, std=INITIAL_NORM[layer.rule] / fan_in**0.5)
        blocks.append(HebbianBlock(synapses, power=layer.power, pool=layer.pool))
    return HebbianStack(facts["shape"], list(blocks), len(facts["classes"]))


def _make_synapses(layer: Layer, input_shape: torch.Size) -> nn.Linear | nn.Conv2d:
    if layer.kind == "linear":
        return nn.Linear(input_shape.numel(), layer.units, bias=False)
    same_padding = layer.dilation * (layer.kernel - 1) // 2
    return nn.Conv2d(
        input_shape[0],
        layer.units,
        layer.kernel,
        stride=layer.stride,
        padding=same_padding if layer.padding is None else layer.padding,
        dilation=layer.dilation,
        bias=False,
        padding_mode="reflect",
    )


def _frozen_features(blocks: nn.Module, images: Tensor) -> Tensor:
    """In eval mode, BatchNorm uses its running statistics, so an image's features do not depend on its batch."""
    was_training = blocks.training
    blocks.eval()
    try:
        with torch.no_grad():
            return blocks(images.to(memory_format=torch.channels_last)).flatten(1)
    finally:
        blocks.train(was_training)


def _measure_statistics(stacks: Sequence[Any], data: Parts) -> None:
    """Random layers have no Hebbian phase in which their BatchNorm could gather statistics. The `stacks` are alike."""
    rows = range(0, len(data.train), math.ceil(len(data.train) / MEASURED_SAMPLES))
    if not stacks or len(rows) < 2:
        return
    images = torch.stack([data.train[row][0] for row in rows])
    measured = copy.deepcopy(stacks[0].blocks).double()  # In float32, the result would depend on the number of threads.
    update_bn(images.double().tensor_split(math.ceil(len(images) / 64)), measured)
    for stack in stacks:
        stack.blocks.load_state_dict(measured.state_dict())


def recipe(options: HebbianOptions, data: Parts) -> Recipe:
    has_frozen_features = options.has_frozen_features
    # --ema validates other weights than it trains, so each mode has its own cache.
    caches: dict[tuple[str, bool], FeatureCache] = defaultdict(partial(FeatureCache, _frozen_features))

    def classify(model: Net, part: str, images: Tensor, *kept: Tensor) -> Tensor:
        net: Any = model.get_submodule(part)
        if not has_frozen_features:
            return net(images, *kept)
        if options.transforms and net.training:  # No image comes twice.
            return net.classify(_frozen_features(net.blocks, images), *kept)
        return net.classify(caches[part, net.training](net.blocks, images), *kept)

    def readout_loss(model: Net, batch: Batch, keys: Tensor) -> Terms:
        images, labels = batch
        inputs = [images]
        if options.dropout and model.training:
            is_kept = rand(keys, model.readout.in_features) >= options.dropout
            inputs.append(is_kept / (1 - options.dropout))
        logits = classify(model, "", *inputs)
        losses = F.cross_entropy(logits, labels, reduction="none")
        terms = {"loss": losses, **classification_terms(logits, labels, model.training)}
        if options.twin:
            twin_logits = classify(model, "twin", *inputs)
            twin_losses = F.cross_entropy(twin_logits, labels, reduction="none")
            # The difference is 0, so the twin gets its gradient while the logged loss stays that of the learned net.
            terms["loss"] = losses + (twin_losses - twin_losses.detach())
            terms["twin_accuracy"] = twin_logits.argmax(1) == labels
        return terms

    learning = _learn_layer_by_layer(options) if options.layers else _learn_one_layer(options)
    steps_per_epoch = math.ceil(len(data.train) / options.batch_size)

    def count_epochs(epochs: int, min_steps: int) -> int:
        return max(epochs, min(math.ceil(min_steps / steps_per_epoch), MAX_EPOCHS_FOR_MIN_STEPS))

    phases = []
    if learning.rule and options.hebbian_epochs:
        hebbian_phase = Phase(
            name="hebbian",
            rule=learning.rule,
            epochs=count_epochs(options.hebbian_epochs, options.min_hebbian_steps),
            lr=options.hebbian_lr,
            schedule=options.hebbian_schedule,
        )
        phases.append(hebbian_phase)
    readout_epochs = count_epochs(options.epochs, options.min_readout_steps)
    phases.append(Phase(name="readout", loss=readout_loss, epochs=readout_epochs))

    def summarize(model: Net, means: Terms) -> Terms:
        scores = dict(learning.converged(model))
        if "accuracy" not in means:  # The winners change only in the Hebbian phase, which has no accuracy.
            for name in means:
                if name.startswith("wins"):
                    scores |= summarize_wins(means[name], suffix=name.removeprefix("wins"))
        return scores

    model = network(options, data.facts)
    if has_frozen_features:
        stacks = [part for part in model.modules() if isinstance(part, HebbianStack)]  # The twin comes last.
        _measure_statistics(stacks[1:] if phases[0].rule else stacks, data)
    return Recipe(
        model=model,
        phases=phases,
        metrics=learning.wins if options.hebbian_epochs else None,
        summarize=summarize,
        diagnose=partial(warn_of_collapse, options=options, samples=len(data.val or []), classes=len(data.classes)),
        probe=_ridge_probe(options.probe_every, len(data.classes)) if options.probe_every else None,
        pictures=partial(draw, facts=data.facts),
        monitor="accuracy",
        maximize=True,
        **data_fields(data),
    )


def _learn_one_layer(options: HebbianOptions) -> FeatureLearning:
    rule = KrotovRule(options.p, options.k, options.delta)

    def statistics(model: HebbianNet, batch: Batch) -> Terms:
        images, _ = batch
        change, distances = rule.statistics(model.weight, images.flatten(1))
        return {"change": change, "loss": distances.sum()}

    def change(model: HebbianNet, sums: Terms, batch_size: int) -> Terms:
        return {"weight": rule.direction(sums["change"], model.weight, batch_size)}

    def converged(model: HebbianNet) -> Terms:
        return {"converged": rule.converged(model.weight)}

    def wins(model: HebbianNet, batch: Batch) -> Terms:
        images, _ = batch
        return {"wins": rule.wins(model.weight, images.flatten(1)[:, None])}  # The whole image is the only patch.

    return FeatureLearning(LocalRule(statistics=statistics, change=change), converged, wins)


def _learn_layer_by_layer(options: HebbianOptions) -> FeatureLearning:
    rules = {}  # By the layer's number, which counts from 1.
    for number, layer in enumerate(parse_layers(options.layers), start=1):
        if layer.rule != "frozen" and not options.is_supervised(number):
            rules[number] = _make_rule(layer)
    if not rules:
        return FeatureLearning(None, lambda _model: {})
    layerwise = Layerwise({f"blocks.{number - 1}.synapses": rule for number, rule in rules.items()}, center=False)

    def converged(model: HebbianStack) -> Terms:
        shares = layerwise.converged(model).values()
        return {f"converged_{number}": share for number, share in zip(rules, shares, strict=True)}

    def wins(model: HebbianStack, batch: Batch) -> Terms:
        shares = layerwise.wins(model, batch).values()
        return {f"wins_{number}": share for number, share in zip(rules, shares, strict=True)}

    return FeatureLearning(LocalRule(statistics=layerwise.statistics, change=layerwise.change), converged, wins)


def _make_rule(layer: Layer) -> HebbianRule:
    if layer.rule == "krotov":
        return KrotovRule(layer.p, layer.k, layer.delta, rate=layer.rate)
    if layer.rule == "oja":
        return OjaRule(rate=layer.rate)
    return SoftHebbRule(layer.inverse_temperature, rate=layer.rate)


def warn_of_collapse(row: Mapping[str, Any], options: HebbianOptions, samples: int, classes: int) -> str | None:
    """Name the first layer in which a few units win all of the `samples` that validate."""

    def is_collapsed(suffix: str, units: int) -> bool:
        if f"val/winning{suffix}" not in row:
            return False
        num_winners = round(row[f"val/winning{suffix}"] * units)
        return has_collapsed(num_winners, row[f"val/top_share{suffix}"], units, samples, classes)

    if not options.layers and is_collapsed("", options.hidden):
        return (
            "The Hebbian layer has collapsed: a few units win nearly every sample (see val/winning and "
            "val/top_share), so the readout has little to learn from. Try a lower --delta, such as 0.1, a higher "
            "--k, or fewer --hebbian-epochs."
        )
    for number, layer in enumerate(parse_layers(options.layers), start=1):
        # Under Oja's rule, units do not compete, and all of them are meant to become alike.
        if layer.rule != "oja" and is_collapsed(f"_{number}", layer.units):
            setting = "a lower delta, such as 0.1," if layer.rule == "krotov" else "another inverse_temperature"
            return (
                f"The Hebbian layer {number} has collapsed: a few units win nearly every input (see "
                f"val/winning_{number} and val/top_share_{number}), so the readout has little to learn from. In its "
                f"word of --layers, try {setting} or a lower rate. Or try fewer --hebbian-epochs."
            )
    return None


def _ridge_probe(every: int, classes: int) -> Probe:
    """A ridge readout of the features as they stand. Feature maps are pooled, so that it takes only a second."""

    def embed(model: Net, batch: Batch) -> Batch:
        images, labels = batch
        features = model.features(images)
        if features.dim() == 4:
            _, channels, height, width = features.shape
            side = max(1, math.isqrt(PROBED_FEATURES // channels))
            features = F.adaptive_avg_pool2d(features, min(height, width, side))
        return features.flatten(1), labels

    def score(train: Batch, held_out: Batch) -> Terms:
        features, labels = held_out
        predicted = linear_probe(*train, features, classes)
        return {"probe_accuracy": (predicted == labels).double().mean()}

    return Probe(embed=embed, score=score, every=every, samples=PROBED_SAMPLES)


def draw(model: Net, _batch: Batch, facts: Facts, cases: Cases | None = None) -> Pictures:
    weights = next(model.parameters())[:DRAWN_UNITS]
    shape = weights.shape[1:] if weights.dim() == 4 else facts["shape"]
    fields = F.normalize(weights.flatten(1), p=math.inf).view(-1, *shape)
    if fields.shape[1] != 3:
        fields = fields.mean(1, keepdim=True)
    return {"Receptive fields of the first layer": fields / 2 + 0.5, **draw_confusion_matrix(cases, facts)}


def options_from_weights(weights: StateDict) -> dict[str, Any]:
    return {"hidden": len(weights["weight"]), "layers": []}


def facts_from_weights(options: HebbianOptions, weights: StateDict) -> Facts:
    channels = options.channels or 1
    size = options.size
    if size is None:
        if options.layers:
            raise UsageError(
                "These weights do not tell the size of their images. Give --size, and --channels for colour."
            )
        side = math.isqrt(weights["weight"].shape[1] // channels)
        size = (side, side)
    return {"shape": [channels, *size], "classes": numbered_classes(len(weights["readout.weight"]))}


MODEL = ZooModel(
    options=HebbianOptions,
    load_data=load_data,
    network=network,
    recipe=recipe,
    predict=classify_images,
    without_augmentation={"transforms": []},
    options_from_weights=options_from_weights,
    facts_from_weights=facts_from_weights,
)
