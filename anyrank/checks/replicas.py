"""Whether every rank still has the same model. DDP assumes so, and never checks."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from anyrank.trainers.state.checksums import checksums

from .findings import Finding
from .probe.diagnose import state_location

MAX_NAMED_TENSORS = 3


def model_checksums(model: nn.Module) -> dict[str, int]:
    """Return a checksum of each parameter, and of each buffer that is saved with the model."""
    return checksums({name: value for name, value in model.state_dict().items() if isinstance(value, Tensor)})


def differing_tensors(checksums_by_rank: Sequence[Mapping[str, int]]) -> list[str]:
    main, *others = checksums_by_rank
    return [name for name, checksum in main.items() if any(other.get(name) != checksum for other in others)]


def replicas_differ(model: nn.Module, names: Sequence[str], step: int, agreed_step: int) -> Finding:
    """Explain why the tensors called `names` differ after `step`, when they were still equal after `agreed_step`."""
    name, *others = names
    also = ""
    if others:
        more = " and more" if len(others) > MAX_NAMED_TENSORS else ""
        also = f" The same holds for {', '.join(others[:MAX_NAMED_TENSORS])}{more}."

    path = name.split(".")
    modules = dict(model.named_modules(remove_duplicate=False))
    owner = modules.get(".".join(path[:-1]))
    if isinstance(getattr(owner, path[-1], None), nn.Parameter):
        cause = "Most likely the forward pass changes it through .data, or a callback or the optimizer differs by rank."
    else:
        cause = "Most likely the forward pass updates this buffer from each rank's own samples."
    location = state_location(model, path) if owner is not None else None
    return Finding.of("replicas", location, name=name, step=step, agreed_step=agreed_step, also=also, cause=cause)
