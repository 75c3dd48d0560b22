"""A workload in a plain PyTorch loop, a plain Accelerate loop, Lightning and the Hugging Face Trainer.

All get fused Adam, and none logs, clips, saves or draws a progress bar. On several processes they have the same global
batch as anyrank, and each rank's own BatchNorm unless it is synchronized. The `tuned` ones also get the allocator
settings that anyrank makes for itself.
"""

import os
from typing import Any

import everyday
import torch
import workloads
from accelerate.utils import send_to_device
from synced_batch_norm import synchronize_batch_norm
from timing import DEVICE
from torch import Tensor, nn
from torch.utils.data import DataLoader
from turns import AfterStep

from anyrank.launch.process_state import keep_freed_memory

GLOBAL_BATCH_SIZE = 32
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))
BATCH_SIZE = GLOBAL_BATCH_SIZE // WORLD_SIZE
ON_CPU = DEVICE.type == "cpu"


def set_up(workload: str, *, tuned: bool = False) -> tuple[nn.Module, Any]:
    if tuned:
        keep_freed_memory()
    torch.set_flush_denormal(True)
    recipe = (getattr(workloads, workload, None) or getattr(everyday, workload))()
    return recipe.model.to(DEVICE) if WORLD_SIZE == 1 else recipe.model, recipe.train


def as_loader(train: Any) -> DataLoader[Any]:
    return train if isinstance(train, DataLoader) else DataLoader(train, BATCH_SIZE, shuffle=True)


def adam(model: nn.Module) -> torch.optim.Adam:
    return torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)


def plain_loop(after_step: AfterStep, workload: str, compiled: bool = False) -> None:
    """Its data is on the device already, and it is tuned."""
    model, dataset = set_up(workload, tuned=True)
    optimizer = adam(model)
    tensors = [tensor.to(DEVICE) for tensor in dataset.tensors]
    loss = torch.compile(workloads.cross_entropy) if compiled else workloads.cross_entropy
    while True:
        for rows in torch.randperm(len(dataset), device=DEVICE).split(BATCH_SIZE):
            loss(model, [tensor[rows] for tensor in tensors]).backward()
            optimizer.step()
            optimizer.zero_grad()
            after_step()


def loader_loop(after_step: AfterStep, workload: str) -> None:
    """This is the loop of torch's tutorials, over the workload's own DataLoader."""
    model, loader = set_up(workload)
    optimizer = adam(model)
    while True:
        for batch in loader:
            everyday.cross_entropy(model, _on_device(batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
            after_step()


@torch.no_grad()
def validation_loop(after_step: AfterStep, workload: str) -> None:
    recipe = getattr(everyday, workload)()
    model = recipe.model.to(DEVICE).eval()
    while True:
        total = 0.0
        for batch in recipe.val:
            total += everyday.cross_entropy(model, _on_device(batch)).item()
            after_step()


def _on_device(batch: Any) -> Any:
    return batch if ON_CPU else send_to_device(batch, DEVICE)


def accelerate_loop(after_step: AfterStep, workload: str, tuned: bool = False) -> None:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=ON_CPU)
    assert accelerator.num_processes == WORLD_SIZE
    model, dataset = set_up(workload, tuned=tuned)
    model, optimizer, loader = accelerator.prepare(model, adam(model), as_loader(dataset))
    while True:
        for batch in loader:
            accelerator.backward(workloads.cross_entropy(model, batch))
            optimizer.step()
            optimizer.zero_grad()
            after_step()


def lightning_trainer(after_step: AfterStep, workload: str, syncs_batch_norm: bool = False) -> None:
    import lightning
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    model, dataset = set_up(workload)
    if syncs_batch_norm:
        model = synchronize_batch_norm(model, DEVICE)

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: list[Tensor]) -> Tensor:
            return workloads.cross_entropy(self.model, batch)

        def configure_optimizers(self) -> torch.optim.Adam:
            return adam(self)

        def on_train_batch_end(self, *_args: Any) -> None:
            after_step()

    trainer = lightning.Trainer(
        devices=WORLD_SIZE,
        strategy="ddp" if WORLD_SIZE > 1 else "auto",
        plugins=[TorchElasticEnvironment()] if WORLD_SIZE > 1 else None,
        max_epochs=-1,
        barebones=True,
    )
    assert trainer.world_size == WORLD_SIZE
    trainer.fit(Module(), as_loader(dataset))


def hugging_face_trainer(after_step: AfterStep, workload: str) -> None:
    import transformers

    model, dataset = set_up(workload)
    loader = as_loader(dataset)

    class WithLoss(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, batch: list[Tensor]) -> dict[str, Tensor]:
            return {"loss": workloads.cross_entropy(self.model, batch)}

    class Counter(transformers.TrainerCallback):
        def on_step_end(self, *_args: Any, **_kwargs: Any) -> None:
            after_step()

    arguments = transformers.TrainingArguments(
        per_device_train_batch_size=loader.batch_size,
        num_train_epochs=10_000,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        max_grad_norm=0,
        use_cpu=ON_CPU,
        ddp_backend="gloo" if ON_CPU and WORLD_SIZE > 1 else None,
        ddp_find_unused_parameters=False,
        remove_unused_columns=False,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    assert arguments.world_size == WORLD_SIZE
    trainer = transformers.Trainer(
        WithLoss(),
        arguments,
        train_dataset=loader.dataset,
        data_collator=lambda samples: {"batch": torch.utils.data.default_collate(samples)},
        callbacks=[Counter()],
    )
    trainer.train()
