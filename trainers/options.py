"""The options that every model has."""

import os
import shlex
from collections.abc import Collection, Mapping
from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from .errors import UsageError
from .privacy import HIDDEN, is_secret, names_a_file, without_secrets

FORMAT_VERSION = 2  # The version of a run folder, which its config.yaml and its checkpoints carry.
DEFAULT_LR = 1e-3

OptimizerName = Literal["adam", "adamw", "sgd"]
Schedule = Literal["constant", "cosine", "linear"]

# The names that other trainers give to the same options. They work as flags, in YAML files and as keywords.
ALIASES = {
    "gradient_accumulation_steps": "accumulate",
    "gradient_checkpointing": "recompute",
    "learning_rate": "lr",
    "max_grad_norm": "clip",
    "num_workers": "workers",
    "output_dir": "out",
}


class Tag(Enum):
    """Metadata on an option's field. An option without a tag is stored, and may not change when a run resumes."""

    NOT_STORED = auto()  # It belongs to one launch, and config.yaml leaves it out.
    MAY_CHANGE = auto()  # It may change when a run resumes, since it does not change the result.
    WARN_IF_CHANGED = auto()  # It may change when a run resumes, but changes the result.
    PATH = auto()  # It is stored as an absolute path, so that the run can resume from any working directory.
    TRAINING_ONLY = auto()  # It does not carry over when a run's weights are evaluated or used.
    DATA_SPECIFIC = auto()  # It does not carry over when a run is evaluated on other data.
    SHAPES_NETWORK = auto()  # It shapes the network or its input, and is stored with the weights.
    IN_STATE_DICT = auto()  # The state dict holds its value, so loading weights overrides it.


class Options(BaseModel):
    """How to train. A model adds its own options in a subclass, and its own defaults in `defaults`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    model: str
    """What to train."""
    # A resumed run compares the contents of its data, so the folder may move.
    data: Annotated[str | None, Tag.MAY_CHANGE, Tag.PATH] = None
    """A folder, an archive, or the name of a dataset to download (default: a built-in demo set)."""
    skip_bad: Annotated[bool, Tag.MAY_CHANGE, Tag.TRAINING_ONLY] = False
    """Leave out files that cannot be used, and list them in summary.json."""
    init: Annotated[str | None, Tag.MAY_CHANGE, Tag.PATH, Tag.TRAINING_ONLY] = None
    """Start from these weights, for fine-tuning: a run's folder, or a .safetensors or .pt state dict."""
    out: Annotated[Path | None, Tag.NOT_STORED] = None
    """The run's folder (default: runs/MODEL, numbered if that is taken)."""
    val_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The share of training samples to validate on, if the data has no validation split."""
    fold: Annotated[str | None, Tag.DATA_SPECIFIC] = None
    """Cross-validation: 2/5 validates on the second of five parts of the training samples, and trains on the rest."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Decides the initial weights, the validation split, the order of samples and all noise."""
    split_seed: Annotated[int | None, Field(ge=0, lt=2**32)] = None
    """In place of --seed, decides the validation split and the initial weights (default with --init: that run's)."""

    epochs: Annotated[PositiveInt, Tag.WARN_IF_CHANGED] = 10
    """Passes over the training samples."""
    steps_per_epoch: Annotated[PositiveInt | None, Tag.TRAINING_ONLY] = None
    """For an IterableDataset: end an epoch after this many steps. The next one reads on from there."""
    stream_parts: Annotated[PositiveInt | None, Tag.DATA_SPECIFIC] = None
    """For an IterableDataset: read it in this many parts, which the processes share out (default: up to 8 shards)."""
    max_steps: Annotated[PositiveInt | None, Tag.MAY_CHANGE] = None
    """Pause after this many optimizer steps, counted over all phases. The schedule is left alone."""
    batch_size: PositiveInt = 32
    """The global batch size: the samples in one optimizer step, over all processes together."""
    drop_last: bool = False
    """Leave out the last batch of a training epoch if it is short."""
    accumulate: Annotated[PositiveInt, Tag.WARN_IF_CHANGED] = 1
    """Gradient accumulation: split the global batch into this many steps. BatchNorm sees one step at a time."""
    shards: PositiveInt | None = None
    """Cut each global batch into this many fixed shards, to get the same bits on any number of processes up to that."""
    recompute: Annotated[bool, Tag.MAY_CHANGE, Tag.TRAINING_ONLY] = False
    """Gradient checkpointing: save memory by running each block again during backward. The result is the same."""
    max_micro_batch: Annotated[PositiveInt | None, Tag.MAY_CHANGE] = None
    """Run at most this many samples at a time in each process, wherever that leaves the result the same."""
    max_val_micro_batch: Annotated[PositiveInt | None, Tag.MAY_CHANGE] = None
    """The same for validation and tests alone."""
    offload_activations: Annotated[bool, Tag.MAY_CHANGE, Tag.TRAINING_ONLY] = False
    """Keep what the backward pass needs in the machine's memory, and not on the GPU. The result is the same."""
    zero_redundancy: Annotated[bool, Tag.MAY_CHANGE, Tag.TRAINING_ONLY] = False
    """Divide the optimizer's state among the processes, with ZeroRedundancyOptimizer. The result is the same."""
    optimizer: OptimizerName = "adam"
    """The optimizer. sgd has momentum 0.9."""
    lr: Annotated[PositiveFloat, Tag.WARN_IF_CHANGED] = DEFAULT_LR
    """The learning rate. Never scale it by the number of processes."""
    schedule: Schedule = "constant"
    """How the learning rate falls: cosine falls with each step, and linear with each epoch."""
    warmup: NonNegativeInt = 0
    """The number of steps over which the learning rate first rises."""
    weight_decay: NonNegativeFloat = 0.0
    """The optimizer's weight decay."""
    clip: PositiveFloat | None = None
    """Gradient clipping: scale the gradients down to this total norm."""
    ema: Annotated[float | None, Field(gt=0, lt=1), Tag.TRAINING_ONLY] = None
    """Keep an exponential moving average of the weights with this decay, such as 0.999, and validate and use that."""
    val_every: Annotated[PositiveInt | None, Tag.WARN_IF_CHANGED] = None
    """Validate every so many steps and at the end, instead of after each epoch."""
    patience: PositiveInt | None = None
    """Early stopping: stop after this many validations without a better score."""
    precision: Literal["fp64", "fp32", "bf16", "fp16"] | None = None
    """bf16 and fp16 are mixed precision (default: Accelerate's setting)."""
    compile: Annotated[bool, Tag.MAY_CHANGE, Tag.TRAINING_ONLY] = False
    """Run the model and its loss through torch.compile."""
    calibrate: bool = True
    """Start with a dry run on a few samples, to make dropout per-sample and to find what needs the global batch."""
    rehearse: Annotated[bool, Tag.MAY_CHANGE] = True
    """Before training, check on a few samples what would depend on the ranks. This does not change the result."""
    guards: Annotated[bool, Tag.MAY_CHANGE] = True
    """While training, check now and then that the ranks agree, and that it does not matter how a batch is split."""
    strict: Annotated[bool, Tag.MAY_CHANGE, Tag.TRAINING_ONLY] = False
    """Stop with a checkpoint, and with status 1, as soon as the dry run or a guard finds a fault."""

    processes: Annotated[PositiveInt | None, Tag.NOT_STORED] = None
    """Start this many processes on this machine, one for each GPU if it has any."""
    threads: Annotated[PositiveInt | None, Tag.MAY_CHANGE, Tag.TRAINING_ONLY] = None
    """CPU threads in each process (default: an equal share of the cores, and fewer while those are busy)."""
    workers: Annotated[NonNegativeInt | None, Tag.MAY_CHANGE, Tag.TRAINING_ONLY] = None
    """DataLoader workers for each process (default: none on a CPU, up to 4 on a GPU)."""
    start_method: Annotated[Literal["fork", "spawn"] | None, Tag.MAY_CHANGE] = None
    """How workers start (default: fork on Linux, spawn elsewhere)."""
    persistent_workers: Annotated[bool, Tag.MAY_CHANGE] = True
    """Keep workers alive between epochs."""
    pin_memory: Annotated[bool, Tag.MAY_CHANGE] = True
    """Load batches into pinned memory when they are bound for a GPU."""

    resume: Annotated[bool, Tag.NOT_STORED] = False
    """Continue from the newest checkpoint in --out with its stored options, or start if it has none."""
    checkpoint_every: Annotated[PositiveInt | None, Tag.MAY_CHANGE] = None
    """Save a checkpoint every so many steps."""
    checkpoint_minutes: Annotated[PositiveFloat, Tag.MAY_CHANGE] = 5.0
    """Save a checkpoint when the last one is this old."""
    keep_checkpoints: Annotated[PositiveInt, Tag.MAY_CHANGE] = 2
    """How many checkpoints to keep."""
    timeout: Annotated[PositiveFloat, Tag.MAY_CHANGE] = 900.0
    """End the job after this many seconds without progress."""

    profile: Annotated[bool, Tag.NOT_STORED] = False
    """Run five steps through torch's profiler, write each rank's trace, and say where the time goes."""
    log_every: Annotated[PositiveInt, Tag.MAY_CHANGE] = 10
    """Steps between rows of metrics. Each epoch ends with a row too."""
    log_with: Annotated[list[str], Tag.MAY_CHANGE, Tag.TRAINING_ONLY] = ["wandb"]
    """Accelerate's trackers to log to, such as wandb, tensorboard or mlflow. metrics.jsonl is always written."""
    wandb: Annotated[Literal["online", "offline", "disabled"] | None, Tag.MAY_CHANGE] = None
    """wandb's mode (default: its own setting, and offline without a login)."""
    wandb_project: Annotated[str | None, Tag.MAY_CHANGE] = None
    """wandb's project (default: its own setting, or anyrank)."""
    wandb_images: Annotated[bool, Tag.MAY_CHANGE] = False
    """Send pictures of validation samples to wandb. TensorBoard always gets them."""

    _given_now: frozenset[str] = frozenset()

    @field_validator("fold")
    @classmethod
    def _require_valid_fold(cls, text: str | None) -> str | None:
        if text is not None:
            parse_fold(text)
        return text

    @model_validator(mode="after")
    def _refuse_compiled_shards(self) -> Self:
        if self.shards and self.compile:
            raise ValueError(
                "--shards cannot be used with --compile, whose kernels depend on the shapes that a process has seen."
            )
        return self

    @classmethod
    def tagged(cls, tag: Tag) -> set[str]:
        """Return the names of the options that have `tag`."""
        return {name for name, field in cls.model_fields.items() if tag in field.metadata}

    @classmethod
    def defaults(cls, chosen: Self) -> dict[str, Any]:
        """Return a model's own defaults, which may depend on what the user has `chosen`."""
        return {}

    @classmethod
    def implied_by_facts(cls, facts: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options that a trained network's data has decided, so that other data cannot decide them anew."""
        return {}

    @classmethod
    def names_other_data(cls, given: Mapping[str, Any]) -> bool:
        """Whether the options that are `given` for a trained run replace its data."""
        return "data" in given

    @classmethod
    def splits_other_data(cls, given: Mapping[str, Any]) -> bool:
        """Whether data that the run has not seen needs a validation split too, instead of being scored whole."""
        return False

    @property
    def name(self) -> str:
        """The default name of the run's folder."""
        return self.model

    @property
    def public_name(self) -> str:
        """What a tracker calls the model."""
        return self.model

    @property
    def title(self) -> str:
        return self.model.removeprefix(f"{Path.cwd()}{os.sep}")

    @property
    def given_now(self) -> frozenset[str]:
        """The names of the options that the user has given to this job, as opposed to a run's stored ones."""
        return self._given_now

    def note_given_now(self, names: Collection[str]) -> None:
        self._given_now = frozenset(names)

    @property
    def building_seed(self) -> int:
        """The seed under which the recipe is built, and so its data is split."""
        return self.seed if self.split_seed is None else self.split_seed

    @property
    def is_demo(self) -> bool:
        """Whether the demo set's smaller defaults apply. They do not with --init, whose weights would not fit."""
        return not (self.data or self.init)

    @property
    def samples_at_once(self) -> int:
        """The most samples that one process is expected to have room for."""
        return max(1, self.batch_size // (self.shards or self.accumulate))

    def micro_batch_limit(self, *, training: bool) -> int | None:
        limits = [self.max_micro_batch] if training else [self.max_micro_batch, self.max_val_micro_batch]
        return min(filter(None, limits), default=None)

    @property
    def is_known_to_be_separable(self) -> bool:
        """Whether the recipe needs no calibration, to give one result however its batches are split."""
        return False

    @property
    def checks_batches(self) -> bool:
        """Whether the guards run real batches in two halves."""
        return self.guards

    def how_to_resume(self, folder: Path, processes: int = 1, machines: int = 1) -> str:
        arguments = f"train --resume --out {shlex.quote(str(folder))}"
        if machines > 1:
            return f"this launch on each of the {machines} machines, with `-m anyrank {arguments}` as its script"
        return f"anyrank {arguments} --processes {processes}" if processes > 1 else f"anyrank {arguments}"

    def stored(self) -> dict[str, Any]:
        """Return the options as config.yaml keeps them, which is without any secret."""
        return without_secrets(self.model_dump(mode="json", exclude=self.tagged(Tag.NOT_STORED)))

    def secrets(self) -> dict[str, Any]:
        """Return the options that `stored` hides."""
        values = self.model_dump(mode="json")
        return {name: value for name, value in values.items() if is_secret(name, value) and value != HIDDEN}

    def secret_texts(self) -> list[str]:
        values = [value if isinstance(value, list) else [value] for value in self.secrets().values()]
        return [str(item) for value in values for item in value]

    def for_trackers(self) -> dict[str, Any]:
        """Return the options that may leave the machine: all but secrets and the names of files."""
        options = {name: value for name, value in self.stored().items() if value != HIDDEN and not names_a_file(value)}
        return options | {"model": self.public_name}

    def network_options(self) -> dict[str, Any]:
        """Return the options that are stored with the weights."""
        return self.model_dump(mode="json", include=self.tagged(Tag.SHAPES_NETWORK))


def parse_fold(text: str) -> tuple[int, int]:
    """Turn "2/5" into the fold's number, which counts from 1, and the number of folds."""
    number, _, count = text.partition("/")
    if not (number.isdecimal() and count.isdecimal() and 1 <= int(number) <= int(count) and int(count) > 1):
        raise ValueError("write it like 2/5, for the second of five folds")
    return int(number), int(count)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def replace_aliases(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the same options under anyrank's own names."""
    for alias, name in ALIASES.items():
        if alias in given and name in given:
            raise UsageError(f"{alias!r} and {name!r} are two names for one option. Give only one of them.")
    return {ALIASES.get(name, name): value for name, value in given.items()}
