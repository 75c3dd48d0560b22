"""Telling one random draw in a recipe from another, by the chain of calls that led to it."""

from types import FrameType
from typing import Any

from ...locations import recipe_frames

# Frames in these modules come and go with hooks, modes, --recompute and --compile, so they are no part of a call site.
IGNORED_MODULES = {
    __name__,
    "anyrank.trainers.invariance.activation_checkpoint",
    "anyrank.trainers.invariance.randomness.per_sample",
    "anyrank.trainers.invariance.randomness.interception",
    "anyrank.trainers.invariance.randomness.traced_sites",
    "anyrank.trainers.invariance.splitting.call_probe",
    "anyrank.trainers.invariance.splitting.calls",
    "torch._compile",
    "torch._dynamo.eval_frame",
    "torch._ops",
    "torch._tensor",
    "torch.nn.functional",
    "torch.nn.modules.container",
    "torch.nn.modules.module",
    "torch.overrides",
    "torch.utils.checkpoint",
}

CallSite = tuple[Any, ...]  # An operator, followed by the code and the line of each call, from the innermost outwards.


def call_site(operator: Any) -> CallSite:
    calls = [(frame.f_code, frame.f_lineno) for frame in recipe_frames() if is_part_of_site(frame)]
    return (operator, *calls)


def is_part_of_site(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") not in IGNORED_MODULES and frame.f_code.co_name != "__torch_function__"
