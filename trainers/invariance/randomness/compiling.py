"""A backend for `torch.compile` whose random operators draw exactly what they would without it.

Inductor would replace them with a generator of its own, which knows nothing of the samples' keys. Here each becomes
a custom operator, which Inductor calls as it is. Everything around them is compiled as usual.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.decomposition import select_decomp_table
from torch.fx import GraphModule
from torch.library import Library

from .interception import running_mode, without_interception
from .noise import FROM_UNIFORM, distribution_of, is_random
from .traced_sites import noted_site

LIBRARY = Library("anyrank", "FRAGMENT")


def keyed_inductor(graph: GraphModule, example_inputs: Sequence[Any]) -> Any:
    # Taking a random operator apart could move its batch axis.
    decompositions = {operator: parts for operator, parts in select_decomp_table().items() if not is_random(operator)}
    decompositions[torch.ops.aten.native_dropout.default] = _dropout_from_mask

    # That cache would not tell this backend's graphs from Inductor's own. The caches of later stages still work.
    with without_interception(), torch._functorch.config.patch(enable_autograd_cache=False):
        return compile_fx(
            graph,
            example_inputs,
            inner_compile=_compile_with_custom_ops,
            config_patches={"fallback_random": True},  # This keeps Inductor's generator out.
            decompositions=decompositions,
        )


def _dropout_from_mask(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """Only the mask needs the custom operator, so the multiplication can be fused with its neighbours."""
    if train is False or p == 0:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    if p == 1:
        return torch.zeros_like(x), torch.zeros_like(x, dtype=torch.bool)
    mask = torch.ops.aten.bernoulli.p(x.new_empty(x.shape), 1 - p).bool()
    return x * mask * (1 / (1 - p)), mask


def _compile_with_custom_ops(graph: GraphModule, *args: Any, **kwargs: Any) -> Any:
    previous = None
    for node in graph.graph.nodes:
        if is_random(node.target) and distribution_of(node.target) in FROM_UNIFORM:
            # Each draw takes the one before it as an argument, so that they stay in their order.
            node.args = (noted_site(node), previous, *node.args)
            node.target = _custom_op_for(node.target)
            previous = node
    graph.recompile()
    return compile_fx_inner(graph, *args, **kwargs)


@cache
def _custom_op_for(operator: Any) -> Any:
    """Define an operator that takes a call site and the previous draw, and then the arguments of `operator`."""
    name = str(operator).replace(".", "_")
    _, _, signature = str(operator._schema).partition("(")
    tags = [torch.Tag.nondeterministic_seeded, torch.Tag.needs_exact_strides]
    LIBRARY.define(f"{name}(str site, Tensor? previous, {signature}", tags=tags)

    def fake(_site: str, _previous: Tensor | None, *args: Any, **kwargs: Any) -> Any:
        return operator(*args, **kwargs)

    LIBRARY.impl(name, partial(_draw, operator), "CompositeExplicitAutograd")
    torch.library.register_fake(f"anyrank::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.anyrank, name).default


def _draw(operator: Any, site: str, _previous: Tensor | None, /, *args: Any, **kwargs: Any) -> Any:
    with without_interception():
        return running_mode().draw(operator, args, kwargs, noted_site=site)
