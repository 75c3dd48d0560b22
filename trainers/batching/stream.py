"""An IterableDataset, read so that it gives the same samples on every rank and after a resume."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from functools import cached_property
from itertools import chain, islice
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..distributed.world import among_all_ranks
from ..errors import UsageError
from ..locations import is_user_class
from ..state.python_state import PythonState
from ..state.scopes import Scope, find_scopes
from .rng import fork_global_rngs, make_key, seed_global_rngs

HEAD_SAMPLES = 16  # The dry run and the fingerprint look at so many samples before training.
READ_TOGETHER = 16  # Setting the global generators aside costs time, so it is done for several samples at once.


class Stream:
    """Iterates over `source` exactly once for each pass, as a plain loop does.

    The global generators are seeded before each sample, so a shuffle buffer or a random transform follows the seed.
    """

    def __init__(self, source: Iterable[Any], seed: int, limit: int | None = None) -> None:
        self.source = source
        self.seed = seed
        self.limit = limit  # Each pass ends after at most so many samples.
        # What cannot be saved, such as an open file, needs no warning. A resumed run checks the samples themselves.
        self.python_state = PythonState(self._scopes, warn=lambda _text: None)
        self._first_pass: Iterator[Any] | None = None  # It is kept while only its first samples have been read.

    @property
    def length(self) -> int | None:
        """The number of samples that the source says it has."""
        try:
            length = len(self.source)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):
            return None
        return min(length, self.limit or length)

    @cached_property
    def examples(self) -> "Examples":
        """A few samples, for code that needs them by index. Looking at them takes none away from the first pass."""
        samples = self._read(0)
        head = list(islice(samples, HEAD_SAMPLES))
        if not head:
            raise UsageError(f"{type(self.source).__name__} yields no samples.")
        self._first_pass = chain(copy_of_sample(head), samples)
        return Examples(head)

    def samples(self, pass_number: int) -> Iterator[Any]:
        first_pass = self._first_pass
        self._first_pass = None
        if pass_number == 0 and first_pass is not None:
            return first_pass
        return self._read(pass_number)

    def _read(self, pass_number: int) -> Iterator[Any]:
        seeded = islice(self._seeded_samples(pass_number), self.limit)
        while True:
            with fork_global_rngs(), among_all_ranks():
                samples = list(islice(seeded, READ_TOGETHER))
            yield from samples
            if len(samples) < READ_TOGETHER:
                return

    def _seeded_samples(self, pass_number: int) -> Iterator[Any]:
        seed_global_rngs(make_key(self.seed, "stream", pass_number))
        if hasattr(self.source, "set_epoch"):
            self.source.set_epoch(pass_number)
        for position, sample in enumerate(self.source):
            yield sample
            seed_global_rngs(make_key(self.seed, "stream", pass_number, position))

    def _scopes(self) -> list[Scope]:
        return find_scopes({type(self.source).__name__: self.source}, lambda value: is_user_class(type(value)))


class Examples:
    """A map-style dataset of some of a stream's samples: its first ones, and during training the latest batch."""

    def __init__(self, samples: list[Any]) -> None:
        self.samples = samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Any:
        return copy_of_sample(self.samples[index % len(self.samples)])  # A collate function may change it.


def copy_of_sample(sample: Any) -> Any:
    """Like `deepcopy`, which for a row of a large tensor would copy that whole tensor."""
    with _CopyingOnlyViews():
        return deepcopy(sample)


class _CopyingOnlyViews(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__:
            return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        return function(*args, **(kwargs or {}))


def indexable(dataset: Any) -> Any:
    """Return a map-style dataset itself, or a stream's examples."""
    return dataset.examples if isinstance(dataset, Stream) else dataset


def length_of(dataset: Any) -> int | None:
    return dataset.length if isinstance(dataset, Stream) else len(dataset)
