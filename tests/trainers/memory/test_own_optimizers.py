"""An optimizer that runs out of memory gets a second try only if its first has changed nothing."""

from functools import partial

import pytest
import torch
from jobs import largest_gap
from own_recipes import simple
from running_out import TEXT

import anyrank

EXACT = {"precision": "fp64", "batch_size": 4, "max_steps": 4, "log_with": ["none"]}


def decaying_the_gradient(parameter, state):
    parameter.grad.add_(parameter, alpha=0.1)


def replacing_the_gradient(parameter, state):
    parameter.grad = parameter.grad + 0.1 * parameter


def decaying_through_data(parameter, state):
    parameter.data.mul_(0.9)


def averaging_through_data(parameter, state):
    state["average"].data.lerp_(parameter.grad, 0.5)


def changing_nothing(parameter, state):
    state["norm"] = float(parameter.data.norm())


class InTwoParts(torch.optim.Optimizer):
    """It runs out of memory once, after the `first_part` of its first parameter's update."""

    def __init__(self, parameters, first_part, failures):
        super().__init__(parameters, {"lr": 0.1, "step": 0})
        self.first_part = first_part
        self.fails_in = lambda step: step in failures and not failures.remove(step)

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["step"] += 1
        for parameter in group["params"]:
            state = self.state[parameter]
            state.setdefault("average", torch.zeros_like(parameter))
            self.first_part(parameter, state)
            if self.fails_in(group["step"]):
                raise torch.OutOfMemoryError(TEXT)
            parameter.sub_(parameter.grad + state["average"], alpha=0.1)


def train(out, optimizer):
    return anyrank.train(lambda: simple(optimizer=optimizer), out=out, **EXACT)


@pytest.mark.parametrize(
    ("first_part", "step"),
    [
        *((each, step) for each in (decaying_the_gradient, replacing_the_gradient) for step in (1, 3)),
        *((decaying_through_data, 1), (decaying_through_data, 3), (averaging_through_data, 3)),
    ],
)
def test_a_change_is_never_made_twice(first_part, step, tmp_path):
    with pytest.raises(Exception, match="may be half done"):
        train(tmp_path, partial(InTwoParts, first_part=first_part, failures={step}))


@pytest.mark.parametrize(
    ("first_part", "step"), [(changing_nothing, 1), (changing_nothing, 3), (averaging_through_data, 1)]
)
def test_what_can_be_undone_is_tried_again(first_part, step, tmp_path):
    failures = {step}
    calm = train(tmp_path / "calm", partial(InTwoParts, first_part=first_part, failures=set()))
    disturbed = train(tmp_path / "disturbed", partial(InTwoParts, first_part=first_part, failures=failures))
    assert not failures
    assert largest_gap(calm.weights, disturbed.weights) == 0


def test_a_hook_that_changes_the_gradients_is_not_run_twice(tmp_path):
    steps = []

    def halve(optimizer, _args, _kwargs):
        steps.append(len(steps) + 1)
        optimizer.param_groups[0]["params"][0].grad.div_(2)
        if steps[-1] == 3:
            raise torch.OutOfMemoryError(TEXT)

    def with_hook(parameters):
        optimizer = torch.optim.SGD(parameters, 0.1)
        optimizer.register_step_pre_hook(halve)
        return optimizer

    with pytest.raises(Exception, match="may be half done"):
        train(tmp_path, with_hook)
