"""What `get_worker_info()` returns while one part of a stream is read, in whichever process that happens."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data._utils import worker  # `get_worker_info` has no public counterpart that sets its answer.

from ..patches import replacing
from .rng import make_key, seed_all_rngs


class PretendWorker:
    """It has the attributes of torch's `WorkerInfo`, and notes who asks for `num_workers`.

    A stream may shuffle its files before it divides them, and then its parts have to agree. So they begin a pass with
    one seed, and each gets its own at the moment when it asks for `num_workers`.
    """

    def __init__(self, dataset: Any, run_seed: int, index: int, count: int) -> None:
        self.dataset = dataset
        self.id = index
        self.seed = 0
        self.askers: dict[type, Any] = {}  # The latest object of each class.
        self.is_divided_already = False  # A `worker_init_fn` has done that.
        self.gets_own_seed = True
        self._run_seed = run_seed
        self._count = count
        self._has_common_seed = False

    @property
    def num_workers(self) -> int:
        asker = sys._getframe(1).f_locals.get("self")
        self.askers[type(asker)] = asker
        if self._has_common_seed and self.gets_own_seed:
            self._has_common_seed = False
            seed_all_rngs(self.seed)
        return self._count

    def begin_pass(self, common_key: int) -> None:
        if not self.is_divided_already or not self.gets_own_seed:
            seed_all_rngs(common_key)
            self._has_common_seed = True

    @contextmanager
    def answering(self, pass_number: int) -> Iterator[None]:
        self.seed = make_key(self._run_seed, "worker", pass_number) % 2**62 + self.id
        try:
            with replacing(worker, "_worker_info", self):
                yield
        finally:
            self._has_common_seed = False
