"""With --shards, two short runs in the run's own precision must have the same bits after every step."""

from anyrank.run import Run
from anyrank.trainers.metrics.rows import first_difference

from .recorder import read_weights_after
from .short_runs import Verdict


def compare_bits(reference: Run, run: Run) -> Verdict:
    differences = [_first_differing_tensor(reference, run), first_difference(reference.history, run.history)]
    first = min(filter(None, differences), key=lambda difference: difference[0], default=None)
    if first is None:
        return Verdict(run.summary["weights_sha256"])
    step, name = first
    return Verdict(
        run.summary["weights_sha256"],
        f"the run first differs at step {step}, in {name}. Look for state that one shard leaves for the next, such as "
        "a Python counter or a generator of your own.",
    )


def _first_differing_tensor(reference: Run, run: Run) -> tuple[int, str] | None:
    for step in range(1, min(reference.summary["steps"], run.summary["steps"]) + 1):
        expected = read_weights_after(reference.folder, step)
        actual = read_weights_after(run.folder, step)
        for name, digest in expected.items():
            if digest != actual.get(name):
                return step, name
    return None
