"""`make bench-sim`: what decides speed on a GPU, counted on two simulated cards. Nothing here is a time.

A wait makes the host stand still until the GPU has caught up, and the GPU then idles until the host has launched
more. Beside anyrank stands the same model in a plain Accelerate loop with SyncBatchNorm, which logs nothing.
"""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest.mock import patch

import torch
from accelerate import Accelerator
from simulated_gpu import counts
from torch import Tensor, nn

import anyrank
from anyrank import job
from anyrank.checks.hooks.guards import DUE_VOTE, Guards
from anyrank.trainers.batching.batch import Batch
from anyrank.trainers.errors import Pause
from anyrank.trainers.hooks import Hook
from anyrank.trainers.invariance.splitting.planner import Planner
from anyrank.trainers.progress import Scores
from anyrank.trainers.recipe import RecipeFunction
from anyrank.trainers.trainer import Trainer

STEADY_STEP = 12  # DDP times its first ten steps, and then every hundredth. That takes eight more waits.
OPTIONS = {"batch_size": 2, "log_every": 1000, "workers": 0, "log_with": ["none"]}


def transformer() -> anyrank.Recipe:
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 256}
    model = BertForSequenceClassification(BertConfig(vocab_size=1000, max_position_embeddings=32, **sizes))
    data = (torch.randint(1000, (64, 32)), torch.randint(2, (64,)))
    return anyrank.Recipe(model=model, train=data, loss=lambda model, batch: model(batch[0], labels=batch[1]).loss)


WORK: dict[str, tuple[Any, dict[str, Any]]] = {
    "uvae": ("uvae", {"size": "64", "batch_size": 4}),
    "snn": ("snn", {"time_steps": 5}),
    "hebbian": ("hebbian", {"preset": "quick"}),
    "barlow": ("barlow", {"size": "16x16x16", "batch_size": 4}),
    "BERT": (transformer, {"batch_size": 8}),
}


class Counting(Hook):
    """Counts a step from the end of the one before it, so that loading is included. Then a guard and a save."""

    def __init__(self) -> None:
        self.results: dict[str, Counter[str]] = {"dry runs": Counter()}
        self._totals: Counter[str] = Counter()

    def on_start(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.guards = next(hook for hook in trainer.hooks if isinstance(hook, Guards))
        self.model_bytes = sum(tensor.nbytes for tensor in trainer.model.state_dict().values())

    def count_votes(self, totals: Any) -> None:
        self.guards.count_votes({DUE_VOTE: 0})

    def before_step(self, trainer: Trainer, batch: Batch) -> None:
        self.batch = batch
        if "save" in self.results:
            raise Pause

    def after_step(self, trainer: Trainer, totals: Scores, samples: int) -> None:
        counted = counts.totals() - self._totals
        is_steady = trainer.progress.step >= STEADY_STEP and trainer.progress.batch > 1  # No validation came before.
        if is_steady and "step" not in self.results:
            self.results["step"] = counted
        elif is_steady:
            self.results["guard"] = counted - self.results["step"]
            with counts.counting() as self.results["save"]:
                trainer.save()
        self.guards.count_votes({DUE_VOTE: float("step" in self.results)})
        self._totals = counts.totals()


def count_in_anyrank(model: Any, **options: Any) -> Counting:
    """Call this on every rank."""
    hook = Counting()
    make_hooks = job.make_hooks

    def counted(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            with counts.counting() as own:
                result = function(*args)
            hook.results["dry runs"] += own
            return result

        return call

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(job, "make_hooks", lambda *args: [*make_hooks(*args), hook]),
        patch.object(job, "prepare_recipe", counted(job.prepare_recipe)),
        patch.object(Planner, "examine_trials", counted(Planner.examine_trials)),
    ):
        anyrank.train(model, out=f"{folder}/run", **OPTIONS | options)
    return hook


class WithLoss(nn.Module):
    def __init__(self, model: nn.Module, loss: Any) -> None:
        super().__init__()
        self.model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        self.loss = loss

    def forward(self, data: Any, keys: Tensor) -> Tensor:
        offered = {"keys": keys, "step": 0, "epoch": 0, "total_steps": 1}
        if isinstance(self.loss, anyrank.CoupledLoss):
            embeddings = RecipeFunction(self.loss.embed)(self.model, data, **offered)
            result = RecipeFunction(self.loss.combine)(self.model, embeddings, **offered)
        else:
            result = RecipeFunction(self.loss)(self.model, data, **offered)
        return (result["loss"] if isinstance(result, dict) else result).mean()


def count_in_plain_loop(trainer: Trainer, batch: Batch) -> dict[str, Counter[str]]:
    """The batch is on the GPU and augmented already. A local rule has no such loop."""
    if trainer.phase.spec.rule:
        return {}
    accelerator = Accelerator()
    accelerator.free_memory()
    model = WithLoss(trainer.model.train(), trainer.phase.spec.loss)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), fused=True))
    micro_batch = trainer.context.augmented(batch[0])
    results = {}
    for _ in range(STEADY_STEP):
        with counts.counting() as results["step"]:
            accelerator.backward(model(micro_batch.data, micro_batch.keys))
            optimizer.step()
            optimizer.zero_grad()
    with tempfile.TemporaryDirectory() as folder, counts.counting() as results["save"]:
        accelerator.save_state(folder, safe_serialization=False)
    return results


def measure(name: str) -> Iterator[Sequence[str]]:
    model, options = WORK[name]
    ours = count_in_anyrank(model, **options)
    plain = count_in_plain_loop(ours.trainer, ours.batch)

    def describe(counted: Counter[str] | None) -> str:
        if counted is None:
            return ""
        copies = counted["bytes_to_host"] / ours.model_bytes
        return f"{counted['waits']}, {counted['collectives']}, {counted['bytes_to_host']:,} ({copies:.2f})"

    for part in ("step", "guard", "save", "dry runs"):
        yield name, part, describe(ours.results[part]), describe(plain.get(part))


def main() -> None:
    rows = [row for name in WORK for row in measure(name)]
    if torch.distributed.get_rank() == 0:
        print("\nOn rank 0 of two simulated cards: waits, collectives, bytes to the host (in copies of the model)\n")
        print("| model | part | anyrank | a plain loop |\n|---|---|---|---|")
        for row in rows:
            print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
