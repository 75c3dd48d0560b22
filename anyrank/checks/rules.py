"""Every finding that a run or `anyrank check` can give, by its id.

docs/contributing/architecture.md shows how to add one. An id is public and is stored in checkpoints, so it never
changes.
"""

from typing import NamedTuple

from anyrank.trainers.errors import DRAW_REPEATABLY, UNREPEATABLE


class Rule(NamedTuple):
    """`problem` and `fix` are format strings, which `Finding.of` fills in."""

    kind: str  # The heading in a report. Related rules share one, and a line gets only one finding of each kind.
    problem: str = "{message}"
    fix: str = ""
    is_error: bool = True  # Whether the code would crash, hang or learn the wrong thing. Otherwise it is a warning.


# The errors of torch that users search for.
SAME_DEVICE = '"Expected all tensors to be on the same device"'
FORK_ERROR = '"Cannot re-initialize CUDA in forked subprocess"'
PIN_ERROR = "\"cannot pin 'torch.cuda.FloatTensor' only dense CPU tensors can be pinned\""

# Sentences that several rules share.
LEFT_BEHIND = "{attribute} is a plain attribute, so model.to() leaves its tensor on the CPU."
ESCAPES = "Even with --shards, the run may then depend on the number of processes."
WEIGHTS_DIFFER = "After this line, {name} differs between the ranks. Each trains a model of its own, in silence."
NAME_NO_DEVICE = "Name no device: take it from a tensor at hand, as in device=x.device. The loop moves model and batch."
FOLLOW_THE_INPUT = "Make it where the input is: device=x.device, x.new_zeros(...) or torch.zeros_like(x)."
REGISTER = "Register it with self.register_buffer(name, tensor), or as nn.Parameter if it should learn."
BUILD_AND_REGISTER = f"Build it without a device. {REGISTER}"
USE_OWN_GPU = 'Call torch.cuda.set_device(local_rank) first, and use torch.device("cuda", local_rank) everywhere.'
LOAD_ONTO_CPU = 'Pass map_location="cpu". Without it, torch.load puts each tensor on the device it was saved from.'
AUGMENT_IN_THE_LOOP = "Return CPU tensors. Do the GPU work in the training loop, after the batch has been moved."
CALL_THE_WRAPPER = "Do this work in the model's forward, and call the wrapper."
USE_A_SAMPLER = (
    "Give the DataLoader sampler=DistributedSampler(dataset) in place of shuffle=True. With Accelerate, pass it "
    "through accelerator.prepare."
)
NOW_GLOBAL = (
    "Steps {first} to {last} may have been affected. All ranks now have rank 0's values, and from here on the loss "
    "runs on the global batch."
)
USE_A_BUFFER = "Keep it in the model with register_buffer, or take the parameter `step` in place of a counter."
USE_GLOBAL_GENERATORS = "Draw from the global generators of torch, NumPy or `random`, which are seeded for each shard."

RULES = {
    # Tensors on the wrong device.
    "hard-coded-device": Rule(
        "hard-coded device",
        "Every process would use {device}, whichever GPU is its own. That GPU fills up, and the other processes fail "
        f"with {SAME_DEVICE}.",
        NAME_NO_DEVICE,
    ),
    "loaded-onto-gpu": Rule(
        "hard-coded device",
        "Every process would load this file onto {device}, whichever GPU is its own. That GPU fills up, and a machine "
        'without it fails with "Attempting to deserialize object on a CUDA device".',
        LOAD_ONTO_CPU,
    ),
    "no-map-location": Rule(
        "no map_location",
        "This file was saved from cuda:{gpu}, so every rank of a distributed run loads it onto that GPU, and opens a "
        "CUDA context there. That GPU runs out of memory first.",
        LOAD_ONTO_CPU,
        is_error=False,
    ),
    "named-device": Rule(
        "named device",
        '"cuda" follows each process\'s GPU, but fails or is left behind when the model runs on CPU.',
        NAME_NO_DEVICE,
        is_error=False,
    ),
    "made-on-cpu": Rule(
        "made on the CPU",
        f"A tensor made here is on the CPU. It meets one on the GPU{{at_other}}, which fails with {SAME_DEVICE}.",
        FOLLOW_THE_INPUT,
    ),
    "plain-attribute": Rule(
        "plain attribute",
        f"{LEFT_BEHIND} It meets one on the GPU{{at_other}}, which fails with {SAME_DEVICE}.",
        REGISTER,
    ),
    "unused-attribute": Rule("plain attribute", f"{LEFT_BEHIND} Training never uses it.", REGISTER, is_error=False),
    "attribute-on-gpu": Rule(
        "plain attribute",
        "{attribute} is a plain attribute, so it stays on the GPU where it was built while model.to() moves the rest. "
        f"On another device that fails with {SAME_DEVICE}.",
        BUILD_AND_REGISTER,
    ),
    "unregistered-module": Rule(
        "unregistered",
        "{attribute} holds modules or parameters that the model does not know of. They are never moved, trained, "
        f"synced or saved, and on a GPU they fail with {SAME_DEVICE}.",
        "Use nn.ModuleList, nn.ModuleDict or nn.ParameterList.",
    ),
    "tied-to-one-gpu": Rule(
        "tied to one GPU",
        "{tensor} is on cuda:{gpu} wherever the model runs. That works on one GPU. On a second one, as under "
        "DataParallel, it meets the model's other tensors{at_other}, which fails "
        f"with {SAME_DEVICE}.",
        FOLLOW_THE_INPUT,
    ),
    "wrong-gpu": Rule(
        "wrong GPU",
        "{tensor} is on cuda:{gpu}. It meets one on cuda:{expected_gpu}{at_other}, which fails "
        f"with {SAME_DEVICE}.",
        f"{USE_OWN_GPU} Inside a model, use device=x.device.",
    ),
    "model-on-wrong-gpu": Rule(
        "wrong GPU",
        "{wrapper} expects the model on cuda:{expected_gpu}, but it is on {device}. That raises an error.",
        "Move the model to the first of `device_ids` before you wrap it.",
    ),
    "shared-gpu": Rule(
        "all ranks on one GPU",
        'Every rank puts its tensors on GPU {gpu}. It fills up while the others idle, and NCCL fails with "Duplicate '
        'GPU detected".',
        USE_OWN_GPU,
    ),
    "foreign-gpu": Rule(
        "another rank's GPU",
        "Rank {rank} puts a tensor on GPU {gpu}, which is another rank's. It also opens a CUDA context there, which "
        "takes hundreds of megabytes.",
        USE_OWN_GPU,
        is_error=False,
    ),
    "needs-cpu": Rule("needs the CPU", 'On a GPU this fails with "{error}".', "Call .cpu() on it first."),
    "bce-under-autocast": Rule(
        "BCELoss",
        'Under autocast, as with --precision bf16 or fp16, this fails with "binary_cross_entropy and torch.nn.BCELoss '
        'are unsafe to autocast", and a saturated sigmoid loses its gradient.',
        "Drop the sigmoid, and use F.binary_cross_entropy_with_logits or nn.BCEWithLogitsLoss.",
    ),
    # CUDA in datasets, workers and forks.
    "global-default": Rule(
        "global default",
        "A GPU as the global default also reaches datasets, samplers and DataLoader workers. Shuffling fails with "
        f"\"Expected a 'cuda' device type for generator but found 'cpu'\", a worker with {FORK_ERROR}, and pinning "
        f"with {PIN_ERROR}.",
        "Delete this line. A loop of your own then moves the model and each batch with .to(device).",
    ),
    "data-on-gpu": Rule(
        "data on a GPU",
        "The dataset or its collate works on a GPU, so by default it is loaded without workers. With --workers, they "
        f"fail with {FORK_ERROR}.",
        "Return CPU tensors. Move work that needs a GPU to the recipe's `augment`, which gets the batch there.",
    ),
    "pinning-gpu-batch": Rule(
        "data on a GPU",
        f"The batch is already on a GPU when the DataLoader{{at_other}} pins it. That fails with {PIN_ERROR}.",
        AUGMENT_IN_THE_LOOP,
    ),
    "cuda-in-forked-worker": Rule(
        "CUDA in a worker",
        "A tensor on a GPU is used inside a DataLoader worker. The worker is a fork of a process that has started "
        f"CUDA, so it fails with {FORK_ERROR}, or with a CUDA initialization error.",
        AUGMENT_IN_THE_LOOP,
    ),
    "cuda-in-spawned-worker": Rule(
        "CUDA in a worker",
        "Every DataLoader worker opens a CUDA context of its own on GPU {gpu}, which takes hundreds of megabytes "
        "each. A worker does not inherit its rank's torch.cuda.set_device.",
        AUGMENT_IN_THE_LOOP,
        is_error=False,
    ),
    "cuda-before-fork": Rule(
        "CUDA before a fork",
        "This starts CUDA, and the process is forked afterwards. The child uses the GPU{at_other}, which fails "
        f"with {FORK_ERROR}.",
        "Touch the GPU only inside the function that the children run, or start them with the spawn method.",
    ),
    # A script with DataParallel.
    "data-parallel": Rule(
        "DataParallel",
        "DataParallel copies the model in every step, and keeps the outputs, the loss and the optimizer on the first "
        "GPU. That is slower than a process for each GPU, and fills the first GPU.",
        "Use DistributedDataParallel or Accelerate.",
        is_error=False,
    ),
    "not-replicated": Rule(
        "not replicated",
        "{tensor} is on cuda:{gpu} in every replica of DataParallel. The replica on cuda:{expected_gpu} uses "
        "it{at_other}, which fails "
        f"with {SAME_DEVICE}.",
        FOLLOW_THE_INPUT,
    ),
    "bound-to-original": Rule(
        "not replicated",
        "{attribute} refers to the original model, and DataParallel gives every replica that same object. So the "
        "replica on cuda:{gpu} runs the weights of the first GPU{at_other}, which fails "
        f"with {SAME_DEVICE}.",
        "Look up methods and layers through `self` inside forward, and keep layers in an nn.ModuleList.",
    ),
    "lost-on-replica": Rule(
        "lost on the replica",
        "{attribute} is assigned on a replica, which DataParallel throws away after each call. The read{at_other} "
        "gets what the original model holds, which is an old value or none.",
        "Return the tensor from forward. For a state, keep the loop over time inside forward.",
    ),
    "cannot-gather": Rule(
        "cannot be gathered",
        "DataParallel gathers only tensors on a GPU, and tuples, lists and dicts of them. The model returns {output}, "
        "so its call{at_other} raises an error.",
        "Return tensors, and compute the rest from them outside.",
    ),
    "gathered-loss": Rule(
        "cannot be gathered",
        "The model returns a single number, and DataParallel gathers one from each GPU into a vector. Then backward "
        'fails with "grad can be implicitly created only for scalar outputs", and .item() fails too.',
        "Call .mean() on what the model returns.",
    ),
    "bypasses-data-parallel": Rule(
        "model.module",
        "DataParallel spreads only calls of the wrapper itself. This work goes through the bare model, so the first "
        "GPU does all of it while the others idle.",
        CALL_THE_WRAPPER,
        is_error=False,
    ),
    "fails-under-data-parallel": Rule(
        "fails under DataParallel",
        "This line works on one GPU. Under DataParallel it fails with {error}.",
        "Each replica gets a part of dimension 0 of every input, and the outputs are joined along dimension 0. So put "
        "the batch first in both, and take the batch size from the input. A replica's parameters() is empty.",
    ),
    "attribute-of-wrapper": Rule(
        "attribute of the wrapper",
        "The wrapper does not pass attributes on. This fails with \"'{wrapper}' object has no attribute\".",
        "Use model.module.{name}. Work that needs gradients belongs in the model's forward.",
    ),
    # A script with several ranks.
    "bypasses-ddp": Rule(
        "model.module",
        "DistributedDataParallel averages gradients only after a call of the wrapper itself. This goes through the "
        "bare model, so each rank trains weights of its own, and no error is raised.",
        CALL_THE_WRAPPER,
    ),
    "unused-parameters": Rule(
        "unused parameters",
        "A step gives no gradient to {names}. DistributedDataParallel{at_other} waits for it, and fails in the next "
        'step with "Expected to have finished reduction in the prior iteration".',
        "Remove or freeze what is never used. If only some steps use it, pass find_unused_parameters=True.",
    ),
    "unmatched-collective": Rule(
        "collective on some ranks",
        "Rank {rank} reaches {call.name} here, while rank {call.other_rank} {call.other_activity}. The job hangs "
        "until its timeout, or pairs the wrong tensors.",
        "Let every rank run this line, and keep only printing and saving behind `if rank == 0`. To validate on one "
        "rank, call model.module.",
    ),
    "unequal-shapes": Rule(
        "unequal shapes",
        "The ranks give {name} different tensors: {shapes}. NCCL hangs, or returns garbage.",
        "Use one shape on every rank. To gather tensors of different lengths, pad them or use all_gather_object.",
    ),
    "collective-on-cpu": Rule(
        "collective on the CPU",
        'NCCL takes only GPU tensors, so {name} fails with "No backend type associated with device type cpu".',
        "Make the tensor on the rank's own GPU.",
    ),
    "same-rank-twice": Rule(
        "same rank twice",
        "Two processes join as rank {rank}, so all of them wait for a rank that never comes.",
        "Pass each process's own rank.",
    ),
    "unequal-batches": Rule(
        "unequal batches",
        "The ranks have {lengths} batches from their data{at_other}. Unless all leave the loop after the same batch, "
        "a rank with an extra one waits in a collective that the others never join, and the job hangs.",
        "Split the data with DistributedSampler, which evens out the shares, or loop inside `with model.join():`.",
    ),
    "same-batches": Rule(
        "same batches",
        "Every rank trains on the same batches. The other GPUs only repeat the work of the first.",
        f"{USE_A_SAMPLER} Without a DataLoader, draw the batches with a seed that includes the rank.",
    ),
    "no-distributed-sampler": Rule(
        "no DistributedSampler",
        "Every rank reads the whole dataset, in an order of its own. So an epoch takes as long as on one GPU, and "
        "shows each sample once for each rank.",
        USE_A_SAMPLER,
        is_error=False,
    ),
    "no-set-epoch": Rule(
        "no set_epoch",
        "The sampler of the DataLoader{at_other} gives the same order in every epoch.",
        "Call sampler.set_epoch(epoch) before this loop.",
        is_error=False,
    ),
    "unsynced-step": Rule(
        "weights differ",
        WEIGHTS_DIFFER,
        "Wrap every module that the optimizer trains in DistributedDataParallel, or prepare it with Accelerate. Give "
        "all ranks the same learning rate, and take no step on gradients from no_sync().",
    ),
    "unsynced-update": Rule(
        "weights differ",
        WEIGHTS_DIFFER,
        "DistributedDataParallel syncs gradients only. Make this change on every rank, and average a change that "
        "depends on the batch with dist.all_reduce first.",
    ),
    "same-noise": Rule(
        "same noise",
        "Every rank has the same seed, so all draw the same random numbers for their samples{at_other}. A global "
        "batch then has fewer different augmentations than it would have on one GPU.",
        "Add the rank to the seed, at the latest before the loop.",
        is_error=False,
    ),
    "shared-file": Rule(
        "all ranks write one file",
        "Every rank writes {path}. They overwrite one another, and can leave a damaged file.",
        "Write it only `if rank == 0`.",
        is_error=False,
    ),
    "score-of-one-rank": Rule(
        "score of one rank",
        "The DataLoader{at_other} gives each rank a share of the data, and no collective joins their results. A score "
        "from this loop describes only one rank's share.",
        "Sum the counts with dist.all_reduce before you divide, or use accelerator.gather_for_metrics.",
        is_error=False,
    ),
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
    "slow-data": Rule("resources", is_error=False),
    "memory-imbalance": Rule("resources", is_error=False),
    "unsaved-state": Rule("resuming", is_error=False),
    "changed": Rule("resuming", is_error=False),
    "recipe": Rule("recipe", is_error=False),
    "model": Rule("model", is_error=False),
    "tracker": Rule("tracker", is_error=False),
}
