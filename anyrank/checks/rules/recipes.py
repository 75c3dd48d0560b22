"""The rules for recipes, and the warnings about a run."""

from anyrank.trainers.errors import DRAW_REPEATABLY, UNREPEATABLE

from .rule import ESCAPES, USE_A_BUFFER, USE_GLOBAL_GENERATORS, Rule

RULES = {
    # A recipe whose result depends on the number of processes.
    "late-coupling": Rule(
        "coupling",
        "A guard has found at step {step} that this function's samples depend on each other, and nothing had shown "
        "that before. {affected} may have been affected by the number of processes.",
        "From here on it runs on the global batch, and is exact. To have those too, train again with --shards K, or on "
        "one process without --accumulate.",
    ),
    "implicit-key": Rule(
        "randomness",
        "This draw is not keyed by sample. anyrank keys it for you; in any other loop it depends on the ranks.",
        "To make that explicit, take `keys` and use anyrank.rand or anyrank.randn.",
        is_error=False,
    ),
    "unrepeatable-data": Rule(
        "randomness",
        "The same sample loads differently each time{through}, so the run depends on processes, workers and stops.",
        "Draw from the global generators of torch, NumPy or `random`, which are seeded for each sample. Or seed your "
        "own in `__getitem__`, with random.getrandbits(32).",
    ),
    "unrepeatable-result": Rule("randomness or state", UNREPEATABLE, DRAW_REPEATABLY),
    "replicas": Rule(
        "replicas",
        "{name} differs between the ranks after step {step}, and was still the same after step {agreed_step}.{also} "
        "{cause} Checkpoints hold rank 0's values.",
        "Change the model in the same way on every rank, and never only under `if is_main`.",
    ),
    "needs-process-group": Rule(
        "process group",
        'On one process this fails with "Default process group has not been initialized".',
        "Remove it. A recipe needs to know neither its rank nor the number of processes.",
    ),
    "sharded-by-rank": Rule(
        "sharding",
        "A stream or sampler asks for the number of processes. If it splits by rank, training refuses it.",
        "Yield all samples on every rank. The loop shares them out.",
    ),
    "crash": Rule("crash", "The dry run on a few samples failed with {error}.", "Mend that, and check again."),
    # What escapes --shards.
    "shard-changes-parameter": Rule(
        "state",
        f"The forward pass changes the parameter {{name}}, which is not reset between shards. {ESCAPES}",
        USE_A_BUFFER,
    ),
    "shard-changes-variable": Rule(
        "randomness or state",
        f"{{name}} changes with every shard, and each process has its own. {ESCAPES}",
        USE_A_BUFFER,
    ),
    "shard-order": Rule(
        "randomness or state",
        f"A shard's result depends on what its process has run before{{through}}. {ESCAPES}",
        f"Start such state afresh in each call. {USE_A_BUFFER} {USE_GLOBAL_GENERATORS}",
    ),
    # Warnings about a run. Whoever calls `trainer.warn(ID, message)` words them.
    "nan-score": Rule("score", is_error=False),
    "chance": Rule("score", is_error=False),
    "diagnosis": Rule("score", is_error=False),
    "out-of-memory": Rule("resources", is_error=False),
    "slow-data": Rule("resources", is_error=False),
    "memory-imbalance": Rule("resources", is_error=False),
    "unsaved-state": Rule("resuming", is_error=False),
    "changed": Rule("resuming", is_error=False),
    "recipe": Rule("recipe", is_error=False),
    "model": Rule("model", is_error=False),
    "tracker": Rule("tracker", is_error=False),
}
