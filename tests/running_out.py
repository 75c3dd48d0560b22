"""Making a rank run out of memory at chosen moments. Nothing of this lies where a recipe's state is looked for."""

import random
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves
from toys import rank

from anyrank.trainers.evaluation import Evaluator
from anyrank.trainers.memory.recovery import Recovery
from anyrank.trainers.trainer import Trainer

TEXT = "CUDA out of memory. A test has said so."


class Fault(NamedTuple):
    place: str  # forward, backward, optimizer or validation
    step: int  # It comes in this step, or in the first validation after it.
    rank: int = 0
    share: float = 0.0  # It waits for this share of the chances that the step or the validation before has had.


def seeded_faults(seed, processes, steps):
    """One fault of each kind, in any order. None is in the first step, which shows how many chances a step has."""
    generator = random.Random(seed)
    places = ["forward", "backward", "optimizer", "validation"]
    return [
        Fault(place, generator.randint(2, steps), generator.randrange(processes), generator.random())
        for place in places
    ]


class Planter:
    def __init__(self, faults):
        self.pending = [fault for fault in faults if fault.rank == rank()]
        self.raised = []
        self.step = 0
        self.is_validating = False
        self.gate = None
        self.chances = {}
        self.earlier_chances = {}

    def begin(self, *places):
        for place in places:
            self.earlier_chances[place] = self.chances.get(place) or self.earlier_chances.get(place, 0)
            self.chances[place] = 0

    def chance(self, place):
        if place != "optimizer" and not (self.gate and self.gate.is_in_attempt):
            return
        count = self.chances[place] = self.chances.get(place, 0) + 1
        for fault in self.pending:
            is_reached = count > int(fault.share * self.earlier_chances.get(place, 0))
            if fault.place == place and (self.step > fault.step or (self.step == fault.step and is_reached)):
                self.pending.remove(fault)
                self.raised.append(fault)
                raise torch.OutOfMemoryError(TEXT)

    def after_forward(self, module, _inputs, output):
        if torch._C._current_graph_task_id() >= 0:
            return
        if not self.is_validating and not list(module.children()):
            for tensor in tree_leaves(output):
                if isinstance(tensor, torch.Tensor) and tensor.grad_fn:
                    tensor.grad_fn.register_prehook(lambda _gradients: self.chance("backward"))
        self.chance("validation" if self.is_validating else "forward")


@contextmanager
def running_out(faults):
    planter = Planter(faults)
    train_batch, means, begin_attempt = Trainer._train_batch, Evaluator._means, Recovery.begin_attempt

    def in_step(trainer, batch):
        planter.step = trainer.progress.step + 1
        planter.is_validating = False
        planter.begin("forward", "backward", "optimizer")
        train_batch(trainer, batch)

    def in_validation(*arguments):
        planter.is_validating = True
        planter.begin("validation")
        return means(*arguments)

    def in_attempt(recovery, *function):
        planter.gate = recovery.gate
        begin_attempt(recovery, *function)

    with ExitStack() as stack:
        stack.enter_context(patch.object(Trainer, "_train_batch", in_step))
        stack.enter_context(patch.object(Evaluator, "_means", in_validation))
        stack.enter_context(patch.object(Recovery, "begin_attempt", in_attempt))
        stack.enter_context(register_module_forward_hook(planter.after_forward))
        stack.enter_context(register_optimizer_step_pre_hook(lambda *_: planter.chance("optimizer")))
        yield planter


def plant(faults, after=None):
    """A hook for `jobs.train`."""
    if after:
        after()
    plant.context = running_out(faults)
    plant.context.__enter__()
