"""Activation checkpointing, also called gradient checkpointing, for any model.

The model's blocks keep only their inputs, and run again during backward. That second run must equal the first and
leave no trace. So it gets the state, the arguments, the random numbers and the torch function modes that the first had,
and whatever it changes, such as BatchNorm's running statistics, is thrown away.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils.parametrize import is_parametrized
from torch.overrides import _get_current_function_mode_stack
from torch.utils.checkpoint import checkpoint

from ..batching.rng import RNGState, fork_global_rngs
from ..patches import replacing_forward
from ..state.block_start import BlockStart
from ..state.encoding import is_dense
from .micro_batch import MicroBatchContext
from .randomness.plain import Tape

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
IN_SECOND_RUN = "This happened while a block was run again for --recompute. --no-recompute turns that off."


@contextmanager
def activation_checkpointing(model: nn.Module, context: MicroBatchContext) -> Iterator[None]:
    """Checkpoint the model's blocks until the context ends.

    A model without blocks is checkpointed as a whole, which saves memory only if the loss calls it several times.
    """
    found = dict(_find_blocks(model, context))
    new_forwards = {module: forward for module, forward in found.items() if not _wraps_a_block(module, found)}
    if not new_forwards:
        new_forwards[model] = partial(_run_block, model.forward, [model], context)

    with ExitStack() as stack:
        for module, forward in new_forwards.items():
            stack.enter_context(replacing_forward(module, forward))
        yield


def has_blocks(model: nn.Module, context: MicroBatchContext) -> bool:
    return any(_find_blocks(model, context))


def _find_blocks(module: nn.Module, context: MicroBatchContext) -> Iterator[tuple[nn.Module, Callable[..., Any]]]:
    """Yield each module to patch, with its new `forward`.

    A block is a module of several layers that holds no list of blocks, or a segment of a Sequential's layers.
    """
    if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
        segments = _segments(list(module))
        if any(len(segment) > 1 and _can_run_again(segment, context) for segment in segments):
            yield module, partial(_run_segments, module, context)

    for child in module.children():
        if _is_layer(child):
            continue
        is_list = isinstance(child, CONTAINERS) or any(map(_is_list_of_blocks, child.modules()))
        if is_list or _starts_in_place(child) or not _can_run_again([child], context):
            yield from _find_blocks(child, context)
        else:
            yield child, partial(_run_block, child.forward, [child], context)


def _wraps_a_block(module: nn.Module, blocks: Collection[nn.Module]) -> bool:
    """MONAI's DynUNet holds its blocks a second time, in one module that runs them all."""
    return not isinstance(module, CONTAINERS) and any(each in blocks for each in module.modules() if each is not module)


def _is_layer(module: nn.Module) -> bool:
    if isinstance(module, nn.Sequential) and not _has_weight_matrix(module):  # MONAI's norm, dropout and activation.
        return True
    return isinstance(module, _BatchNorm) or is_parametrized(module) or not list(module.children())


def _is_list_of_blocks(module: nn.Module) -> bool:
    return isinstance(module, CONTAINERS) and not all(map(_is_layer, module.children()))


def _starts_in_place(module: nn.Module) -> bool:
    """Such a module overwrites the input that its second run would need."""
    first_layer = next(each for each in module.modules() if _is_layer(each) and not isinstance(each, CONTAINERS))
    return bool(getattr(first_layer, "inplace", False))


def _can_run_again(modules: Sequence[nn.Module], context: MicroBatchContext) -> bool:
    """After a write through `.data`, backward uses some weights as they are then, and others as they were."""
    written = context.written_through_data
    return not written or not any(id(each) in written for module in modules for each in module.parameters())


def _has_weight_matrix(layer: nn.Module) -> bool:
    return any(parameter.dim() > 1 for parameter in layer.parameters())


def _segments(modules: Sequence[nn.Module]) -> list[list[nn.Module]]:
    """Group each layer that has a weight matrix with the norms, activations and pools that follow it."""
    segments: list[list[nn.Module]] = []
    is_open = False  # Whether the latest segment begins with a weight matrix, and so may grow.
    for module in modules:
        if is_open and _is_layer(module) and not _has_weight_matrix(module):
            segments[-1].append(module)
        else:
            segments.append([module])
            is_open = _is_layer(module) and _has_weight_matrix(module)
    return segments


def _run_segments(sequential: nn.Sequential, context: MicroBatchContext, x: Any) -> Any:
    for layers in _segments(list(sequential)):  # A callback may have added or replaced a layer.
        if len(layers) > 1:
            x = _run_block(partial(_run_in_order, layers), layers, context, x)
        else:
            x = layers[0](x)
    return x


def _run_in_order(layers: Sequence[nn.Module], x: Any) -> Any:
    for layer in layers:
        x = layer(x)
    return x


@torch.compiler.disable
def _run_block(
    forward: Callable[..., Any], modules: Sequence[nn.Module], context: MicroBatchContext, /, *args: Any, **kwargs: Any
) -> Any:
    if not context.batch_norm.enabled:  # This code sees the whole global batch, which a second run would not know.
        return forward(*args, **kwargs)
    return run_checkpointed(forward, modules, context, *args, **kwargs)


def run_checkpointed(
    forward: Callable[..., Any], modules: Sequence[nn.Module], context: MicroBatchContext, /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled() or not _can_run_again(modules, context):
        return forward(*args, **kwargs)

    # `checkpoint` itself keeps the positional tensors, so that --offload-activations can move them.
    start = BlockStart(modules, [*(each for each in args if not isinstance(each, Tensor)), kwargs], context.changing)
    rng_state = RNGState.capture()  # `checkpoint` would miss NumPy's, and the GPU's if the input lies in a dict.
    function_modes = _get_current_function_mode_stack()
    tape: Tape = []

    @contextmanager
    def second_run() -> Iterator[None]:
        with _explained(), start.rewound(), fork_global_rngs(), context.rng_mode.replaying(tape), ExitStack() as stack:
            rng_state.restore()
            for mode in function_modes:
                stack.enter_context(mode)
            yield

    def make_contexts() -> tuple[Any, Any]:
        return context.rng_mode.taping(tape), _Reusable(second_run)

    def run(*args: Any) -> Any:
        for position, data in swapped.items():
            args[position].data = data
        return forward(*args, **kwargs)

    # A binary network's layer assigns to its input's `.data`. The second run needs what the input held before.
    swapped: dict[int, Tensor] = {}
    inputs = {position: each.detach() for position, each in enumerate(args) if type(each) is Tensor and is_dense(each)}
    output = checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False, context_fn=make_contexts)
    swapped |= {position: data for position, data in inputs.items() if data.data_ptr() != args[position].data_ptr()}
    return output


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(IN_SECOND_RUN)
        raise


class _Reusable(ExitStack):
    """A gradient penalty backpropagates twice, and so runs a block a third time."""

    def __init__(self, make_context: Callable[[], AbstractContextManager[None]]) -> None:
        super().__init__()
        self.make_context = make_context

    def __enter__(self) -> Self:
        self.enter_context(self.make_context())
        return self
