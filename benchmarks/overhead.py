"""What the loop costs: epochs of a real run take turns with a bare loop around the same step.

The bare loop shuffles tensors that are already on the device, starts each epoch from the run's weights, and logs
nothing.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from timing import DEVICE, Row, Setup, compare, now, train_quietly
from torch.utils.data import default_collate

from anyrank import CoupledLoss
from anyrank.trainers.recipe import RecipeFunction


def bare_epoch(trainer: Any) -> Callable[[], None]:
    recipe, phase, options = trainer.recipe, trainer.phase.spec, trainer.options
    tensors = [each.to(DEVICE) for each in default_collate([recipe.train[row] for row in range(len(recipe.train))])]
    model = copy.deepcopy(trainer.model).train()
    parameters, lr = dict(model.named_parameters()), trainer.phase.step.optimizer.param_groups[0]["lr"]
    augment = RecipeFunction(recipe.augment or (lambda batch: batch))
    work = RecipeFunction(phase.rule.statistics if phase.rule else getattr(phase.loss, "embed", phase.loss))
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr, fused=True)
    if phase.loss:
        optimizer.load_state_dict(copy.deepcopy(trainer.phase.step.optimizer.state_dict()))

    def epoch() -> None:
        for keys in torch.randperm(len(recipe.train), device=DEVICE).split(options.batch_size):
            terms: Any = work(model, augment([each.index_select(0, keys) for each in tensors], keys=keys), keys=keys)
            if phase.rule:
                for name, change in phase.rule.change(model, terms, len(keys)).items():
                    parameters[name].add_(change, alpha=lr)
                continue
            terms = phase.loss.combine(model, terms) if isinstance(phase.loss, CoupledLoss) else terms
            terms["loss"].mean().backward()
            if options.clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), options.clip)
            optimizer.step()
            optimizer.zero_grad()

    return epoch


def seconds_a_step(model: str, **options: Any) -> dict[str, dict[str, list[float]]]:
    """For each phase, contender and epoch. A phase's first epoch warms up."""
    from anyrank.trainers.trainer import Trainer

    seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: {"anyrank": [], "a bare loop": []})
    end_epoch, began = Trainer._end_epoch, 0.0

    def take_turns(trainer: Any) -> None:
        nonlocal began
        end_epoch(trainer)
        ours, bare = now() - began, bare_epoch(trainer)
        began = now()
        bare()
        if trainer.progress.phase_epoch > 1:
            for times, took in zip(seconds[trainer.phase.spec.name].values(), (ours, now() - began), strict=True):
                times.append(took / trainer.train_loader.epoch_length)
        began = now()

    with patch.object(Trainer, "_end_epoch", take_turns):
        train_quietly(model, val_fraction=0, guards=False, **options)
    return seconds


def measure(setup: Setup) -> Iterator[Row]:
    epochs = 1 + setup.rounds // 2
    runs: dict[str, dict[str, Any]] = {
        "snn": {"data": setup.nmnist},
        "uvae": {"size": 128},
        "hebbian": {"data": setup.mnist, "preset": "quick", "hebbian_epochs": epochs},
        "barlow": {"size": 32, "target": []},
    }
    for model, options in runs.items():
        phases = seconds_a_step(model, epochs=epochs, **options)
        for phase, seconds in phases.items():
            yield from compare(f"an epoch of {model}{f', phase {phase}' * (len(phases) > 1)}, by the step", seconds)
