"""Options that a recipe makes pointless. A run must not record them as if they had applied."""

from anyrank.trainers import Options, Recipe, UsageError
from anyrank.trainers.options import flag
from anyrank.trainers.recipe import all_phases, single_updates


def unused_options(recipe: Recipe, options: Options) -> dict[str, object]:
    """Return the value that stands for "not used" for each such option, and refuse those that the user has given.

    `recipe` is the user's own, before any validation split has been taken from it.
    """
    phases = all_phases(recipe)
    updates = [update for phase in phases for update in single_updates(phase)]
    has_validation = recipe.val is not None or bool(options.fold or options.val_fraction)

    unused: dict[str, tuple[object, str]] = {}
    if all(update.optimizer is not None or update.rule for update in updates):
        unused["optimizer"] = None, "the recipe has its own optimizer or rule"
        unused["weight_decay"] = None, "the recipe has its own optimizer or rule"
    if all(update.schedule for update in updates):
        unused["schedule"] = None, "the recipe has its own schedule"
    if all(phase.lr for phase in phases):
        unused["lr"] = None, "each phase has its own `lr`"
    if all(phase.epochs for phase in phases):
        unused["epochs"] = None, "each phase has its own `epochs`"
    if all(phase.rule for phase in phases):
        unused["clip"] = None, "a local rule has no gradients"
    if recipe.val is not None or options.fold:
        unused["val_fraction"] = 0.0, "--fold chooses the split" if options.fold else "the recipe has its own `val`"
    if recipe.monitor is None or not (has_validation or recipe.callbacks):
        unused["patience"] = None, "no validation score is monitored"

    for name, (neutral, reason) in unused.items():
        if name in options.given_now and getattr(options, name) not in (None, neutral):
            raise UsageError(
                f"{flag(name)} would have no effect, since {reason}. Leave it out, or make the recipe use a "
                "parameter of its function in its place."
            )
    return {name: neutral for name, (neutral, _) in unused.items()}
