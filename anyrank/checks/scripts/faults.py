"""What `check` says of each fault of a script: what would happen, and the fix.

An error means that the script would crash, hang or learn the wrong thing. Everything else is a warning.
"""

from anyrank.checks.devices import Placement
from anyrank.checks.faults import REGISTER, SAME_DEVICE, Faults
from anyrank.checks.findings import Finding
from anyrank.trainers.locations import SourceLocation

from .records import Unmatched

Line = SourceLocation | None

FORK_ERROR = '"Cannot re-initialize CUDA in forked subprocess"'
FOLLOW_THE_INPUT = "Make it where the input is: device=x.device, x.new_zeros(...) or torch.zeros_like(x)."
USE_OWN_GPU = 'Call torch.cuda.set_device(local_rank) first, and use torch.device("cuda", local_rank) everywhere.'
AUGMENT_IN_THE_LOOP = "Return CPU tensors. Do the GPU work in the training loop, after the batch has been moved."
USE_A_SAMPLER = (
    "Give the DataLoader sampler=DistributedSampler(dataset) in place of shuffle=True. With Accelerate, pass it "
    "through accelerator.prepare."
)

SECOND_GPU = "tied to one GPU"
MODEL_MODULE = "model.module"


def _at(location: Line, unless: Line = None) -> str:
    return f" at {location}" if location and location != unless else ""


class ScriptFaults(Faults):
    def _error(self, kind: str, location: Line, problem: str, fix: str) -> None:
        self.add(Finding(kind, location, problem, fix))

    def _warning(self, kind: str, location: Line, problem: str, fix: str) -> None:
        self.add(Finding(kind, location, problem, fix, is_error=False))

    # Tensors on the wrong device.

    def tied_to_one_gpu(self, tensor: Placement, use: Line) -> None:
        problem = (
            f"{tensor.attribute or 'A tensor made here'} is on cuda:{tensor.gpu} wherever the model runs. That works "
            f"on one GPU. On a second one, as under DataParallel, it meets the model's other tensors"
            f"{_at(use, tensor.origin)}, which fails with {SAME_DEVICE}."
        )
        self._error(SECOND_GPU, tensor.origin or use, problem, _fix_for(tensor))

    def not_replicated(self, tensor: Placement, replica_gpu: int, use: Line) -> None:
        if tensor.attribute:
            cause = f"DataParallel copies only parameters and buffers, so {tensor.attribute} stays on cuda:{tensor.gpu}"
        else:
            cause = f"This tensor is on cuda:{tensor.gpu} in every replica of DataParallel"
        problem = (
            f"{cause}. The replica on cuda:{replica_gpu} uses it{_at(use, tensor.origin)}, which fails with "
            f"{SAME_DEVICE}."
        )
        self._error("not replicated", tensor.origin or use, problem, _fix_for(tensor))

    def bound_to_original(self, attribute: str, location: Line, replica_gpu: int, use: Line) -> None:
        problem = (
            f"{attribute} refers to the original model, and DataParallel gives every replica that same object. So the "
            f"replica on cuda:{replica_gpu} runs the weights of the first GPU{_at(use, location)}, which fails with "
            f"{SAME_DEVICE}."
        )
        fix = "Look up methods and layers through `self` inside forward, and keep layers in an nn.ModuleList."
        self._error("not replicated", location or use, problem, fix)

    def wrong_gpu(self, tensor: Placement, expected_gpu: int, use: Line) -> None:
        problem = (
            f"{tensor.attribute or 'A tensor made here'} is on cuda:{tensor.gpu}. It meets one on "
            f"cuda:{expected_gpu}{_at(use, tensor.origin)}, which fails with {SAME_DEVICE}."
        )
        fix = REGISTER if tensor.attribute else f"{USE_OWN_GPU} Inside a model, use device=x.device."
        self._error("wrong GPU", tensor.origin or use, problem, fix)

    def model_elsewhere(self, wrapper: str, location: Line, actual: str, expected_gpu: int) -> None:
        problem = f"{wrapper} expects the model on cuda:{expected_gpu}, but it is on {actual}. That raises an error."
        self._error("wrong GPU", location, problem, "Move the model to the first of `device_ids` before you wrap it.")

    def shared_gpu(self, location: Line, gpu: int, *, uses_nccl: bool) -> None:
        outcome = 'NCCL fails with "Duplicate GPU detected".' if uses_nccl else "It fills up while the others idle."
        problem = f"Every rank puts its tensors on GPU {gpu}. {outcome}"
        self.add(Finding("all ranks on one GPU", location, problem, USE_OWN_GPU, is_error=uses_nccl))

    def foreign_gpu(self, location: Line, rank: int, gpu: int) -> None:
        problem = (
            f"Rank {rank} puts a tensor on GPU {gpu}, which is another rank's. It also opens a CUDA context there, "
            "which takes hundreds of megabytes."
        )
        self._warning("another rank's GPU", location, problem, USE_OWN_GPU)

    def no_map_location(self, location: Line, gpu: int) -> None:
        problem = (
            f"This file was saved from cuda:{gpu}, so every rank of a distributed run loads it onto that GPU, and "
            "opens a CUDA context there. That GPU runs out of memory first."
        )
        self._warning("no map_location", location, problem, 'Pass map_location="cpu" to torch.load.')

    def bce_under_autocast(self, location: Line) -> None:
        problem = 'This fails with "binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast".'
        fix = "Drop the sigmoid, and use F.binary_cross_entropy_with_logits or nn.BCEWithLogitsLoss."
        self._error("BCELoss", location, problem, fix)

    # CUDA in other processes.

    def default_device(self, location: Line, outcome: str = "") -> None:
        """It is an error once it has an `outcome`."""
        outcome = outcome or "It breaks as soon as a DataLoader has workers or pins memory."
        problem = f"A GPU as the global default also reaches datasets, samplers and DataLoader workers. {outcome}"
        fix = "Delete this line, and move the model and each batch with .to(device)."
        self.add(Finding("global default", location, problem, fix, is_error="fails with" in outcome))

    def cuda_in_forked_worker(self, location: Line) -> None:
        problem = (
            "A tensor on a GPU is used inside a DataLoader worker. The worker is a fork of a process that has started "
            f"CUDA, so it fails with {FORK_ERROR}, or with a CUDA initialization error."
        )
        self._error("CUDA in a worker", location, problem, AUGMENT_IN_THE_LOOP)

    def cuda_in_spawned_worker(self, location: Line, gpu: int) -> None:
        problem = (
            f"Every DataLoader worker opens a CUDA context of its own on GPU {gpu}, which takes hundreds of megabytes "
            "each. A worker does not inherit its rank's torch.cuda.set_device."
        )
        self._warning("CUDA in a worker", location, problem, AUGMENT_IN_THE_LOOP)

    def pinning_gpu_batch(self, location: Line, loader: Line) -> None:
        problem = (
            f"The batch is already on a GPU when the DataLoader{_at(loader)} pins it. That fails with "
            "\"cannot pin 'torch.cuda.FloatTensor' only dense CPU tensors can be pinned\"."
        )
        self._error("data on a GPU", location, problem, AUGMENT_IN_THE_LOOP)

    def cuda_before_fork(self, location: Line, use: Line) -> None:
        problem = (
            f"This starts CUDA, and the process is forked afterwards. The child uses the GPU{_at(use, location)}, "
            f"which fails with {FORK_ERROR}."
        )
        fix = "Touch the GPU only inside the function that the children run, or start them with the spawn method."
        self._error("CUDA before a fork", location, problem, fix)

    # DataParallel.

    def uses_data_parallel(self, location: Line) -> None:
        problem = (
            "DataParallel copies the model in every step, and keeps the outputs, the loss and the optimizer on the "
            "first GPU. That is slower than a process for each GPU, and fills the first GPU."
        )
        self._warning("DataParallel", location, problem, "Use DistributedDataParallel or Accelerate.")

    def cannot_gather(self, location: Line, type_name: str, call: Line) -> None:
        problem = (
            f"DataParallel gathers only tensors on a GPU, and tuples, lists and dicts of them. The model returns "
            f"{type_name}, so its call{_at(call, location)} raises an error."
        )
        self._error("cannot be gathered", location, problem, "Return tensors, and compute the rest from them outside.")

    def gathered_loss(self, location: Line) -> None:
        problem = (
            "The model returns a single number, and DataParallel gathers one from each GPU into a vector. Then "
            'backward fails with "grad can be implicitly created only for scalar outputs", and .item() fails too.'
        )
        self._error("cannot be gathered", location, problem, "Call .mean() on what the model returns.")

    def lost_state(self, attribute: str, location: Line, use: Line) -> None:
        problem = (
            f"{attribute} is assigned on a replica, which DataParallel throws away after each call. The read"
            f"{_at(use, location)} gets what the original model holds, which is an old value or none."
        )
        fix = "Return the tensor from forward. For a state, keep the loop over time inside forward."
        self._error("lost on the replica", location or use, problem, fix)

    def bypasses_data_parallel(self, location: Line) -> None:
        problem = (
            "DataParallel spreads only calls of the wrapper itself. This work goes through the bare model, so the "
            "first GPU does all of it while the others idle."
        )
        self._warning(MODEL_MODULE, location, problem, "Do this work in the model's forward, and call the wrapper.")

    def fails_under_data_parallel(self, location: Line, error: str) -> None:
        problem = f"This line works on one GPU. Under DataParallel it fails with {error}."
        fix = (
            "Each replica gets a part of dimension 0 of every input, and the outputs are joined along dimension 0. So "
            "put the batch first in both, and take the batch size from the input. A replica's parameters() is empty."
        )
        self._error("fails under DataParallel", location, problem, fix)

    def attribute_of_wrapper(self, location: Line, wrapper: str, name: str) -> None:
        problem = f"The wrapper does not pass attributes on. This fails with \"'{wrapper}' object has no attribute\"."
        fix = f"Use model.module.{name}. Work that needs gradients belongs in the model's forward."
        self._error("attribute of the wrapper", location, problem, fix)

    # DistributedDataParallel and collectives.

    def bypasses_ddp(self, location: Line) -> None:
        problem = (
            "DistributedDataParallel averages gradients only after a call of the wrapper itself. This goes through "
            "the bare model, so each rank trains weights of its own, and no error is raised."
        )
        self._error(MODEL_MODULE, location, problem, "Do this work in the model's forward, and call the wrapper.")

    def unused_parameters(self, location: Line, names: list[str], wrapped_at: Line) -> None:
        shown = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
        problem = (
            f"A step gives no gradient to {shown}. DistributedDataParallel{_at(wrapped_at, location)} waits for it, "
            'and fails in the next step with "Expected to have finished reduction in the prior iteration".'
        )
        fix = "Remove or freeze what is never used. If only some steps use it, pass find_unused_parameters=True."
        self._error("unused parameters", location, problem, fix)

    def unmatched_collective(self, rank: int, call: Unmatched) -> None:
        problem = (
            f"Rank {rank} reaches {call.name} here, while rank {call.other_rank} {call.other_activity}. The job "
            "hangs until its timeout, or pairs the wrong tensors."
        )
        fix = (
            "Let every rank run this line, and keep only printing and saving behind `if rank == 0`. To validate on "
            "one rank, call model.module."
        )
        self._error("collective on some ranks", call.location, problem, fix)

    def unequal_shapes(self, location: Line, name: str, shapes: list[str]) -> None:
        problem = f"The ranks give {name} different tensors: {' and '.join(shapes)}. NCCL hangs, or returns garbage."
        fix = "Use one shape on every rank. To gather tensors of different lengths, pad them or use all_gather_object."
        self._error("unequal shapes", location, problem, fix)

    def collective_on_cpu(self, location: Line, name: str) -> None:
        problem = (
            f'NCCL takes only GPU tensors, so {name} fails with "No backend type associated with device type cpu".'
        )
        self._error("collective on the CPU", location, problem, "Make the tensor on the rank's own GPU.")

    def same_rank_twice(self, location: Line, rank: int) -> None:
        problem = f"Two processes join as rank {rank}, so all of them wait for a rank that never comes."
        self._error("same rank twice", location, problem, "Pass each process's own rank.")

    def unequal_batches(self, location: Line, lengths: list[int], loader: Line, *, is_certain: bool) -> None:
        condition = "" if is_certain else "Unless every rank leaves the loop after the same batch, that goes wrong. "
        source = f" from the DataLoader{_at(loader, location)}" if loader else ""
        problem = (
            f"The ranks have {' and '.join(map(str, lengths))} batches{source}. {condition}A rank with an extra batch "
            "waits in a collective that the others never join, and the job hangs."
        )
        fix = "Split the data with DistributedSampler, which evens out the shares, or loop inside `with model.join():`."
        self.add(Finding("unequal batches", location, problem, fix, is_error=is_certain))

    # Runs that do not crash.

    def same_batches(self, location: Line) -> None:
        problem = "Every rank trains on the same batches. The other GPUs only repeat the work of the first."
        fix = f"{USE_A_SAMPLER} Without a DataLoader, draw the batches with a seed that includes the rank."
        self._error("same batches", location, problem, fix)

    def no_distributed_sampler(self, location: Line) -> None:
        problem = (
            "Every rank reads the whole dataset, in an order of its own. So an epoch takes as long as on one GPU, and "
            "shows each sample once for each rank."
        )
        self._warning("no DistributedSampler", location, problem, USE_A_SAMPLER)

    def no_set_epoch(self, location: Line, loader: Line) -> None:
        problem = f"The sampler of the DataLoader{_at(loader, location)} gives the same order in every epoch."
        self._warning("no set_epoch", location, problem, "Call sampler.set_epoch(epoch) before this loop.")

    def weights_differ(self, location: Line, name: str, *, by_optimizer: bool) -> None:
        problem = f"After this line, {name} differs between the ranks. Each trains a model of its own, in silence."
        if by_optimizer:
            fix = (
                "Wrap every module that the optimizer trains in DistributedDataParallel, or prepare it with "
                "Accelerate. Give all ranks the same learning rate, and take no step on gradients from no_sync()."
            )
        else:
            fix = (
                "DistributedDataParallel syncs gradients only. Make this change on every rank, and average a change "
                "that depends on the batch with dist.all_reduce first."
            )
        self._error("weights differ", location, problem, fix)

    def same_noise(self, seed: Line, draw: Line) -> None:
        problem = (
            f"Every rank has the same seed, so all draw the same random numbers for their samples{_at(draw, seed)}. "
            "A global batch then has fewer different augmentations than it would have on one GPU."
        )
        self._warning("same noise", seed or draw, problem, "Add the rank to the seed, at the latest before the loop.")

    def shared_file(self, location: Line, path: str) -> None:
        problem = f"Every rank writes {path}. They overwrite one another, and can leave a damaged file."
        self._warning("all ranks write one file", location, problem, "Write it only `if rank == 0`.")

    def score_of_one_share(self, location: Line, loader: Line) -> None:
        problem = (
            f"The DataLoader{_at(loader, location)} gives each rank a share of the data, and no collective joins "
            "their results. A score from this loop describes only one rank's share."
        )
        fix = "Sum the counts with dist.all_reduce before you divide, or use accelerator.gather_for_metrics."
        self._warning("score of one rank", location, problem, fix)


def _fix_for(tensor: Placement) -> str:
    return f"Build it without a device. {REGISTER}" if tensor.attribute else FOLLOW_THE_INPUT
