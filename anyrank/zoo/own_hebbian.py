"""A recipe of one's own that learns with `Layerwise` gets the zoo's `winning` scores and its warning of a collapse."""

import functools
import inspect
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from anyrank.trainers import Probe, Recipe
from anyrank.trainers.batching.stream import Stream

if TYPE_CHECKING:
    from anyrank.models import Layerwise

CORRECTION = "Layerwise now centers the inputs of competing units, and the default delta of KrotovRule is 0.1."


def layerwise_rules(recipe: Recipe) -> list["Layerwise"]:
    """Return each `Layerwise` whose `statistics` a phase uses, also after the recipe has been adapted."""
    models = sys.modules.get("anyrank.models")  # A recipe that uses it has imported it, which takes a second.
    if models is None:
        return []
    functions = [inspect.unwrap(phase.rule.statistics) for phase in recipe.phases if phase.rule]
    owners = [getattr(function, "__self__", None) for function in functions]
    return [owner for owner in owners if isinstance(owner, models.Layerwise)]


def with_winners(recipe: Recipe) -> Recipe:
    """Add a probe that counts the winners among the held-out samples. The recipe's own probe runs beside it."""
    rules = layerwise_rules(recipe)
    if any(layerwise.centers(name) for layerwise in rules for name in layerwise.rules):
        recipe = replace(recipe, _corrections_of_rules=[CORRECTION])
    has_stream = any(isinstance(split, Stream) for split in (recipe.train, recipe.val, recipe.test))
    if not rules or has_stream:  # A probe reads samples by their index.
        return recipe
    # The winners need no training samples, but a probe always embeds some.
    own = recipe.probe or Probe(embed=lambda model, batch: {}, score=lambda train, held_out: {}, samples=2)
    own_embed: Any = own.embed
    if getattr(own_embed, "__self__", None) is recipe.model:
        own_embed = own_embed.__func__

    @functools.wraps(own_embed, updated=())
    def embed(model: Any, batch: Any, **kwargs: Any) -> dict[str, Any]:
        return {"own": own_embed(model, batch, **kwargs), "wins": [rule.wins(model, batch) for rule in rules]}

    def score(train: Mapping[str, Any], held_out: Mapping[str, Any]) -> dict[str, Any]:
        scores = dict(own.score(train["own"], held_out["own"]))
        for rule, wins in zip(rules, held_out["wins"], strict=True):
            scores |= rule.summarize({name: shares.mean(0) for name, shares in wins.items()})
        return scores

    def diagnose(row: Mapping[str, Any]) -> str | None:
        samples = len(recipe.val or [])
        warnings = [rule.diagnose(recipe.model, row, samples) for rule in rules]
        warnings.append(recipe.diagnose(row) if recipe.diagnose else None)
        return " ".join(filter(None, warnings)) or None

    return replace(recipe, probe=replace(own, embed=embed, score=score), diagnose=diagnose)
