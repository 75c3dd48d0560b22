"""Switching a model between training and eval mode, without waking the frozen parts that its recipe left in eval mode.

`model.train()` would turn on a frozen teacher's dropout, and overwrite its BatchNorm statistics.
"""

from collections.abc import Collection, Iterator

from torch import nn

# A run leaves the whole model in eval mode. With this attribute, a second run knows which parts were not so at first.
IN_TRAINING_AT_FIRST = "_anyrank_in_training"


class Modes:
    """Make this while the model is still in the modes in which its recipe left it."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.in_training = _modules_in_training_mode(model)
        self.left_in_eval = dict(self._parts_in_eval_mode(model, "", is_pretrained=False))
        self.without_gradient: set[nn.Module] = set()  # The loss runs these only under no_grad, or detaches them.
        self.frozen: dict[str, nn.Module] = {}
        self.set_trained([parameter for parameter in model.parameters() if parameter.requires_grad])

    def set_trained(self, parameters: Collection[nn.Parameter]) -> None:
        """A part counts as frozen while none of its parameters is among those that are trained."""
        trained = set(parameters)
        self.frozen = {}
        inside_frozen: set[nn.Module] = set()
        for name, part in self.left_in_eval.items():
            if part not in inside_frozen and (part in self.without_gradient or trained.isdisjoint(part.parameters())):
                self.frozen[name] = part
                inside_frozen.update(part.modules())

    def train(self, mode: bool = True) -> None:
        """Use this in place of `model.train(mode)`."""
        self.model.train(mode)
        for part in self.frozen.values():
            part.eval()

    def set_apart(self) -> list[nn.Module]:
        """Return the parts that count as trained, although they were left in eval mode and their parent was not."""
        children = {child for parent in self.in_training for child in parent.children()}
        return [part for name, part in self.left_in_eval.items() if part in children and name not in self.frozen]

    def _parts_in_eval_mode(
        self, parent: nn.Module, path: str, *, is_pretrained: bool
    ) -> Iterator[tuple[str, nn.Module]]:
        """Yield the parts that are wholly in eval mode and have weights, each before those inside it.

        Hugging Face's models load in eval mode, so inside one that trains, such as with LoRA, that mode says nothing
        about dropout. There, only a whole inner model or a layer with running statistics counts.
        """
        is_deliberate = parent in self.in_training
        is_pretrained = not is_deliberate and (is_pretrained or hasattr(parent, "from_pretrained"))
        for name, part in parent.named_children():
            if self.in_training.isdisjoint(part.modules()):
                has_weights = any(True for _ in part.parameters())
                has_weights |= is_deliberate and any(True for _ in part.buffers())
                is_layer = not any(True for _ in part.children())
                is_model = hasattr(part, "from_pretrained") and not is_layer  # nn.Embedding has that method too.
                if has_weights and (not is_pretrained or is_model or hasattr(part, "running_mean")):
                    yield f"{path}{name}", part
            yield from self._parts_in_eval_mode(part, f"{path}{name}.", is_pretrained=is_pretrained)


def _modules_in_training_mode(model: nn.Module) -> set[nn.Module]:
    """For a model that has been trained before, return those that were then, unless they have been frozen since."""
    entries = {module: (name, _is_frozen(module)) for name, module in model.named_modules()}
    in_training = {module for module in entries if module.training}
    if in_training:
        vars(model)[IN_TRAINING_AT_FIRST] = frozenset(entries[module] for module in in_training)
        return in_training

    at_first = vars(model).get(IN_TRAINING_AT_FIRST, ())
    in_training = {module for module, entry in entries.items() if entry in at_first}
    for module, entry in entries.items():
        if entry not in at_first and _is_frozen(module):
            in_training.difference_update(module.modules())  # Its layers without weights belong to it.
    return in_training


def _is_frozen(module: nn.Module) -> bool:
    flags = {parameter.requires_grad for parameter in module.parameters()}
    return flags == {False}
